"""The limiters for threads: each is a constructor and a shell."""

from ratelimit._limiters import constructors as build
from ratelimit._limiters.methods import Keyed, Single


class TokenBucket(build.TokenBucketRule, Single):
    """Holds up to `burst` tokens, starts full, and gains `rate` every `per` seconds, continuously."""


class KeyedTokenBucket(build.TokenBucketRule, Keyed):
    """A `TokenBucket` for each key."""


class LeakyBucket(build.LeakyBucketRule, Single):
    """Fills up to `capacity`, and drains by `rate` every `per` seconds. A meter, not a queue."""


class KeyedLeakyBucket(build.LeakyBucketRule, Keyed):
    """A `LeakyBucket` for each key."""


class FixedWindow(build.FixedWindowRule, Single):
    """Admits `limit` units in each `window`. A duration follows the Unix epoch, and a word the calendar."""


class KeyedFixedWindow(build.FixedWindowRule, Keyed):
    """A `FixedWindow` for each key."""


class SlidingWindow(build.SlidingWindowRule, Single):
    """Admits `limit` units in any trailing `window`, exactly, by keeping a log of calls."""


class KeyedSlidingWindow(build.SlidingWindowRule, Keyed):
    """A `SlidingWindow` for each key."""


class SlidingWindowCounter(build.SlidingWindowCounterRule, Single):
    """Approximates a sliding window from the counts of two fixed ones."""


class KeyedSlidingWindowCounter(build.SlidingWindowCounterRule, Keyed):
    """A `SlidingWindowCounter` for each key."""


class Multi(build.MultiRule, Single):
    """Several limiters as one: a call is charged to all of them or to none."""


class KeyedMulti(build.MultiRule, Keyed):
    """A `Multi` of keyed limiters. A single limiter among them is shared by all keys."""
