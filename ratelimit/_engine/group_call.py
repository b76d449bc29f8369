"""One call on several limiters: what `take_all` and its kin, `reserve` and every wait act on."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ratelimit._base import Duration, WaitTimeoutError
from ratelimit._core import Mode, MultiResult, Ticket
from ratelimit._engine.calls import CallOptions, Cost
from ratelimit._engine.engine import Engine
from ratelimit._engine.waiting import Ask, R, ask_once, wait
from ratelimit._runtime import Runtime


class GroupCall(NamedTuple):
    runtime: Runtime
    engine: Engine
    costs: Sequence[Cost]
    options: CallOptions
    labels: Sequence[str]
    """What a result calls each cost's limiter."""

    def holding(self, ticket: Ticket | None) -> CallOptions:
        return replace(self.options, ticket=ticket) if ticket else self.options

    async def decide(self, mode: Mode, ticket: Ticket | None = None) -> MultiResult:
        return MultiResult(
            self.labels, await self.engine.decide_all(self.runtime, self.costs, mode, self.holding(ticket))
        )

    async def wait(
        self, timeout: Duration | None, priority: int, cancel: threading.Event | None = None
    ) -> MultiResult:
        return await self.wait_for(self.decide, timeout, priority, cancel)

    async def wait_for(
        self, ask: Ask[R], timeout: Duration | None, priority: int, cancel: threading.Event | None
    ) -> R:
        place, sizes = self.engine.place(self.costs, self.options), [n for _, _, n in self.costs]
        try:
            return await wait(self.runtime, place, ask, sizes, timeout, priority, cancel)
        except WaitTimeoutError:
            # A repeat needs no room, but may have timed out in the line without having asked.
            if self.options.request_id and (answer := await ask_once(ask, priority)):
                return answer
            raise
