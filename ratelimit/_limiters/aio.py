"""The limiters for asyncio: each is a constructor and a shell."""

from ratelimit._limiters import constructors as build
from ratelimit._limiters.methods import AsyncKeyed, AsyncSingle


class TokenBucket(build.TokenBucketRule, AsyncSingle):
    """`ratelimit.TokenBucket` with coroutines."""


class KeyedTokenBucket(build.TokenBucketRule, AsyncKeyed):
    """`ratelimit.KeyedTokenBucket` with coroutines."""


class LeakyBucket(build.LeakyBucketRule, AsyncSingle):
    """`ratelimit.LeakyBucket` with coroutines."""


class KeyedLeakyBucket(build.LeakyBucketRule, AsyncKeyed):
    """`ratelimit.KeyedLeakyBucket` with coroutines."""


class FixedWindow(build.FixedWindowRule, AsyncSingle):
    """`ratelimit.FixedWindow` with coroutines."""


class KeyedFixedWindow(build.FixedWindowRule, AsyncKeyed):
    """`ratelimit.KeyedFixedWindow` with coroutines."""


class SlidingWindow(build.SlidingWindowRule, AsyncSingle):
    """`ratelimit.SlidingWindow` with coroutines."""


class KeyedSlidingWindow(build.SlidingWindowRule, AsyncKeyed):
    """`ratelimit.KeyedSlidingWindow` with coroutines."""


class SlidingWindowCounter(build.SlidingWindowCounterRule, AsyncSingle):
    """`ratelimit.SlidingWindowCounter` with coroutines."""


class KeyedSlidingWindowCounter(build.SlidingWindowCounterRule, AsyncKeyed):
    """`ratelimit.KeyedSlidingWindowCounter` with coroutines."""


class Multi(build.MultiRule, AsyncSingle):
    """`ratelimit.Multi` with coroutines."""


class KeyedMulti(build.MultiRule, AsyncKeyed):
    """`ratelimit.KeyedMulti` with coroutines."""
