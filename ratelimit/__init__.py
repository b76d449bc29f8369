"""Exact rate limiters, in memory or in Redis. `ratelimit.aio` has the same names for asyncio."""

from ratelimit._base import (
    ConfigError,
    ExceedsLimitError,
    InvalidNError,
    InvalidRequestError,
    ManualClock,
    RateLimitError,
    ResetAllUnsupportedError,
    StoreError,
    UnknownLimiterError,
    WaitCancelledError,
    WaitTimeoutError,
)
from ratelimit._core import MultiResult, RateLimitExceededError, Result, build_key
from ratelimit._engine import Check, Explanation, Inspection, LimiterInfo, Override, Take, TopKey
from ratelimit._limiters import RateLimitClient, Reservation
from ratelimit._limiters.embedded import EmbeddedClient
from ratelimit._limiters.protocols import KeyedLimiter, KeyedResultLimiter, Limiter, ResultLimiter
from ratelimit._limiters.sync import (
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
    check_all,
    take_all,
    wait_all,
)
from ratelimit._stores import MemoryStore
from ratelimit._web.decorator import limited

__all__ = [
    "Check", "ConfigError", "EmbeddedClient", "ExceedsLimitError", "Explanation", "FixedWindow", "Inspection",
    "InvalidNError", "InvalidRequestError", "KeyedFixedWindow", "KeyedLeakyBucket", "KeyedLimiter",
    "KeyedMulti", "KeyedResultLimiter", "KeyedSlidingWindow", "KeyedSlidingWindowCounter", "KeyedTokenBucket",
    "LeakyBucket", "Limiter", "LimiterInfo", "ManualClock", "MemoryStore", "Multi", "MultiResult", "Override",
    "RateLimitClient", "RateLimitError", "RateLimitExceededError", "Reservation", "ResetAllUnsupportedError",
    "Result", "ResultLimiter", "SlidingWindow", "SlidingWindowCounter", "StoreError", "Take", "TokenBucket",
    "TopKey", "UnknownLimiterError", "WaitCancelledError", "WaitTimeoutError", "build_key", "check_all",
    "limited", "take_all", "wait_all",
]  # fmt: skip
