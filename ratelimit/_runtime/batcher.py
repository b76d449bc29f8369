"""A queue whose items leave in batches, with no timer and no task for each item."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Batcher(Generic[T]):
    """Its owner appends (item, weight) to `queue` and calls `wake`. `send_batch` must `take` from it."""

    def __init__(self, send_batch: Callable[[], Awaitable[None]], most_senders: Callable[[], int]) -> None:
        self._send_batch, self._most_senders = send_batch, most_senders
        self.queue: deque[tuple[T, int]] = deque()
        self.senders = 0
        self._tasks: list[asyncio.Task[None]] = []  # A loop holds its tasks only weakly.

    def wake(self) -> None:
        """Start a sender if one is needed. It has its own task, so no caller's cancellation can stop it."""
        if self._needs_sender(self.senders):
            self.senders += 1
            self._tasks = [task for task in self._tasks if not task.done()]
            self._tasks.append(asyncio.create_task(self._send_all()))

    def take(self, count: int, full_weight: float) -> list[tuple[T, int]]:
        """Remove the oldest `count` entries, or fewer once their weights add up to `full_weight`."""
        batch, queue = [], self.queue
        for _ in range(min(count, len(queue))):
            batch.append(entry := queue.popleft())
            if (full_weight := full_weight - entry[1]) <= 0:
                break
        return batch

    def _needs_sender(self, others: int) -> bool:
        return bool(self.queue) and others < self._most_senders()

    async def _send_all(self) -> None:
        try:
            while self._needs_sender(self.senders - 1):
                await self._send_batch()
        finally:
            self.senders -= 1
