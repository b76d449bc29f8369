"""The clock that users give a store in their tests."""

import time
from collections.abc import Callable
from typing import Final

from ratelimit._base.errors import BadValueError
from ratelimit._base.time import SECOND, Duration, microseconds

ON_ADVANCE: Final[list[Callable[[], None]]] = []
"""These are called whenever any manual clock moves."""


class ManualClock:
    """A clock for tests, which moves only when told to. `start` is in Unix seconds."""

    def __init__(self, start: float = 1_800_000_000) -> None:
        self._now = 0
        self._move(microseconds(start, "start"))

    def now(self) -> float:
        """Return the time in Unix seconds."""
        return self._now / SECOND

    def advance(self, seconds: Duration) -> None:
        """Move the clock, backwards if `seconds` is negative, and let sleeping waiters ask again."""
        self._move(microseconds(seconds, "seconds"))
        for subscriber in ON_ADVANCE:
            subscriber()

    def _move(self, step: int) -> None:
        if self._now + step < 0:
            raise BadValueError("a clock cannot show a time before 1970")
        self._now += step


def nanoseconds_of(clock: ManualClock | None) -> Callable[[], int]:
    """Return a function that reads `clock` in nanoseconds, or the system's clock if there is none."""
    return time.time_ns if clock is None else lambda: clock._now * 1000
