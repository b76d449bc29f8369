"""The library's engine, over gRPC."""

from ratelimit_client._remote.engine import RemoteEngine

__all__ = ["RemoteEngine"]
