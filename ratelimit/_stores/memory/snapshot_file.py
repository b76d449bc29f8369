"""A snapshot's place on disk: a SQLite file, which one process owns."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Final, TypeAlias

from ratelimit._base import OverloadedError, StoreError
from ratelimit._core import State
from ratelimit._stores.memory.snapshot_format_1 import MAGIC, read_format_1
from ratelimit._stores.sql.rows import Row, Rows
from ratelimit._stores.sql.sqlite import SQLiteDatabase

Changes: TypeAlias = Mapping[str, tuple[str, State] | None]
"""The kind and the state for each name, or None for one that is gone."""

CURE: Final = "for the workers of a web server, name the store sqlite:///FILE instead"
_SQLITE_MAGIC: Final = b"SQLite format 3\0"


class UnwritableError(StoreError):
    """No snapshot can be kept in that place."""


class SnapshotFile:
    def __init__(
        self, path: Path, now: Callable[[], int], restore: Callable[[str, str, State], None]
    ) -> None:
        """Claim the file, and hand `restore` each name, kind and state. An unfit file stays as it is."""
        if sys.platform == "win32":
            raise UnwritableError("a snapshot needs Linux, macOS or another Unix")
        import fcntl

        # All names of the file must lead to one lock, and a rename must not replace a link.
        self._path, self._now = Path(os.path.realpath(path)), now
        self._database = _database_at(self._path, now)
        try:
            if self._path.exists() and not self._path.is_file():
                raise StoreError(
                    f"the snapshot {path} is not a regular file; name one, such as limits.snapshot"
                )
            self._claim = open(f"{self._path}.lock", "ab", 0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
            try:
                fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._prepare()
                self._database.scan("", partial(_hand_over, restore))
            except BaseException:
                self.release()
                raise
        except BlockingIOError:
            raise StoreError(
                f"the snapshot {path} is in use by another server or client; "
                f"stop that one, or give each a file of its own; {CURE}"
            ) from None
        except (OSError, OverloadedError) as error:
            raise UnwritableError(f"cannot open the snapshot {path}: {error}") from None
        except ValueError as error:
            raise StoreError(
                f"the snapshot {path} {error}. It was left as it is; to start with no counts, move it away"
            ) from None

    def _prepare(self) -> None:
        if not self._path.exists():
            return self._replace({}, self._now())
        with self._path.open("rb+") as file:
            if (start := file.read(len(MAGIC))) == MAGIC:
                written_at = os.fstat(file.fileno()).st_mtime_ns // 1000
                return self._replace(read_format_1(start + file.read()), min(written_at, self._now()))
        if not start.startswith(_SQLITE_MAGIC):
            raise ValueError("is not a snapshot, or is damaged" if start else "is damaged: it is empty")
        return self._database.verify()

    def _replace(self, rows: Changes, used_at: int) -> None:
        """`used_at` is the time against which a clock that is far ahead shows."""
        draft = Path(f"{self._path}.draft")
        # SQLite would apply the log of a file that was here before.
        for leftover in (
            draft,
            *(Path(f"{one}-{end}") for one in (draft, self._path) for end in ("wal", "shm")),
        ):
            leftover.unlink(missing_ok=True)
        database = _database_at(draft, lambda: used_at)
        try:
            database.transact((), partial(_apply, rows))
            database.settle()
        except StoreError as error:
            draft.unlink(missing_ok=True)
            raise OSError(str(error)) from None
        finally:
            database.close()
        draft.replace(self._path)

    def write(self, changes: Changes) -> None:
        self._database.sweep_if_due()
        self._database.transact((), partial(_apply, changes))

    def release(self) -> None:
        """In a forked child, this leaves the parent's claim standing."""
        self._database.close()
        self._claim.close()


def _database_at(path: Path, now: Callable[[], int]) -> SQLiteDatabase:
    database = SQLiteDatabase(path, "ratelimit", 0, syncs=True)
    database.test_time = now
    return database


def _hand_over(restore: Callable[[str, str, State], None], rows: Rows, found: list[tuple[str, Row]]) -> None:
    for name, row in found:
        if state := rows.state_of(row):
            restore(name, row.kind, state)


def _apply(changes: Changes, rows: Rows) -> None:
    for name, change in changes.items():
        if change:
            rows.put(change[0], name, change[1])
        else:
            rows.delete("", name)
