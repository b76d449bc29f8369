"""The Redis store, which any number of processes can share."""

from ratelimit.redis._store import RedisStore

__all__ = ["RedisStore"]
