"""The classes that users build and call, sync and async side by side."""

from ratelimit._limiters.groups import check_all, take_all, wait_all
from ratelimit._limiters.methods import AsyncKeyed, AsyncSingle, Keyed, LimiterMethods, Single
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
)

__all__ = [
    "AsyncKeyed", "AsyncSingle", "FixedWindow", "Keyed", "KeyedFixedWindow", "KeyedLeakyBucket",
    "KeyedLimiter", "KeyedMulti", "KeyedResultLimiter", "KeyedSlidingWindow", "KeyedSlidingWindowCounter",
    "KeyedTokenBucket", "LeakyBucket", "Limiter", "LimiterMethods", "Multi", "ResultLimiter", "Single",
    "SlidingWindow", "SlidingWindowCounter", "TokenBucket", "check_all", "take_all", "wait_all",
]  # fmt: skip
