"""gRPC on the event loop itself, with libnghttp2 doing all of HTTP/2."""

from ratelimit_server._listeners.fast.listener import FastListener

__all__ = ["FastListener"]
