"""Calls to a server: channels, TLS, statuses as errors, and calls that travel together."""

from ratelimit_client._transport.coalescing import Answer, Coalescer, Item, send
from ratelimit_client._transport.connection import Connection, Rpc, UnreachableError
from ratelimit_client._transport.tls import TLS, checked_tls

__all__ = [
    "TLS", "Answer", "Coalescer", "Connection", "Item", "Rpc", "UnreachableError", "checked_tls", "send",
]  # fmt: skip
