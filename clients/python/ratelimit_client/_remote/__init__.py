"""The library's engine, over gRPC."""

from ratelimit_client._remote.admin import RemoteAdmin
from ratelimit_client._remote.engine import RemoteEngine

__all__ = ["RemoteAdmin", "RemoteEngine"]
