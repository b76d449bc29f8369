"""Lets the calls that arrive together on one event loop leave together."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from ratelimit._core import Group, Outcome

MAX_BATCH: Final = 256
"""Charges in one script call, which holds Redis for a millisecond or two."""

_QUIET_TURNS: Final = 8
_MAX_TURNS: Final = 64
_WORTH_SENDING: Final = 32
_STEADY: Final = 4


class Batcher:
    """Keeps one batch in flight. It uses no timer, so a lone call leaves at once."""

    def __init__(self, decide: Callable[[Sequence[Group]], Awaitable[list[Outcome]]]) -> None:
        self._decide = decide
        self._queue: deque[tuple[Sequence[Group], asyncio.Future[list[Outcome]]]] = deque()
        self._loop = asyncio.get_running_loop()
        self._in_flight = False
        self._crowded = True
        self._crowds_in_a_row = 0
        self._sender: asyncio.Task[None] | None = None

    def submit(self, groups: Sequence[Group], *, interruptible: bool) -> Awaitable[list[Outcome]]:
        """The caller must await at once. If `interruptible`, a cancellation may stop the work midway."""
        answer = self._loop.create_future()
        self._queue.append((groups, answer))
        if self._in_flight:
            return answer
        self._in_flight = True
        if self._crowded or not interruptible:
            self._start_sender()
            return answer
        return self._send_alone(groups, answer)

    async def _send_alone(
        self, groups: Sequence[Group], answer: asyncio.Future[list[Outcome]]
    ) -> list[Outcome]:
        """While calls come one at a time, each is sent from its caller's task, which is cheaper."""
        # After a cancellation this stays set. Otherwise callers who give up before the store's timeout
        # would keep the breaker from ever seeing one.
        self._crowded = True
        try:
            await asyncio.sleep(0)
            if len(self._queue) == 1:
                self._queue.clear()
                outcomes = await self._decide(groups)
                self._crowded = bool(self._queue)
                return outcomes
        except asyncio.CancelledError:
            answer.cancel()
            raise
        finally:
            self._in_flight = bool(self._queue)
            if self._in_flight:
                self._start_sender()
        return await answer

    def _start_sender(self) -> None:
        # A task of its own, so that one caller's cancellation cannot break another's call.
        self._sender = self._loop.create_task(self._send_all())

    async def _send_all(self) -> None:
        answers: list[tuple[int, asyncio.Future[list[Outcome]]]] = []
        try:
            while self._queue:
                await self._let_calls_arrive()
                groups, answers = self._next_batch()
                outcomes = await self._decide(groups) if groups else []
                start, abandoned = 0, not groups
                for end, answer in answers:
                    if answer.done():
                        abandoned = True
                    else:
                        answer.set_result(outcomes[start:end])
                    start = end
                self._crowded = abandoned or len(answers) + len(self._queue) > 1
        except BaseException as error:
            self._abandon([answer for _, answer in answers], error)
            raise
        finally:
            self._in_flight = False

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
        waiting = len(self._queue)
        self._crowds_in_a_row = self._crowds_in_a_row + 1 if waiting >= _WORTH_SENDING else 0
        # Callers who keep coming back together would take turns with Redis at being idle. Two halves overlap.
        parted = self._crowds_in_a_row > _STEADY and waiting >= 2 * _WORTH_SENDING
        left_behind = waiting // 2 if parted else 0
        while len(self._queue) > left_behind and charges < MAX_BATCH:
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
