"""Overrides in Redis: a table, and a short log of its changes, which each process follows."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any, Final

from ratelimit._errors import StoreError
from ratelimit._local import PerLoop
from ratelimit._overrides import Override, Overrides
from ratelimit._runtime import ASYNCIO
from ratelimit.redis._keyspace import Keyspace, slot_of_stored
from ratelimit.redis._link import Command
from ratelimit.redis._router import Router
from ratelimit.redis._script import register

_DIGEST: Final = register("redis/overrides")
_SCAN_STEP: Final = 500


def _read(field: bytes, value: bytes) -> Override:
    limiter, key = json.loads(field)
    expires, _, terms = value.decode().partition(" ")
    return Override(limiter, key, terms, int(expires or 0))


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
        self._turn = PerLoop(asyncio.Lock)

    async def put(self, limiter: str, key: str, terms: str, ttl: int) -> Override:
        now, _ = await self._follow(json.dumps([limiter, key]).encode(), terms.encode(), ttl)
        return Override(limiter, key, terms, ttl and now + ttl)

    async def remove(self, limiter: str, key: str) -> bool:
        now, before = await self._follow(field := json.dumps([limiter, key]).encode(), b"", 0)
        return bool(before) and not 0 < _read(field, before).expires <= now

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
        call = b"EVALSHA", _DIGEST, len(self._keys), *self._keys, self._test_time(), self._cursor, *change
        now, before, newest, changes = await self._send(call)
        self._lead = now * 1000 - time.time_ns()
        if changes and changes[0][0] == self._cursor:
            for _, (field, value) in changes[1:]:
                self._note(_read(field, value))
            self._cursor = changes[-1][0]
        elif (
            newest != self._cursor
        ):  # The log no longer holds our place: it was trimmed, flushed or rolled back.
            await self._read_all()
            self._cursor = newest
            return now, before, True
        return now, before, newest != self._cursor

    async def _read_all(self) -> None:
        """What changes meanwhile is in the log, which is read next."""
        fresh, cursor = Overrides(self._nanoseconds), None
        while cursor != b"0":
            cursor, flat = await self._send((b"HSCAN", self._keys[0], cursor or 0, b"COUNT", _SCAN_STEP))
            for field, value in zip(flat[::2], flat[1::2], strict=True):
                fresh._note(_read(field, value))
        self.by_limiter = fresh.by_limiter

    async def _send(self, command: Command) -> Any:
        (reply,) = await self._router.send(ASYNCIO, [(slot_of_stored(self._keys[0]), command)])
        if isinstance(reply, StoreError):
            raise reply
        return reply
