"""The same names as `ratelimit`, for asyncio: limiters' methods are coroutines."""

from ratelimit._adapters import limited
from ratelimit._base import (
    ExceedsLimitError,
    InvalidNError,
    ManualClock,
    RateLimitError,
    RateLimitExceededError,
    ResetAllUnsupportedError,
    StoreError,
    WaitCancelledError,
    WaitTimeoutError,
)
from ratelimit._core import MultiResult, Result, build_key
from ratelimit._limiters.aio import (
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
from ratelimit._limiters.aio_groups import check_all, take_all, wait_all
from ratelimit._limiters.aio_protocols import KeyedLimiter, KeyedResultLimiter, Limiter, ResultLimiter
from ratelimit._stores import MemoryStore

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
