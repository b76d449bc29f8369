"""Lets the calls that arrive together on one event loop leave together."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from ratelimit._charges import Group, Outcome

MAX_BATCH: Final = 256
"""Charges in one script call, which holds Redis for a millisecond or two."""

_QUIET_TURNS: Final = 8
_MAX_TURNS: Final = 64
_WORTH_SENDING: Final = 32


class Batcher:
    """Keeps one batch in flight. It uses no timer, so a lone call leaves at once."""

    def __init__(self, decide: Callable[[Sequence[Group]], Awaitable[list[Outcome]]]) -> None:
        self._decide = decide
        self._queue: deque[tuple[Sequence[Group], asyncio.Future[list[Outcome]]]] = deque()
        self._loop = asyncio.get_running_loop()
        # Its own task sends a batch, so that one caller's cancellation cannot break another's call.
        self._sender: asyncio.Task[None] | None = None
        self._crowded = False

    def submit(self, groups: Sequence[Group]) -> asyncio.Future[list[Outcome]]:
        answer = self._loop.create_future()
        self._queue.append((groups, answer))
        if self._sender is None or self._sender.done():
            self._sender = self._loop.create_task(self._send_all())
        return answer

    async def _send_all(self) -> None:
        while self._queue:
            if self._crowded:
                await self._let_calls_arrive()
            groups, answers = self._next_batch()
            try:
                outcomes = await self._decide(groups) if groups else []
            except BaseException as error:
                self._abandon([answer for _, answer in answers], error)
                raise
            start = 0
            for end, answer in answers:
                if not answer.done():
                    answer.set_result(outcomes[start:end])
                start = end
            self._crowded = len(answers) + len(self._queue) > 1

    async def _let_calls_arrive(self) -> None:
        """grpc.aio hands calls over one by one, up to several turns of the loop apart."""
        quiet = 0
        for _ in range(_MAX_TURNS):
            waiting = len(self._queue)
            if quiet == _QUIET_TURNS or waiting >= _WORTH_SENDING:
                return
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == waiting else 0

    def _next_batch(self) -> tuple[list[Group], list[tuple[int, asyncio.Future[list[Outcome]]]]]:
        batch: list[Group] = []
        answers, charges = [], 0
        while self._queue and charges < MAX_BATCH:
            groups, answer = self._queue.popleft()
            if not answer.done():  # A caller who gave up in the queue is not charged.
                batch += groups
                answers.append((len(batch), answer))
                for group in groups:
                    charges += len(group.charges)
        return batch, answers

    def _abandon(self, answers: list[asyncio.Future[list[Outcome]]], error: BaseException) -> None:
        answers += [answer for _, answer in self._queue]
        self._queue.clear()
        for answer in answers:
            if not isinstance(error, Exception):
                answer.cancel()
            elif not answer.done():
                answer.set_exception(error)
