"""Reads a store URL. No message here repeats the URL, which may hold a password."""

from typing import Any
from urllib.parse import urlsplit

import redis.connection


def connection_settings(url: str) -> dict[str, Any]:
    if urlsplit(url).scheme not in ("redis", "rediss", "unix"):
        raise ValueError("ratelimit: a Redis URL must start with redis://, rediss:// or unix://")
    try:
        settings: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise ValueError("ratelimit: the Redis URL has a bad port or option") from None
    return settings if "path" in settings else {"host": "localhost", "port": 6379, **settings}
