"""The same names as `ratelimit`, for asyncio: limiters' methods are coroutines."""

from ratelimit._clock import ManualClock
from ratelimit._decorator import limited
from ratelimit._errors import (
    ExceedsLimitError,
    InvalidNError,
    RateLimitError,
    RateLimitExceededError,
    ResetAllUnsupportedError,
    StoreError,
    WaitCancelledError,
    WaitTimeoutError,
)
from ratelimit._keys import build_key
from ratelimit._memory import MemoryStore
from ratelimit._result import MultiResult, Result
from ratelimit.aio._groups import check_all, take_all, wait_all
from ratelimit.aio._interfaces import KeyedLimiter, KeyedResultLimiter, Limiter, ResultLimiter
from ratelimit.aio._limiters import (
    FixedWindow,
    KeyedFixedWindow,
    KeyedLeakyBucket,
    KeyedMulti,
    KeyedSlidingWindow,
    KeyedSlidingWindowCounter,
    KeyedTokenBucket,
    LeakyBucket,
    Multi,
    SlidingWindow,
    SlidingWindowCounter,
    TokenBucket,
)

__all__ = [
    "ExceedsLimitError",
    "FixedWindow",
    "InvalidNError",
    "KeyedFixedWindow",
    "KeyedLeakyBucket",
    "KeyedLimiter",
    "KeyedMulti",
    "KeyedResultLimiter",
    "KeyedSlidingWindow",
    "KeyedSlidingWindowCounter",
    "KeyedTokenBucket",
    "LeakyBucket",
    "Limiter",
    "ManualClock",
    "MemoryStore",
    "Multi",
    "MultiResult",
    "RateLimitError",
    "RateLimitExceededError",
    "ResetAllUnsupportedError",
    "Result",
    "ResultLimiter",
    "SlidingWindow",
    "SlidingWindowCounter",
    "StoreError",
    "TokenBucket",
    "WaitCancelledError",
    "WaitTimeoutError",
    "build_key",
    "check_all",
    "limited",
    "take_all",
    "wait_all",
]
