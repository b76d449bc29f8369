"""A server's limiters, as a client hands them out."""

from ratelimit._shells import AsyncKeyed, AsyncSingle, Keyed, Single


class RemoteLimiter(Single):
    """From `Client.limiter`: a `Limiter` and a `ResultLimiter`."""


class RemoteKeyedLimiter(Keyed):
    """From `Client.keyed`: a `KeyedLimiter` and a `KeyedResultLimiter`."""


class AsyncRemoteLimiter(AsyncSingle):
    """From `AsyncClient.limiter`: a `Limiter` and a `ResultLimiter` of `ratelimit.aio`."""


class AsyncRemoteKeyedLimiter(AsyncKeyed):
    """From `AsyncClient.keyed`: a `KeyedLimiter` and a `KeyedResultLimiter` of `ratelimit.aio`."""
