"""The server's background tasks. A crash in one is logged and counted, and the task goes on."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias

Chore: TypeAlias = Callable[[], Awaitable[float]]
"""Does one round of its work, and returns the seconds until the next."""

_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 10.0

_log = logging.getLogger("ratelimit")


class Chores:
    def __init__(self, crashes: Counter[str]) -> None:
        self._crashes = crashes
        self._pauses: dict[str, float] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, name: str, chore: Chore) -> None:
        """Returns after the first round."""
        self.start_after(await self._round(name, chore), name, chore)

    def start_after(self, pause: float, name: str, chore: Chore) -> None:
        self._crashes[name] += 0  # A rate misses the first event of a series that did not start at 0.
        self._tasks.append(asyncio.create_task(self._repeat(name, chore, pause)))

    def stop(self) -> None:
        while self._tasks:
            self._tasks.pop().cancel()

    async def _repeat(self, name: str, chore: Chore, pause: float) -> None:
        while True:
            await asyncio.sleep(pause)
            pause = await self._round(name, chore)

    async def _round(self, name: str, chore: Chore) -> float:
        try:
            pause = await chore()
        except Exception:
            self._crashes[name] += 1
            # Growing pauses keep a lasting fault from filling the log.
            pause = self._pauses[name] = min(2 * self._pauses.get(name, 0) or _FIRST_PAUSE, _LONGEST_PAUSE)
            _log.exception("the background task %r crashed; restarting it in %gs", name, pause)
        else:
            self._pauses.pop(name, None)
        return pause
