"""The four faces of a gate: single or keyed, sync or async. `_interfaces.py` documents the methods."""

import threading
from typing import Any, ClassVar

from ratelimit._base import Duration
from ratelimit._core import LOOK, TAKE, WHOLE, Result, check_key
from ratelimit._engine import Gate
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, finish


class Shell:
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


class Single(Shell):
    _runtime, _keyed = BLOCKING, False

    def allow(self, n: int = 1) -> bool:
        return self._decide(WHOLE, n, TAKE)._verdict[0]

    def check(self, n: int = 1) -> Result:
        return self._decide(WHOLE, n, LOOK)

    def take(self, n: int = 1) -> Result:
        return self._decide(WHOLE, n, TAKE)

    def wait(
        self, n: int = 1, *, timeout: Duration | None = None, cancel: threading.Event | None = None
    ) -> Result:
        return finish(self._gate.wait(BLOCKING, WHOLE, n, timeout, cancel))

    def reset(self) -> None:
        finish(self._gate.reset(BLOCKING, WHOLE))


class Keyed(Shell):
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
        return finish(self._gate.wait(BLOCKING, key, n, timeout, cancel))

    def reset(self, key: str) -> None:
        finish(self._gate.reset(BLOCKING, check_key(key)))

    def reset_all(self) -> None:
        finish(self._gate.reset(BLOCKING, None))


class AsyncSingle(Shell):
    _runtime, _keyed = ASYNCIO, False

    async def allow(self, n: int = 1) -> bool:
        return (await self.take(n)).allowed

    async def check(self, n: int = 1) -> Result:
        return await self._gate.decide(ASYNCIO, WHOLE, n, LOOK)

    async def take(self, n: int = 1) -> Result:
        return await self._gate.decide(ASYNCIO, WHOLE, n, TAKE)

    async def wait(self, n: int = 1, *, timeout: Duration | None = None) -> Result:
        return await self._gate.wait(ASYNCIO, WHOLE, n, timeout, None)

    async def reset(self) -> None:
        await self._gate.reset(ASYNCIO, WHOLE)


class AsyncKeyed(Shell):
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
