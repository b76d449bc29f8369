"""A memory store that outlasts its process: it starts from a file, and a thread keeps that file fresh."""

import asyncio
import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Final

from ratelimit._base import StoreError
from ratelimit._core import Kind, expired_below
from ratelimit._runtime import Runtime
from ratelimit._stores.fail_policy import ErrorHandler, Reporter
from ratelimit._stores.memory.backend import LOCK, MemoryBackend
from ratelimit._stores.memory.snapshot_file import SnapshotFile
from ratelimit._stores.memory.snapshot_format import (
    TABLES,
    Contents,
    FormatError,
    framed,
    overrides_section,
    parse,
    states_section,
)
from ratelimit._stores.memory.table import Table
from ratelimit._stores.memory.table_copy import Piece, TableCopy
from ratelimit._stores.overrides import StoredOverride

_INTERVAL: Final = 8.0
"""Seconds from the start of one write to that of the next. The rest of the promised 10 is for writing."""
_SHORTEST_TURN: Final = 0.0003
_OVERRIDES_A_SECTION: Final = 200
_AGE_BANDS: Final = 16

_open: set["SnapshotBackend"] = set()


class SnapshotBackend(MemoryBackend):
    def __init__(
        self, max_keys: int, nanoseconds: Callable[[], int], path: Path, on_error: ErrorHandler | None
    ) -> None:
        """Raises StoreError, and leaves the file as it is, unless all of it can be used."""
        super().__init__(max_keys, nanoseconds)
        self._path, self._on_error, self._report = path, on_error, Reporter(on_error)
        kinds: tuple[Kind, ...] = "counter", "block", "record", "held"
        self._kept = {name: self.tables.by_kind[kind] for name, kind in zip(TABLES, kinds, strict=True)}
        self._open_file()
        self._copies = [TableCopy(table) for table in self._kept.values()]
        self._abandon_copies()  # The file has all of this. They are there to notice the first change.
        self._saved_overrides: int | None = self.overrides.version
        """Their version in the file, or None if the last write failed."""
        self._closing, self._writing = threading.Event(), threading.RLock()
        _open.add(self)
        threading.Thread(target=self._keep_saving, name="ratelimit-snapshot", daemon=True).start()

    def _open_file(self) -> None:
        try:
            self._file = SnapshotFile(self._path)
            try:
                if (data := self._file.read()) is not None:
                    self._restore(parse(data))
            except BaseException:
                self._file.release()
                raise
        except OSError as error:
            raise StoreError(f"cannot open the snapshot {self._path}: {error}") from None
        except FormatError as error:
            raise StoreError(
                f"the snapshot {self._path} {error}. It was left as it is; "
                "to start with no counts, move it away"
            ) from None

    def _restore(self, contents: Contents) -> None:
        now = self.nanoseconds() // 1000
        for name, pieces in contents.tables.items():
            _fill(self._kept[name], pieces, now)
        ends = (end for piece in contents.tables["blocks"] for end in piece.states)
        self.tables.blocked_until = int.from_bytes(max(ends, default=b""))
        self.overrides.restore(contents.overrides)

    def _keep_saving(self) -> None:
        due = time.monotonic() + _INTERVAL
        while not self._closing.wait(due - time.monotonic()):
            due = time.monotonic() + _INTERVAL
            self.save_changes()

    def save_changes(self) -> None:
        with self._writing:
            if self in _open and (
                self._saved_overrides != self.overrides.version
                or any(copy.is_outdated for copy in self._copies)
            ):
                self._save(self._report, "it will be tried again")

    def _save(self, report: Reporter, if_failed: str) -> None:
        self._saved_overrides, version = None, self.overrides.version
        try:
            self._file.replace(framed(_taking_turns(self._sections())))
        except Exception as error:  # Even a lack of memory must not end the writing for good.
            self._abandon_copies()
            self.snapshot_errors += 1
            cause = str(error) or repr(error)
            report(StoreError(f"cannot write the snapshot {self._path}: {cause}; {if_failed}"))
        else:
            self._saved_overrides = version

    def _sections(self) -> Iterator[bytes]:
        with LOCK:
            now = self.nanoseconds() // 1000
            self._copies = [TableCopy(table) for table in self._kept.values()]
        overrides = self.overrides.copied()
        for name, copy in zip(self._kept, self._copies, strict=True):
            for piece in copy.pieces(LOCK, now):
                yield states_section(name, piece)
        for limiter, entries in overrides.items():
            rows = (StoredOverride(limiter, key, *entry) for key, entry in entries.items())
            while some := list(islice(rows, _OVERRIDES_A_SECTION)):
                yield overrides_section(some)

    def _abandon_copies(self) -> None:
        for copy in self._copies:
            copy.abandon()

    async def close(self, runtime: Runtime) -> None:
        if runtime.blocking:
            self.finish()
        else:
            await asyncio.to_thread(self.finish)

    def finish(self) -> None:
        """Write for the last time, and give the file up. Later calls count in memory alone."""
        if self not in _open:  # In a forked child, the parent's thread may hold `_writing` for ever.
            return
        with self._writing:
            if self not in _open:
                return
            self._closing.set()
            try:  # The usual reporter keeps quiet soon after another failure, and has no later chance.
                self._save(Reporter(self._on_error), "what came after the last complete write is lost")
            finally:
                self.let_go()

    def let_go(self) -> None:
        _open.discard(self)
        for copy in self._copies:
            copy.end()
        self._file.release()


def _taking_turns(sections: Iterator[bytes]) -> Iterator[bytes]:
    """Give the interpreter up often. Python would do so every 5 ms, and one RPC needs it several times.

    A turn lasts as long as the wait before it, so that a busy program cannot starve the write.
    """
    turn_ends = 0.0
    for section in sections:
        yield section
        if (paused := time.perf_counter()) >= turn_ends:
            time.sleep(_SHORTEST_TURN / 2)
            resumed = time.perf_counter()
            turn_ends = resumed + min(max(resumed - paused, _SHORTEST_TURN), sys.getswitchinterval())


def _fill(table: Table, pieces: list[Piece], now: int) -> None:
    """Each process shards keys in its own way, so the oldest of every piece go first, to keep their order."""
    bound = expired_below(now)
    for band in range(_AGE_BANDS):
        for slots, states in pieces:
            part = slice(len(slots) * band // _AGE_BANDS, len(slots) * (band + 1) // _AGE_BANDS)
            for slot, state in zip(slots[part], states[part], strict=True):
                if state >= bound:
                    table.put(slot, state, now)


def _for_each_open(action: Callable[[SnapshotBackend], None]) -> None:
    for backend in list(_open):
        action(backend)


atexit.register(_for_each_open, SnapshotBackend.finish)
if hasattr(os, "register_at_fork"):
    # A child counts on in its own copy of the store. It neither writes the file nor keeps it locked.
    os.register_at_fork(after_in_child=lambda: _for_each_open(SnapshotBackend.let_go))
