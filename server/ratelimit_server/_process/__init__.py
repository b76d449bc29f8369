"""Starts and stops a server, its background tasks and its workers."""

from ratelimit_server._process.running import serve

__all__ = ["serve"]
