"""The SDK: limiters that live on a server, with the same interfaces as local ones."""

from ratelimit_client._client import AsyncClient, Client
from ratelimit_client._errors import (
    AccessDeniedError,
    InvalidRequestError,
    UnknownLimiterError,
    UnreachableError,
)

__all__ = [
    "AccessDeniedError",
    "AsyncClient",
    "Client",
    "InvalidRequestError",
    "UnknownLimiterError",
    "UnreachableError",
]
