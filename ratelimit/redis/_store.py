"""The Redis store as users hold it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ratelimit._base import Duration
from ratelimit._stores import ErrorHandler, Store
from ratelimit.redis._backend import RedisBackend
from ratelimit.redis._transport import Client


class RedisStore(Store):
    """Counts in Redis, on Redis's clock, with one atomic script for each decision.

    `redis` is a URL, or a redis-py client, which then serves only limiters of its own kind, sync or
    async. Nothing connects until the first call. When Redis fails or takes longer than `timeout`,
    `on_error` gets a `StoreError` and the limiter's `fail` policy answers. Limiters that fail to
    `local` then hold at most `max_keys` keys in this process. A store that has a URL can be pickled.
    """

    def __init__(
        self,
        redis: str | Client,
        *,
        prefix: str = "ratelimit",
        timeout: Duration = 0.25,
        on_error: ErrorHandler | None = None,
        max_keys: int = 1_000_000,
    ) -> None:
        self._backend = RedisBackend(redis, prefix, timeout, on_error, max_keys)
        options: dict[str, Any] = {
            "prefix": prefix,
            "timeout": timeout,
            "on_error": on_error,
            "max_keys": max_keys,
        }
        # A closure, so that no repr shows the URL's password.
        self._recipe = (lambda: partial(RedisStore, redis, **options)) if isinstance(redis, str) else None

    def __reduce__(self) -> tuple[Callable[[], "RedisStore"], tuple[()]]:
        if self._recipe is None:
            raise TypeError("ratelimit: a store with a redis-py client cannot be pickled; give it a URL")
        return self._recipe(), ()
