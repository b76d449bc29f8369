"""Overrides in Redis: a table, and a short log of its changes, which each process follows."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from ratelimit._base import StoreError, quoted
from ratelimit._core import check_key
from ratelimit._runtime import ASYNCIO, PerLoop
from ratelimit._stores import Override, Overrides
from ratelimit.redis._keyspace import Keyspace, slot_of_stored
from ratelimit.redis._transport import Command, Router, register

_DIGEST: Final = register("redis/overrides")
_SCAN_STEP: Final = 500
_VALUE: Final = re.compile(rb"(\d{1,17}) (.+)", re.DOTALL)

_log = logging.getLogger("ratelimit")


def _field(limiter: str, key: str) -> bytes:
    return json.dumps([limiter, key]).encode()


def _owner(field: bytes) -> tuple[str, str]:
    match json.loads(field):
        case [str(limiter), str(key)] if limiter.isprintable() and field == _field(limiter, key):
            return limiter, check_key(key) if key else key
    raise ValueError("the field is not a limiter and a key")


def _read(field: bytes, value: bytes) -> Override:
    """An empty value is a removal. Raises ValueError for what no replica would have written."""
    if not value:
        return Override(*_owner(field), "", 0)
    match (parts := _VALUE.fullmatch(value)) and json.loads(parts[2]):
        case {"limit": str(), "burst": int() | None} if parts:
            return Override(*_owner(field), parts[2].decode(), int(parts[1]))
    raise ValueError("the value is not an expiry and a limit")


class SharedOverrides(Overrides):
    """While Redis is away, those that are known stay in force."""

    def __init__(self, router: Router, keyspace: Keyspace, test_time: Callable[[], int]) -> None:
        super().__init__(lambda: test_time() * 1000 or time.time_ns() + self._lead)
        self._router = router
        self._keys = keyspace.overrides()
        self._test_time = test_time
        self._lead = 0
        """By how many nanoseconds the clock of Redis is ahead."""
        self._cursor = b""
        """The last entry of the log that has been taken up."""
        self._fields: dict[bytes, None] = {}
        """Those that Redis is known to hold, the longest unchanged first."""
        self._turn = PerLoop(asyncio.Lock)

    async def put(self, limiter: str, key: str, terms: str, ttl: int) -> Override:
        now, _ = await self._follow(_field(limiter, key), terms.encode(), ttl)
        return Override(limiter, key, terms, ttl and now + ttl)

    async def remove(self, limiter: str, key: str) -> bool:
        now, before = await self._follow(field := _field(limiter, key), b"", 0)
        with suppress(ValueError):
            return bool(before) and not 0 < _read(field, before).expires <= now
        return True  # It was malformed.

    async def refresh(self) -> None:
        await self._follow()

    async def _follow(self, *change: bytes | int) -> tuple[int, bytes]:
        """Make the change, and catch up with the log. Returns its time, and the value that it replaced."""
        async with self._turn.get():
            now, before, behind = await self._step(change)
            while behind:
                *_, behind = await self._step(())
        return now, before

    async def _step(self, change: Command) -> tuple[int, bytes, bool]:
        # Redis can evict the table and keep the log. The oldest field is then the one that is surely gone.
        witness = next(iter(self._fields), b"")
        now, before, newest, changes, witness_stands = await self._send(
            (b"EVALSHA", _DIGEST, 3, *self._keys, self._test_time(), self._cursor, witness, *change)
        )
        self._lead = now * 1000 - time.time_ns()
        if changes and changes[0][0] == self._cursor:
            for _, flat in changes[1:]:
                _take_up(flat, self, self._fields)
            self._cursor = changes[-1][0]
        elif newest != self._cursor:  # Our place in the log is gone: it was trimmed, flushed or rolled back.
            await self._read_all(newest)
            return now, before, True
        if newest == self._cursor and witness in self._fields and not witness_stands:
            await self._read_all(newest)
            return now, before, True
        return now, before, newest != self._cursor

    async def _read_all(self, newest: bytes) -> None:
        """What changes meanwhile is in the log after `newest`, which is read next."""
        fields: dict[bytes, None] = {}
        fresh, cursor = Overrides(self._nanoseconds), None
        while cursor != b"0":
            cursor, flat = await self._send((b"HSCAN", self._keys[0], cursor or 0, b"COUNT", _SCAN_STEP))
            _take_up(flat, fresh, fields)
        if lost := len(self._fields.keys() - fields.keys()):
            _log.warning(
                "Redis no longer holds %d of the known overrides, so they end here too; unless they were "
                "cleared, it has evicted or lost them, and they must be set again",
                lost,
            )
        self.by_limiter, self._fields, self._cursor = fresh.by_limiter, fields, newest

    async def _send(self, command: Command) -> Any:
        (reply,) = await self._router.send(ASYNCIO, [(slot_of_stored(self._keys[0]), command)])
        if isinstance(reply, StoreError):
            raise reply
        return reply


def _take_up(flat: list[bytes], overrides: Overrides, fields: dict[bytes, None]) -> None:
    """Apply fields and values, which alternate."""
    for field, value in zip(flat[::2], flat[1::2], strict=True):
        fields.pop(field, None)
        try:
            overrides._note(_read(field, value))
        except (ValueError, RecursionError) as error:
            name = quoted(field.decode(errors="replace"))
            _log.warning("skipped the malformed override %s in Redis: %s", name, error)
            with suppress(ValueError, RecursionError):  # A replica that starts now will know of none either.
                overrides._note(_read(field, b""))
        else:
            if value:
                fields[field] = None
