"""The last hour's traffic, minute by minute, from which the top keys are read."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Final

from ratelimit._base import SECOND
from ratelimit._core import TICK, Decision, Summary, Tallies, add_to
from ratelimit._runtime import PerProcess, Runtime, fork_safe_lock

MINUTE: Final = 60 * SECOND
HISTORY_LENGTH: Final = 60 * MINUTE
_SHARE_INTERVAL: Final = 1.0
_MOST_TALLIED: Final = 4096
"""Boiling down this many keys holds up a decision for about a millisecond."""


@dataclass(slots=True)
class _Recent:
    """A forked child starts its own, or it would report its parent's decisions again."""

    tallies: Tallies = field(default_factory=lambda: Tallies(0))
    minutes: dict[int, Summary] = field(default_factory=dict)
    """Each is kept under the time at which it began."""
    unshared: set[int] = field(default_factory=set)


class History:
    """This is a memory store's history. In other stores, methods that take a runtime can raise StoreError."""

    def __init__(self, now: Callable[[], int]) -> None:
        self.now = now
        self._lock = fork_safe_lock()
        self._recent = PerProcess(_Recent)

    def observe(self, decisions: Sequence[Decision]) -> None:
        recent, now = self._recent.get(), self.now()
        with self._lock:
            if not 0 <= now - recent.tallies.tick < TICK or recent.tallies.size >= _MOST_TALLIED:
                self._seal(recent, now)
            recent.tallies.count(decisions)

    def _seal(self, recent: _Recent, now: int) -> None:
        """Add the tallies to their minute, and forget the minutes that are over an hour past."""
        tallies, recent.tallies = recent.tallies, Tallies(now - now % TICK)
        if summary := tallies.summary():
            recent.unshared.add(minute := tallies.tick - tallies.tick % MINUTE)
            add_to(recent.minutes.setdefault(minute, {}), summary, trim=True)
        for minute in [one for one in recent.minutes if not -MINUTE < now - one < HISTORY_LENGTH + MINUTE]:
            del recent.minutes[minute]
        recent.unshared.intersection_update(recent.minutes)

    async def share(self, runtime: Runtime) -> None:
        """Show this process's latest decisions to all who use the store. It raises nothing."""
        with self._lock:
            self._seal(self._recent.get(), self.now())

    def share_soon(self) -> None:
        """See that `share` is called, for a caller that has no task of its own to do so."""

    async def read(self, runtime: Runtime, length: int) -> Summary:
        """The traffic of every minute that overlaps the last `length` microseconds."""
        await self.share(runtime)
        total: Summary = {}
        start = (now := self.now()) - length
        await self._add_minutes(runtime, range(start - start % MINUTE, now + 1, MINUTE), total)
        return total

    async def _add_minutes(self, runtime: Runtime, minutes: Sequence[int], total: Summary) -> None:
        for minute in minutes:
            with self._lock:
                add_to(total, self._recent.get().minutes.get(minute, {}), trim=False)
            await runtime.sleep(0)


class SharedHistory(History):
    """The history of a store that several processes share."""

    def __init__(self, now: Callable[[], int], background: Runtime) -> None:
        super().__init__(now)
        self._background, self._has_sender = background, PerProcess(threading.Lock)

    def share_soon(self) -> None:
        if self._has_sender.get().acquire(blocking=False):
            self._background.spawn(self._share_later())

    async def _share_later(self) -> None:
        try:
            await self._background.sleep(_SHARE_INTERVAL)
        finally:
            self._has_sender.get().release()  # From here on, a new decision may come too late for this round.
        await self.share(self._background)
