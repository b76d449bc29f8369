"""Calls to a server: channels, TLS, statuses as errors, and calls that travel together."""

from ratelimit_client._transport.batch import Answer, Check, Item, Take, send
from ratelimit_client._transport.coalescing import Coalescer
from ratelimit_client._transport.connection import Connection, Rpc
from ratelimit_client._transport.errors import (
    AccessDeniedError,
    InvalidRequestError,
    UnknownLimiterError,
    UnreachableError,
)
from ratelimit_client._transport.tls import TLS, checked_tls

__all__ = [
    "TLS", "AccessDeniedError", "Answer", "Check", "Coalescer", "Connection", "InvalidRequestError", "Item",
    "Rpc", "Take", "UnknownLimiterError", "UnreachableError", "checked_tls", "send",
]  # fmt: skip
