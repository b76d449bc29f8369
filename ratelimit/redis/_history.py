"""The history in Redis. Each process appends a summary every second, and now and then one adds them up."""

import itertools
import secrets
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Final

from ratelimit._base import StoreError
from ratelimit._core import Summary, add_to, pack_summary, unpack_summary
from ratelimit._runtime import PerProcess, Runtime
from ratelimit._stores import HISTORY_LENGTH, MINUTE, SharedHistory
from ratelimit.redis._keyspace import Keyspace, slot_of_stored
from ratelimit.redis._transport import Command, Router, register

_DIGEST: Final = register("redis/history")
_MERGE_EVERY: Final = 6
_MOST_UNSENT: Final = 120
"""While Redis is down, the summaries of about two minutes are kept."""


class _Writer:
    """This holds the summaries that one process has yet to send."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(8).encode()
        self.numbers = itertools.count(1)
        self.unsent: deque[tuple[int, int, bytes]] = deque(maxlen=_MOST_UNSENT)
        """The minute, the number and the packed summary."""


class RedisHistory(SharedHistory):
    def __init__(
        self, now: Callable[[], int], router: Router, keyspace: Keyspace, background: Runtime
    ) -> None:
        super().__init__(now, background)
        self._router, self._keyspace = router, keyspace
        self._writer = PerProcess(_Writer)

    async def share(self, runtime: Runtime) -> None:
        recent, writer = self._recent.get(), self._writer.get()
        with self._lock:
            self._seal(recent, self.now())
            writer.unsent += (
                (minute, next(writer.numbers), pack_summary(one)) for minute, one in recent.minutes.items()
            )
            recent.minutes.clear()
            unsent = list(writer.unsent)
        # Decisions report an outage, and reading the history reports any other fault.
        with suppress(StoreError):
            for entry in unsent:
                minute, number, packed = entry
                lasts = (minute + MINUTE + HISTORY_LENGTH - self.now()) // 1000
                length = await self._run(runtime, minute, b"append", writer.id, number, lasts, packed)
                with self._lock, suppress(ValueError):
                    writer.unsent.remove(entry)
                if length and length % _MERGE_EVERY == 0:
                    await self._merge(runtime, minute)

    async def repack(self, runtime: Runtime) -> None:
        """Write every minute anew, which seals the keys that format 1 kept in clear."""
        latest = self.now() // MINUTE * MINUTE + MINUTE
        for minute in range(latest - HISTORY_LENGTH - 2 * MINUTE, latest + MINUTE, MINUTE):
            await self._merge(runtime, minute, at_least=1)

    async def _merge(self, runtime: Runtime, minute: int, at_least: int = 2) -> None:
        if len(summaries := await self._summaries(runtime, minute)) >= at_least:
            total: Summary = {}
            await _add_up(runtime, summaries, total, trim=True)
            await self._run(runtime, minute, b"merge", summaries[0], len(summaries), pack_summary(total))

    async def _add_minutes(self, runtime: Runtime, minutes: Sequence[int], total: Summary) -> None:
        for minute in minutes:
            await _add_up(runtime, await self._summaries(runtime, minute), total, trim=False)

    async def _summaries(self, runtime: Runtime, minute: int) -> Any:
        key, _ = self._keyspace.history(minute // MINUTE)
        return await self._router.ask(runtime, slot_of_stored(key), (b"LRANGE", key, 0, -1))

    async def _run(self, runtime: Runtime, minute: int, *arguments: bytes | int) -> Any:
        keys = self._keyspace.history(minute // MINUTE)
        command: Command = b"EVALSHA", _DIGEST, 2, *keys, *arguments
        return await self._router.ask(runtime, slot_of_stored(keys[0]), command)


async def _add_up(runtime: Runtime, summaries: Iterable[bytes], total: Summary, *, trim: bool) -> None:
    for packed in summaries:
        with suppress(ValueError, TypeError, AttributeError, LookupError, zlib.error):  # No replica wrote it.
            add_to(total, unpack_summary(packed), trim=trim)
        await runtime.sleep(0)
