"""One call on several limiters: what `take_all` and its kin, `reserve` and every wait act on."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ratelimit._base import Duration, WaitTimeoutError
from ratelimit._core import TAKE, Mode, MultiResult
from ratelimit._engine.calls import CallOptions, Cost
from ratelimit._engine.engine import Engine
from ratelimit._engine.waiting import R, wait
from ratelimit._runtime import Runtime


class GroupCall(NamedTuple):
    runtime: Runtime
    engine: Engine
    costs: Sequence[Cost]
    options: CallOptions
    labels: Sequence[str]
    """What a result calls each cost's limiter."""

    async def decide(self, mode: Mode) -> MultiResult:
        return MultiResult(
            self.labels, await self.engine.decide_all(self.runtime, self.costs, mode, self.options)
        )

    async def wait(self, timeout: Duration | None, cancel: threading.Event | None = None) -> MultiResult:
        return await self.wait_for(self.decide, timeout, cancel)

    async def wait_for(
        self, ask: Callable[[Mode], Awaitable[R]], timeout: Duration | None, cancel: threading.Event | None
    ) -> R:
        place, sizes = self.engine.place(self.costs, self.options), [n for _, _, n in self.costs]
        try:
            return await wait(self.runtime, place, ask, sizes, timeout, cancel)
        except WaitTimeoutError:
            # A repeat needs no room, but may have timed out in the line without having asked.
            if self.options.request_id and (answer := await ask(TAKE)):
                return answer
            raise
