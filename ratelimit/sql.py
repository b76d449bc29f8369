"""Stores in SQLite, for the processes of one host, and in Postgres, for many hosts."""

import re
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ratelimit._base import SECOND, BadValueError, Duration, positive_microseconds
from ratelimit._stores import ErrorHandler, Store
from ratelimit._stores.sql.backend import SqlBackend
from ratelimit._stores.sql.database import Database

__all__ = ["PostgresStore", "SQLiteStore"]

_NO_FILE = re.compile(r"^$|^:memory:$|^sqlite:|://", re.IGNORECASE)


class _SqlStore(Store):
    _title: str

    def __init__(
        self,
        target: str | PathLike[str],
        *,
        prefix: str = "ratelimit",
        timeout: Duration = 0.25,
        on_error: ErrorHandler | None = None,
        max_keys: int = 1_000_000,
    ) -> None:
        """Nothing connects until the first call, which also makes the tables. The store can be pickled.

        When the database fails, `on_error` gets a `StoreError` and the limiter's `fail` policy answers.
        Limiters that then count in this process hold at most `max_keys` keys.
        """
        database = self._open(target, prefix, positive_microseconds(timeout, "timeout") / SECOND)
        self._backend = SqlBackend(self._title, database, on_error, max_keys)
        options: dict[str, Any] = {
            "prefix": prefix,
            "timeout": timeout,
            "on_error": on_error,
            "max_keys": max_keys,
        }
        # It is a closure, so that no repr shows the URL's password.
        self._recipe: Callable[[], object] = lambda: partial(
            type(self), getattr(database, "path", target), **options
        )

    def _open(self, target: Any, prefix: str, timeout: float) -> Database:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe(), ()


class SQLiteStore(_SqlStore):
    """Counts in a file on a local disk. `target` is its path, or a URL such as `sqlite:///limits.db`."""

    _title = "SQLite"

    def _open(self, target: Any, prefix: str, timeout: float) -> Database:
        from ratelimit._stores.sql.sqlite import SQLiteDatabase

        if isinstance(target, str) and target.lower().startswith("sqlite:///") and "?" not in target:
            target = target[len("sqlite:///") :]
        if not isinstance(target, str | PathLike) or _NO_FILE.search(str(target)):
            raise BadValueError(
                "not a SQLite file; write sqlite:///limits.db, or sqlite:////var/lib/limits.db with four "
                "slashes for an absolute path, and no options"
            )
        return SQLiteDatabase(Path(target), prefix, timeout)


class PostgresStore(_SqlStore):
    """Counts in Postgres, on its clock. `target` is a URL such as `postgresql://app@db.internal/app`."""

    _title = "Postgres"

    def _open(self, target: Any, prefix: str, timeout: float) -> Database:
        try:
            from ratelimit._stores.sql.postgres import PostgresDatabase
        except ImportError:
            raise BadValueError(
                "Postgres needs the extra `postgres`; install this package as `.[postgres]`"
            ) from None
        return PostgresDatabase(target, prefix, timeout)
