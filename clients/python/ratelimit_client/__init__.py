"""The SDK: limiters that live on a server, with the same interfaces as local ones."""

from ratelimit_client._admin import Inspection, Override
from ratelimit_client._batch import Check, Take
from ratelimit_client._client import AsyncClient, Client
from ratelimit_client._errors import (
    AccessDeniedError,
    InvalidRequestError,
    UnknownLimiterError,
    UnreachableError,
)
from ratelimit_client._limiters import (
    AsyncRemoteKeyedLimiter,
    AsyncRemoteLimiter,
    RemoteKeyedLimiter,
    RemoteLimiter,
)
from ratelimit_client._reservation import AsyncReservation, Reservation
from ratelimit_client._tls import TLS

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
