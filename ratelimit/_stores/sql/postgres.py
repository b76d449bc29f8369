"""A Postgres database, which all hosts share.

A transaction takes two round trips. The first takes advisory locks, in one order so that no two can deadlock,
and reads the rows and the time. The second writes and commits. Nothing outlasts a transaction, neither a
setting nor a prepared statement, so a pooler may give each one another session.
"""

import re
import selectors
import time
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar, Final

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from ratelimit._base import BadValueError, OverloadedError, StoreError, StoreRefusedError
from ratelimit._stores.sql.database import LONGEST_WAIT, Database, LockedError
from ratelimit._stores.sql.rows import SELECT, Statement, among

_LOCK_CLASS: Final = zlib.crc32(b"ratelimit") >> 1
_LOCKS: Final = 1024
"""Names share so many locks, because the server's table of locks is small, and is its other users' too."""
_SCHEMA_LOCK: Final = -1
_LOCK: Final = f"DO $$BEGIN PERFORM pg_advisory_xact_lock({_LOCK_CLASS}, n) FROM unnest(ARRAY{{}}) n; END$$"
_TIME: Final = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
_HAS_SCHEMA: Final = "SELECT 1 FROM pg_class WHERE relname = 'ratelimit_meta' AND pg_table_is_visible(oid)"
_SCHEMA_TIMEOUT: Final = 10.0
_BYTEA, _TEXT = 17, 25

# libpq would take a part of such a password for the host or the database, and name it in its messages.
_STRAY_AT: Final = re.compile(r"\w+://(?:[^@/]*@[^?]*@|[^@/]*/[^?]*@)")

# An error in connecting has no code, and neither have a pooler's own.
_FULL: Final = re.compile(r"^53|too many (?:clients|connections)|slots are reserved|no more connections")
_REFUSAL: Final = re.compile(
    r"^(?:28|3[DF]|42|25006)|authentication failed|no password|pg_hba|does not exist|permission denied"
    r"|no such (?:database|user)|not permitted to log in|certificate|not support SSL|invalid .*value"
    r"|unsupported startup parameter"
)


def _literal(value: bytes | int | str | None) -> str:
    """Bytes go as hex, and the only texts are our own names of kinds, so nothing needs escaping."""
    if isinstance(value, bytes):
        return f"E'\\\\x{value.hex()}'::bytea"
    return "NULL" if value is None else f"'{value}'" if isinstance(value, str) else str(value)


def _value(result: pq.abc.PGresult, row: int, column: int) -> Any:
    if (text := result.get_value(row, column)) is None:
        return None
    kind = result.ftype(column)
    return (
        pq.Escaping().unescape_bytea(text)
        if kind == _BYTEA
        else text.decode()
        if kind == _TEXT
        else int(text)
    )


class PostgresDatabase(Database):
    schema_words: ClassVar = {"bytes": "BYTEA", "clustered": "WITH (fillfactor = 70)"}
    skipping_locked = "FOR UPDATE SKIP LOCKED"
    longest_name = 2400  # An entry of an index has at most 2,704 bytes.

    def __init__(self, url: str, prefix: str, timeout: float) -> None:
        super().__init__(prefix, timeout)
        try:
            given = conninfo_to_dict(url)
            if _STRAY_AT.match(url) or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
                raise ValueError
        except (psycopg.Error, ValueError, TypeError, AttributeError):  # Its message can quote the password.
            raise BadValueError(
                "not a Postgres URL; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with libpq's own "
                "options, and in a password write / ? # @ % as %2F %3F %23 %40 %25"
            ) from None
        self._options: dict[str, Any] = {"connect_timeout": 2, "application_name": "ratelimit", **given}
        self.label = f"Postgres at {given.get('host') or 'localhost'}"
        self._connection: psycopg.Connection[Any] | None = None

    def _begin(self, names: Sequence[bytes], *, locking: bool) -> tuple[int, list[Any]]:
        locks = sorted({zlib.crc32(name) % _LOCKS for name in names}) if locking else []
        reads = [*among(SELECT + " WHERE name IN {}", names), (_TIME, ())]
        deadline = time.monotonic() + max(self.timeout, LONGEST_WAIT)
        while True:  # Nothing has been written yet, so this part can be repeated.
            was_open = self._connection is not None
            try:
                if not was_open:
                    self._connect()
                # A server that is only waiting for a lock must answer in time, or it would seem to be down.
                *rows, (now,) = self._run([*self._locking(locks, self.timeout / 2), *reads])
            except LockedError:
                if time.monotonic() > deadline:
                    raise
                self._run([("ROLLBACK", ())])
                if not was_open:  # Its format may not have been checked yet.
                    self._disconnect()
            except StoreError as error:
                is_silent = isinstance(error.__cause__, TimeoutError)
                if (
                    is_silent and not was_open
                ):  # It has just let us in, as a pooler with no free session does.
                    raise OverloadedError(str(error)) from error
                if is_silent or not (was_open and error.is_outage):
                    raise
                self._disconnect()  # The server may have been restarted while the connection was idle.
            else:
                self.lead = now - time.time_ns() // 1000
                return now, rows

    def _locking(self, locks: list[int], wait: float) -> list[Statement]:
        """The server ends the transaction of a process that has frozen, which frees its locks."""
        most = max(round(wait * 1000), 1)
        begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f"SET LOCAL lock_timeout = {most};"
            f"SET LOCAL idle_in_transaction_session_timeout = {round(max(self.timeout, 5) * 1000)}"
        )
        # `lock_timeout` starts anew for each lock, so it does not bound the wait for several.
        bound = "SET LOCAL statement_timeout ="
        return [(f"{begin};{bound} {most};{_LOCK.format(locks)};{bound} DEFAULT" if locks else begin, ())]

    def _connect(self) -> None:
        try:
            self._connection = psycopg.connect(autocommit=True, **self._options)
        except psycopg.Error as error:
            raise self._failure(str(error)) from error
        if not self._run([(_HAS_SCHEMA, ())]):
            usual, self.timeout = self.timeout, max(self.timeout, _SCHEMA_TIMEOUT)
            try:
                if not self._run([*self._locking([_SCHEMA_LOCK], self.timeout / 2), (_HAS_SCHEMA, ())]):
                    self._create_schema()
                self._run([("COMMIT", ())])
            finally:
                self.timeout = usual
        self._run(self._locking([], self.timeout / 2))
        self._check_version()
        self._run([("COMMIT", ())])

    def _run(self, statements: Sequence[Statement]) -> list[Any]:
        """psycopg's own calls would wait for ever for a server that has frozen."""
        assert self._connection
        link, rows, problem = self._connection.pgconn, list[Any](), ""
        text = ";".join(sql.replace("?", "%s") % tuple(map(_literal, values)) for sql, values in statements)
        try:
            link.send_query(text.encode())
            while link.flush():
                self._wait(link, selectors.EVENT_READ | selectors.EVENT_WRITE)
            while True:
                while link.is_busy():
                    self._wait(link, selectors.EVENT_READ)
                if (result := link.get_result()) is None:
                    break
                if result.status == pq.ExecStatus.FATAL_ERROR:
                    code = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
                    problem = problem or (code + b" " + result.error_message).decode(errors="replace")
                columns = range(result.nfields)
                rows += ([_value(result, row, one) for one in columns] for row in range(result.ntuples))
        except (psycopg.Error, OSError) as error:
            raise self._failure(problem or str(error)) from error
        if problem:
            raise self._failure(problem)
        return rows

    def _wait(self, link: pq.abc.PGconn, events: int) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(link.socket, events)
            if not selector.select(self.timeout):
                raise TimeoutError(f"no answer within {self.timeout:g} s")
        link.consume_input()

    def _failure(self, problem: str) -> StoreError:
        message = f"{self.label} failed: {' '.join(problem.partition('LINE 1:')[0].split())}"
        if problem.startswith(("55P03", "57014")):
            return LockedError(f"{self.label} is locked by another process")
        if _FULL.search(problem):
            return OverloadedError(message)
        return StoreRefusedError(message) if _REFUSAL.search(problem) else StoreError(message)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
