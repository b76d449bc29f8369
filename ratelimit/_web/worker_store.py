"""The store in which routes count by default: one file for the workers of a server, or else memory.

The file is named after the process that started the workers. So it outlasts each worker, while a new server,
like a new run of tests, starts from zero.
"""

import hashlib
import inspect
import itertools
import logging
import multiprocessing
import os
import stat
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from ratelimit._stores import MemoryStore, Store

_SPAWNING_SERVERS: Final = "uvicorn", "hypercorn", "granian"
_FORGOTTEN_AFTER: Final = 86_400
_SPARE_PLACE: Final = "/dev/shm"
"""A container with a read-only root has no temporary directory, but can write here."""

_made_at: Counter[str] = Counter()


def _callers() -> Iterator[tuple[str, str]]:
    """Yield the module and the function of each frame, from the innermost."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_qualname


def calling_place() -> str:
    """Name what the application is now making, alike in each worker and after a reload of changed code."""
    place = next((":".join(one) for one in _callers() if one[0].partition(".")[0] != "ratelimit"), "")
    _made_at[place] += 1
    return f"{place}:{_made_at[place]}"


def default_store(owner: str) -> Store:
    """Call this in the process that serves. `owner` keeps apart the apps of one server."""
    if sys.platform == "win32" or not _is_worker():
        return MemoryStore()
    from ratelimit.sql import SQLiteStore

    for place in tempfile.gettempdir, lambda: _SPARE_PLACE:
        with suppress(OSError):
            _clear_out(directory := _private_directory(place()))
            name = f"{_name_of(os.getppid())}-{hashlib.sha256(ascii(owner).encode()).hexdigest()[:16]}.db"
            return SQLiteStore(directory / name)
    logging.getLogger("ratelimit").error(
        "each worker counts by itself, since there is no directory for the file that they would share; "
        "name one with TMPDIR, or give RouteLimits a store"
    )
    return MemoryStore()


def _clear_out(directory: Path) -> None:
    """Remove the files of servers that ended long ago."""
    for file in directory.iterdir():
        with suppress(OSError, ValueError):
            is_old = file.stat().st_mtime < time.time() - _FORGOTTEN_AFTER
            if is_old and not file.name.startswith(f"{_name_of(int(file.name.partition('-')[0]))}-"):
                file.unlink()


def _is_worker() -> bool:
    # A gunicorn master sets the variable. A test run that merely imports gunicorn does not.
    if "gunicorn.arbiter" in sys.modules and os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn"):
        return ("gunicorn.arbiter", "Arbiter.setup") not in _callers()  # There the master preloads the app.
    process = multiprocessing.current_process()
    makers = type(process), getattr(process, "_target", None)
    return any(str(getattr(one, "__module__", "")).partition(".")[0] in _SPAWNING_SERVERS for one in makers)


def _name_of(pid: int) -> str:
    """Ids are used again, so where Linux tells when a process began, that is part of its name."""
    with suppress(OSError):
        began = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return f"{pid}-{began.decode()}-{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}"
    with suppress(ProcessLookupError):
        with suppress(PermissionError):  # A master may run as root, and its workers as another user.
            os.kill(pid, 0)
        return str(pid)
    return "ended"


def _private_directory(place: str) -> Path:
    """Anyone can take a name in the temporary directory first, and then the next name serves."""
    for number in itertools.count():
        directory, is_new = Path(place, f"ratelimit-routes-{os.getuid()}-{number}"), False
        with suppress(FileExistsError):
            directory.mkdir(0o700)
            is_new = True
        found = directory.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return directory
        if is_new:
            directory.rmdir()
            break
    raise OSError(f"{place} cannot keep a directory private")
