"""Lets the calls that arrive together on one event loop leave together."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from ratelimit._core import Group, Outcome
from ratelimit._runtime import Batcher

MAX_BATCH: Final = 256
"""Charges in one script call, which holds Redis for a millisecond or two."""

_QUIET_TURNS: Final = 8
_MAX_TURNS: Final = 64
_WORTH_SENDING: Final = 32
_STEADY: Final = 4
_SURELY_ALONE: Final = 16
"""After so many calls that nobody joined, the next does not give others a turn of the loop to join it."""

_Answer = asyncio.Future[list[Outcome]]


class CallBatcher:
    """Keeps one batch in flight. It uses no timer, so a lone call leaves at once."""

    def __init__(self, decide: Callable[[Sequence[Group]], Awaitable[list[Outcome]]]) -> None:
        self._decide = decide
        self._batcher: Batcher[tuple[Sequence[Group], _Answer]] = Batcher(self._send_batch, lambda: 1)
        self._queue = self._batcher.queue
        self._loop = asyncio.get_running_loop()
        self._crowded = True
        self._crowds_in_a_row = self._alone_in_a_row = 0

    def submit(self, groups: Sequence[Group], *, interruptible: bool) -> Awaitable[list[Outcome]]:
        """The caller must await at once. If `interruptible`, a cancellation may stop the work midway."""
        answer, charges = self._loop.create_future(), 0
        for group in groups:
            charges += len(group.charges)
        self._queue.append(((groups, answer), charges))
        if not self._batcher.senders:
            if interruptible and not self._crowded:
                self._batcher.senders = 1
                return self._send_alone(groups, answer)
            self._batcher.wake()
        return answer

    async def _send_alone(self, groups: Sequence[Group], answer: _Answer) -> list[Outcome]:
        """While calls come one at a time, each is sent from its caller's task, which is cheaper."""
        # A cancellation leaves this set, so the next call gets a sender that cannot be cancelled. Otherwise,
        # if every caller gave up before the store's timeout, the breaker would never see a failure.
        self._crowded = True
        try:
            if self._alone_in_a_row < _SURELY_ALONE:
                await asyncio.sleep(0)
            if len(self._queue) == 1:
                self._alone_in_a_row += 1
                self._queue.clear()
                outcomes = await self._decide(groups)
                self._crowded = bool(self._queue)
                return outcomes
        except asyncio.CancelledError:
            answer.cancel()
            raise
        finally:
            self._batcher.senders = 0
            if self._queue:
                self._batcher.wake()
        return await answer

    async def _send_batch(self) -> None:
        calls = []
        try:
            entries = self._batcher.take(await self._gather(), MAX_BATCH)
            # A caller who gave up in the queue is not charged.
            calls = [call for call, _ in entries if not call[1].done()]
            outcomes = await self._decide([group for groups, _ in calls for group in groups]) if calls else []
        except BaseException as error:
            for _, answer in calls + [call for call, _ in self._queue]:
                if not isinstance(error, Exception):
                    answer.cancel()
                elif not answer.done():
                    answer.set_exception(error)
            self._queue.clear()
            raise
        self._crowded, end = not calls or len(calls) + len(self._queue) > 1, 0
        self._alone_in_a_row = 0
        for groups, answer in calls:
            own = outcomes[end : (end := end + len(groups))]
            if answer.done():
                self._crowded = True
            else:
                answer.set_result(own)

    async def _gather(self) -> int:
        """Wait for calls, which grpc.aio hands over several turns of the loop apart. Say how many to send."""
        quiet = 0
        for _ in range(_MAX_TURNS):
            if quiet == _QUIET_TURNS or (waiting := len(self._queue)) >= _WORTH_SENDING:
                break
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == waiting else 0
        waiting = len(self._queue)
        self._crowds_in_a_row = self._crowds_in_a_row + 1 if waiting >= _WORTH_SENDING else 0
        # If the same crowd keeps returning as one batch, it idles while Redis works, and Redis idles while
        # it works. Split in two, one half works while the other is at Redis.
        parted = self._crowds_in_a_row > _STEADY and waiting >= 2 * _WORTH_SENDING
        return waiting - waiting // 2 if parted else waiting
