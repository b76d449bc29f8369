"""A snapshot's place on disk: one process owns it, and it is only ever replaced whole."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ratelimit._base import StoreError


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class SnapshotFile:
    """Files are unbuffered, so that a forked child has nothing of the parent's to flush into them."""

    def __init__(self, path: Path) -> None:
        """Claims the file. Raises StoreError if another has, and OSError."""
        if sys.platform == "win32":
            raise StoreError("a snapshot needs Linux, macOS or another Unix; on Windows, use Redis")
        import fcntl

        # All names of the file must lead to one lock, and a rename must not replace a link.
        self._path = Path(os.path.realpath(path))
        if self._path.exists() and not self._path.is_file():
            raise StoreError(f"the snapshot {path} is not a regular file; name one, such as limits.snapshot")
        # The lock has a file of its own, because each write puts a new file under the snapshot's name.
        self._lock = open(f"{self._path}.lock", "ab", buffering=0, opener=_private)  # noqa: SIM115
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            if not isinstance(error, BlockingIOError):
                raise
            raise StoreError(
                f"the snapshot {path} is in use by another server or client; "
                "stop that one, or give each a file of its own"
            ) from None

    def read(self) -> bytes | None:
        """None if nothing has been written yet."""
        with suppress(FileNotFoundError):
            return self._path.read_bytes()
        return None

    def replace(self, parts: Iterable[bytes]) -> None:
        draft = Path(f"{self._path}.draft")
        draft.unlink(missing_ok=True)  # A crash may have left one.
        try:
            with open(draft, "xb", buffering=0, opener=_private) as file:
                for part in parts:
                    written = 0
                    while written < len(part):
                        written += file.write(part[written:])
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError:
            draft.unlink(missing_ok=True)  # It may be what fills the disk.
            raise
        directory = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)

    def release(self) -> None:
        """In a forked child, this leaves the parent's claim standing."""
        self._lock.close()
