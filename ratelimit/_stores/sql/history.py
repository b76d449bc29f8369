"""The history as rows. Each process keeps one row for each minute, and writes it anew as it grows."""

import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress

from ratelimit._base import StoreError
from ratelimit._core import Summary, add_to, pack_summary, unpack_summary
from ratelimit._runtime import BLOCKING, PerProcess, Runtime
from ratelimit._stores.history import HISTORY_LENGTH, MINUTE, SharedHistory
from ratelimit._stores.sql.access import Access
from ratelimit._stores.sql.rows import Row, Rows


class SqlHistory(SharedHistory):
    def __init__(self, access: Access) -> None:
        super().__init__(access.database.now, BLOCKING)
        self._access = access
        self._writer, self._writing = PerProcess(lambda: secrets.token_hex(8)), PerProcess(threading.Lock)

    async def share(self, runtime: Runtime) -> None:
        recent = self._recent.get()
        with self._lock:
            self._seal(recent, self.now())
            if not recent.unshared:
                return
        # Decisions report an outage, and reading the history reports any other fault.
        with suppress(StoreError):
            await self._access.call(runtime, self._write)

    def _write(self) -> None:
        recent = self._recent.get()

        def write(rows: Rows) -> None:
            for minute, packed in summaries.items():
                state = (minute + MINUTE + HISTORY_LENGTH).to_bytes(8) + packed
                rows.put("history", f"@history:{minute // MINUTE}:{self._writer.get()}", state)

        with self._writing.get():
            with self._lock:
                minutes, recent.unshared = recent.unshared, set()
                summaries = {
                    one: pack_summary(recent.minutes[one]) for one in minutes & recent.minutes.keys()
                }
            try:
                self._access.database.transact((), write)
            except StoreError:
                with self._lock:
                    recent.unshared |= minutes
                raise

    async def _add_minutes(self, runtime: Runtime, minutes: Sequence[int], total: Summary) -> None:
        def add(_: Rows, found: list[tuple[str, Row]]) -> None:
            states.extend(row.state for _, row in found)

        for minute in minutes:
            states: list[bytes] = []
            await self._access.call(runtime, self._access.database.scan, f"@history:{minute // MINUTE}:", add)
            for state in states:
                add_to(total, unpack_summary(state[8:]), trim=False)
                await runtime.sleep(0)
