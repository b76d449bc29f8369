"""The SDK: limiters that live on a server, with the same interfaces as local ones."""

from ratelimit_client._client import AsyncClient, Client
from ratelimit_client._remote import (
    AsyncRemoteKeyedLimiter,
    AsyncRemoteLimiter,
    AsyncReservation,
    Inspection,
    Override,
    RemoteKeyedLimiter,
    RemoteLimiter,
    Reservation,
)
from ratelimit_client._transport import (
    TLS,
    AccessDeniedError,
    Check,
    InvalidRequestError,
    Take,
    UnknownLimiterError,
    UnreachableError,
)

__all__ = [
    "TLS",
    "AccessDeniedError",
    "AsyncClient",
    "AsyncRemoteKeyedLimiter",
    "AsyncRemoteLimiter",
    "AsyncReservation",
    "Check",
    "Client",
    "Inspection",
    "InvalidRequestError",
    "Override",
    "RemoteKeyedLimiter",
    "RemoteLimiter",
    "Reservation",
    "Take",
    "UnknownLimiterError",
    "UnreachableError",
]
