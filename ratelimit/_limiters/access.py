"""What code that wraps a limiter may ask of one of ours, beyond its public methods."""

from ratelimit._core import SHARED_KEY
from ratelimit._engine import GroupCall, SpanningEngine
from ratelimit._limiters.constructors import LocalLimiter
from ratelimit._limiters.methods import LimiterMethods


def is_keyed(limiter: LimiterMethods) -> bool:
    return limiter._keyed


def can_reserve(limiter: LimiterMethods) -> bool:
    return not isinstance(limiter._engine, SpanningEngine)


def call_on(limiter: LimiterMethods, key: str, n: int, tier: str | None) -> GroupCall:
    """A single limiter ignores the key."""
    options = (
        limiter._options.changed(tier) if tier and not isinstance(limiter, LocalLimiter) else limiter._options
    )
    return limiter._call(key if limiter._keyed else SHARED_KEY, n, options)


def policies_of(limiter: LimiterMethods) -> list[tuple[str, int]]:
    """The name of each of its limits, and its refill time, which only a limiter built in code knows."""
    if isinstance(limiter, LocalLimiter):
        return [(part.limit.name, part.limit.rule.refill_time) for part in limiter._parts]
    return [(member.label, 0) for member in limiter._members]
