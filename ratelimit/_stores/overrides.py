"""Limits that were set for single keys. Each process holds all of them, so a decision asks nobody."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Override(NamedTuple):
    limiter: str
    key: str
    terms: str
    """The limit, as text that only the server reads."""
    expires: int
    """0 for never."""


class Overrides:
    """Those of a memory store. For one event loop."""

    def __init__(self, nanoseconds: Callable[[], int]) -> None:
        self._nanoseconds = nanoseconds
        self.by_limiter: dict[str, dict[str, tuple[str, int]]] = {}
        """Bare tuples of terms and expiry, which the garbage collector soon stops visiting."""
        self._expiries: list[tuple[int, str, str]] = []

    def now(self) -> int:
        return self._nanoseconds() // 1000

    def get(self, limiter: str, key: str) -> Override | None:
        if (entry := self.by_limiter.get(limiter, {}).get(key)) and not 0 < entry[1] <= self.now():
            return Override(limiter, key, *entry)
        return None

    def listed(self, limiter: str, after: str | None, most: int) -> Iterator[Override]:
        """In the order of their keys."""
        entries, now = self.by_limiter.get(limiter, {}), self.now()
        keys = (
            key for key, (_, end) in entries.items() if (after is None or key > after) and not 0 < end <= now
        )
        return (Override(limiter, key, *entries[key]) for key in heapq.nsmallest(most, keys))

    async def put(self, limiter: str, key: str, terms: str, ttl: int) -> Override:
        """A `ttl` of 0 is for ever. Like the next two, it raises StoreError."""
        override = Override(limiter, key, terms, ttl and self.now() + ttl)
        self._note(override)
        if ttl:
            heapq.heappush(self._expiries, (override.expires, limiter, key))
        return override

    async def remove(self, limiter: str, key: str) -> bool:
        """Returns whether there was one."""
        found = self.get(limiter, key) is not None
        self._note(Override(limiter, key, "", 0))
        return found

    async def refresh(self) -> None:
        """Take up what others have changed, and drop some of what has expired."""
        for _ in range(min(len(self._expiries), 1000)):
            if self._expiries[0][0] > self.now():
                return
            _, limiter, key = heapq.heappop(self._expiries)
            if self.get(limiter, key) is None:
                await self.remove(limiter, key)

    def _note(self, override: Override) -> None:
        """Empty terms remove it."""
        limiter, key, terms, expires = override
        entries = self.by_limiter.setdefault(limiter, {})
        if terms:
            entries[key] = terms, expires
        else:
            entries.pop(key, None)
        if not entries:
            del self.by_limiter[limiter]
