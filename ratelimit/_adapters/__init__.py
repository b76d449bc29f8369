"""From a request or a function call to a key and an answer, for any framework."""

from ratelimit._adapters.decorator import limited
from ratelimit._adapters.key_functions import by_address, by_forwarded, by_header, by_path, combine, host_of
from ratelimit._adapters.paths import resolved
from ratelimit._adapters.request import Request
from ratelimit._adapters.request_limiter import Hook, RequestLimiter, outcome
from ratelimit._adapters.user_input import Key, check_function, check_limiter, fit_key, is_async, own_limiter

__all__ = [
    "Hook", "Key", "Request", "RequestLimiter", "by_address", "by_forwarded", "by_header", "by_path",
    "check_function", "check_limiter", "combine", "fit_key", "host_of", "is_async", "limited", "outcome",
    "own_limiter", "resolved",
]  # fmt: skip
