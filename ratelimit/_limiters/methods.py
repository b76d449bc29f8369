"""The four faces of a gate: single or keyed, sync or async. `_interfaces.py` documents the methods."""

import threading
from typing import Any, ClassVar

from ratelimit._base import Duration
from ratelimit._core import LOOK, SHARED_KEY, TAKE, Result, check_key
from ratelimit._engine import Gate
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync


class LimiterMethods:
    _runtime: ClassVar[Runtime]
    _keyed: ClassVar[bool]

    def _attach(self, gate: Gate) -> None:
        self._gate = gate
        self._decide = gate.decider()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_decide"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(self._gate)


class Single(LimiterMethods):
    _runtime, _keyed = BLOCKING, False

    def allow(self, n: int = 1) -> bool:
        return self._decide(SHARED_KEY, n, TAKE)._verdict[0]

    def check(self, n: int = 1) -> Result:
        return self._decide(SHARED_KEY, n, LOOK)

    def take(self, n: int = 1) -> Result:
        return self._decide(SHARED_KEY, n, TAKE)

    def wait(
        self, n: int = 1, *, timeout: Duration | None = None, cancel: threading.Event | None = None
    ) -> Result:
        return run_sync(self._gate.wait(BLOCKING, SHARED_KEY, n, timeout, cancel))

    def reset(self) -> None:
        run_sync(self._gate.reset(BLOCKING, SHARED_KEY))


class Keyed(LimiterMethods):
    _runtime, _keyed = BLOCKING, True

    def allow(self, key: str, n: int = 1) -> bool:
        return self._decide(key, n, TAKE)._verdict[0]

    def check(self, key: str, n: int = 1) -> Result:
        return self._decide(key, n, LOOK)

    def take(self, key: str, n: int = 1) -> Result:
        return self._decide(key, n, TAKE)

    def wait(
        self, key: str, n: int = 1, *, timeout: Duration | None = None, cancel: threading.Event | None = None
    ) -> Result:
        return run_sync(self._gate.wait(BLOCKING, key, n, timeout, cancel))

    def reset(self, key: str) -> None:
        run_sync(self._gate.reset(BLOCKING, check_key(key)))

    def reset_all(self) -> None:
        run_sync(self._gate.reset(BLOCKING, None))


class AsyncSingle(LimiterMethods):
    _runtime, _keyed = ASYNCIO, False

    async def allow(self, n: int = 1) -> bool:
        return (await self.take(n)).allowed

    async def check(self, n: int = 1) -> Result:
        return await self._gate.decide(ASYNCIO, SHARED_KEY, n, LOOK)

    async def take(self, n: int = 1) -> Result:
        return await self._gate.decide(ASYNCIO, SHARED_KEY, n, TAKE)

    async def wait(self, n: int = 1, *, timeout: Duration | None = None) -> Result:
        return await self._gate.wait(ASYNCIO, SHARED_KEY, n, timeout, None)

    async def reset(self) -> None:
        await self._gate.reset(ASYNCIO, SHARED_KEY)


class AsyncKeyed(LimiterMethods):
    _runtime, _keyed = ASYNCIO, True

    async def allow(self, key: str, n: int = 1) -> bool:
        return (await self.take(key, n)).allowed

    async def check(self, key: str, n: int = 1) -> Result:
        return await self._gate.decide(ASYNCIO, key, n, LOOK)

    async def take(self, key: str, n: int = 1) -> Result:
        return await self._gate.decide(ASYNCIO, key, n, TAKE)

    async def wait(self, key: str, n: int = 1, *, timeout: Duration | None = None) -> Result:
        return await self._gate.wait(ASYNCIO, key, n, timeout, None)

    async def reset(self, key: str) -> None:
        await self._gate.reset(ASYNCIO, check_key(key))

    async def reset_all(self) -> None:
        await self._gate.reset(ASYNCIO, None)
