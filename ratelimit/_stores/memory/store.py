"""The memory store as users hold it."""

from collections.abc import Callable
from pathlib import Path

from ratelimit._base import BadValueError, ManualClock, nanoseconds_of
from ratelimit._stores.backend import Store
from ratelimit._stores.fail_policy import ErrorHandler
from ratelimit._stores.memory.backend import MemoryBackend


class MemoryStore(Store):
    """Counts in this process. Thread-safe and bounded; `len(store)` is the number of keys held.

    Keys that have fully recovered are dropped during later calls. At `max_keys`, a new key replaces
    those that have used least, of the limiter that is the busiest.
    """

    _backend: MemoryBackend

    def __init__(self, *, max_keys: int = 1_000_000, clock: ManualClock | None = None) -> None:
        self._backend = MemoryBackend(max_keys, _time_of(clock))

    def __len__(self) -> int:
        return self._backend.counters.size

    def __bool__(self) -> bool:
        return True


class SnapshotStore(MemoryStore):
    """A memory store that is kept in a file until it is closed. Raises StoreError if the file is unfit."""

    def __init__(
        self, path: Path, max_keys: int, clock: ManualClock | None, on_error: ErrorHandler | None
    ) -> None:
        from ratelimit._stores.memory.snapshot import SnapshotBackend  # It hooks into exits and forks.

        self._backend = SnapshotBackend(max_keys, _time_of(clock), path, on_error)


def _time_of(clock: ManualClock | None) -> Callable[[], int]:
    if clock is not None and not isinstance(clock, ManualClock):
        raise BadValueError(f"clock must be a ManualClock, not {clock!r}")
    return nanoseconds_of(clock)
