"""A server's limiters, as a client hands them out.

Beyond the library's interfaces, a call can name a `tier`, and a `request_id` that makes it safe to repeat.
"""

import threading

from ratelimit._base import Duration
from ratelimit._core import LOOK, SHARED_KEY, TAKE, Result
from ratelimit._limiters import AsyncKeyed, AsyncSingle, Keyed, Single
from ratelimit._runtime import ASYNCIO, BLOCKING, run_sync
from ratelimit_client._remote.engine import RemoteGate


class RemoteLimiter(Single):
    """From `Client.limiter`: a `Limiter` and a `ResultLimiter`."""

    _gate: RemoteGate

    def allow(self, n: int = 1, *, tier: str | None = None, request_id: str | None = None) -> bool:
        return self.take(n, tier=tier, request_id=request_id).allowed

    def check(self, n: int = 1, *, tier: str | None = None) -> Result:
        return run_sync(self._gate.asking(tier).decide(BLOCKING, SHARED_KEY, n, LOOK))

    def take(self, n: int = 1, *, tier: str | None = None, request_id: str | None = None) -> Result:
        return run_sync(self._gate.asking(tier, request_id).decide(BLOCKING, SHARED_KEY, n, TAKE))

    def wait(
        self,
        n: int = 1,
        *,
        timeout: Duration | None = None,
        cancel: threading.Event | None = None,
        tier: str | None = None,
        request_id: str | None = None,
    ) -> Result:
        return run_sync(self._gate.asking(tier, request_id).wait(BLOCKING, SHARED_KEY, n, timeout, cancel))

    def block(self, seconds: Duration) -> None:
        """Deny the shared state to every caller for at least this long, or until a reset."""
        run_sync(self._gate.block(BLOCKING, SHARED_KEY, seconds))


class RemoteKeyedLimiter(Keyed):
    """From `Client.keyed`: a `KeyedLimiter` and a `KeyedResultLimiter`."""

    _gate: RemoteGate

    def allow(self, key: str, n: int = 1, *, tier: str | None = None, request_id: str | None = None) -> bool:
        return self.take(key, n, tier=tier, request_id=request_id).allowed

    def check(self, key: str, n: int = 1, *, tier: str | None = None) -> Result:
        return run_sync(self._gate.asking(tier).decide(BLOCKING, key, n, LOOK))

    def take(self, key: str, n: int = 1, *, tier: str | None = None, request_id: str | None = None) -> Result:
        return run_sync(self._gate.asking(tier, request_id).decide(BLOCKING, key, n, TAKE))

    def wait(
        self,
        key: str,
        n: int = 1,
        *,
        timeout: Duration | None = None,
        cancel: threading.Event | None = None,
        tier: str | None = None,
        request_id: str | None = None,
    ) -> Result:
        return run_sync(self._gate.asking(tier, request_id).wait(BLOCKING, key, n, timeout, cancel))

    def block(self, key: str, seconds: Duration) -> None:
        """Deny the key to every caller for at least this long, or until a reset."""
        run_sync(self._gate.block(BLOCKING, key, seconds))


class AsyncRemoteLimiter(AsyncSingle):
    """From `AsyncClient.limiter`: a `Limiter` and a `ResultLimiter` of `ratelimit.aio`."""

    _gate: RemoteGate

    async def allow(self, n: int = 1, *, tier: str | None = None, request_id: str | None = None) -> bool:
        return (await self.take(n, tier=tier, request_id=request_id)).allowed

    async def check(self, n: int = 1, *, tier: str | None = None) -> Result:
        return await self._gate.asking(tier).decide(ASYNCIO, SHARED_KEY, n, LOOK)

    async def take(self, n: int = 1, *, tier: str | None = None, request_id: str | None = None) -> Result:
        return await self._gate.asking(tier, request_id).decide(ASYNCIO, SHARED_KEY, n, TAKE)

    async def wait(
        self,
        n: int = 1,
        *,
        timeout: Duration | None = None,
        tier: str | None = None,
        request_id: str | None = None,
    ) -> Result:
        return await self._gate.asking(tier, request_id).wait(ASYNCIO, SHARED_KEY, n, timeout, None)

    async def block(self, seconds: Duration) -> None:
        """Deny the shared state to every caller for at least this long, or until a reset."""
        await self._gate.block(ASYNCIO, SHARED_KEY, seconds)


class AsyncRemoteKeyedLimiter(AsyncKeyed):
    """From `AsyncClient.keyed`: a `KeyedLimiter` and a `KeyedResultLimiter` of `ratelimit.aio`."""

    _gate: RemoteGate

    async def allow(
        self, key: str, n: int = 1, *, tier: str | None = None, request_id: str | None = None
    ) -> bool:
        return (await self.take(key, n, tier=tier, request_id=request_id)).allowed

    async def check(self, key: str, n: int = 1, *, tier: str | None = None) -> Result:
        return await self._gate.asking(tier).decide(ASYNCIO, key, n, LOOK)

    async def take(
        self, key: str, n: int = 1, *, tier: str | None = None, request_id: str | None = None
    ) -> Result:
        return await self._gate.asking(tier, request_id).decide(ASYNCIO, key, n, TAKE)

    async def wait(
        self,
        key: str,
        n: int = 1,
        *,
        timeout: Duration | None = None,
        tier: str | None = None,
        request_id: str | None = None,
    ) -> Result:
        return await self._gate.asking(tier, request_id).wait(ASYNCIO, key, n, timeout, None)

    async def block(self, key: str, seconds: Duration) -> None:
        """Deny the key to every caller for at least this long, or until a reset."""
        await self._gate.block(ASYNCIO, key, seconds)
