"""Turns the numbers that users give into a rule, or says why they describe no limiter."""

import math
from dataclasses import replace
from datetime import UTC, tzinfo
from fractions import Fraction
from typing import Final

from ratelimit._base import SECOND, BadValueError, Duration, positive_microseconds
from ratelimit._core.algorithms.bucket import BUCKET
from ratelimit._core.algorithms.concurrency import CONCURRENCY
from ratelimit._core.algorithms.fixed_window import FIXED_WINDOW
from ratelimit._core.algorithms.sliding_counter import SLIDING_COUNTER
from ratelimit._core.algorithms.sliding_log import SLIDING_LOG
from ratelimit._core.algorithms.step import MAX_USED, Rule
from ratelimit._core.calendar import USUAL_DAYS, Calendar

ALGORITHMS: Final = {
    "token_bucket": BUCKET,
    "leaky_bucket": BUCKET,
    "fixed_window": FIXED_WINDOW,
    "sliding_window": SLIDING_LOG,
    "sliding_window_counter": SLIDING_COUNTER,
}
ALGORITHM_NAMES: Final = tuple(ALGORITHMS)

MAX_LIMIT: Final = 10**12
MAX_RECOVERY: Final = 36_525 * 86_400 * SECOND
UNLIMITED: Final = MAX_USED - 1
"""The capacity of a rule without a limit. A cost of MAX_USED stands for an invalid one, and must not fit."""
_MAX_DIVISOR: Final = 2**52  # what `muldiv` in step.lua can take


def build_rule(algorithm: str, count: float | Fraction, period: Duration, burst: int | None = None) -> Rule:
    """`count` units each `period`. Only a bucket has a burst, which defaults to the count."""
    if algorithm not in ALGORITHMS:
        raise BadValueError(f"unknown algorithm {algorithm!r}; use one of {', '.join(ALGORITHMS)}")
    if ALGORITHMS[algorithm] is BUCKET:
        rate = _amount(count, "rate")
        size = "burst" if algorithm == "token_bucket" else "capacity"
        capacity = math.ceil(rate) if burst is None else whole(burst, size)
        return _recoverable(algorithm, capacity, *_integer_rate(rate, positive_microseconds(period, "per")))
    if burst is not None:
        raise BadValueError(f"{algorithm} has no burst; only token_bucket and leaky_bucket do")
    limit = whole(count, "limit")
    return _recoverable(algorithm, limit, limit, positive_microseconds(period, "window"))


def calendar_rule(count: float | Fraction, unit: str, zone: tzinfo = UTC) -> Rule:
    """A fixed window of one day, week, month or year."""
    if unit not in USUAL_DAYS:
        raise BadValueError(f"a window must be a duration or one of {', '.join(USUAL_DAYS)}, not {unit!r}")
    rule = build_rule("fixed_window", count, USUAL_DAYS[unit] * 86_400)
    return replace(rule, calendar=Calendar(unit, zone))


def concurrency_rule(count: float | Fraction) -> Rule:
    limit = whole(count, "limit")
    return Rule("concurrency", CONCURRENCY, limit, limit, 0, MAX_USED)


def assemble(algorithm: str, capacity: int, count: int, period: int) -> Rule:
    """A rule from integers that are known to be in range. The period is in microseconds."""
    kind = ALGORITHMS[algorithm]
    ceiling = min(MAX_RECOVERY * count // period, MAX_USED) if kind is BUCKET else MAX_USED
    return Rule(algorithm, kind, capacity, count, period, ceiling)


def with_no_capacity(rule: Rule) -> Rule:
    """The same counters, which no cost fits. A bucket keeps its rate, so that earlier usage still drains."""
    return replace(rule, capacity=0, count=rule.count if rule.algorithm is BUCKET else 0)


def with_no_limit(rule: Rule) -> Rule:
    """The same counters and windows, with more room than a caller can use."""
    if rule.algorithm is BUCKET:
        return assemble(rule.name, UNLIMITED, UNLIMITED, SECOND)
    return replace(rule, capacity=UNLIMITED, count=UNLIMITED)


def scaled(rule: Rule, share: float) -> Rule:
    """The same rule for one of several processes. It admits one unit at a time if the whole does."""
    part = _amount(share, "local_share")
    capacity = max(math.floor(rule.capacity * part), min(rule.capacity, 1))
    if rule.algorithm is not BUCKET:
        return replace(rule, capacity=capacity, count=capacity)
    slowest = Fraction(capacity * rule.period, MAX_RECOVERY)
    return assemble(rule.name, capacity, *_integer_rate(max(rule.count * part, slowest), rule.period))


def whole(value: float | Fraction, what: str) -> int:
    amount = _amount(value, what)
    if amount.denominator != 1:
        raise BadValueError(f"{what} must be a whole number, not {float(value)}")
    return amount.numerator


def _amount(value: float | Fraction, what: str) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, int | float | Fraction):
        raise BadValueError(f"{what} must be a number, not {value!r}")
    if not 0 < value <= MAX_LIMIT:
        raise BadValueError(f"{what} must be positive and at most 10^12, not {value}")
    exact = Fraction(value)
    if not isinstance(value, float):
        return exact
    # Whoever writes 0.1 or 1 / 3 means the simple fraction, not the binary one beside it.
    simple = (exact.limit_denominator(10**digits) for digits in range(3, 16, 3))
    return next((fraction for fraction in simple if float(fraction) == value), exact)


def _integer_rate(rate: Fraction, period: int) -> tuple[int, int]:
    count, period = rate.numerator, period * rate.denominator
    if max(count, period) <= _MAX_DIVISOR:
        return count, period
    speed = Fraction(count, period)
    if speed * MAX_RECOVERY >= 1:  # A slower rate could round to none, and is refused as it stands.
        near = speed.limit_denominator(_MAX_DIVISOR // math.ceil(speed) - 1)
        # Never faster than asked. The finest step down is one microsecond more for `count` units.
        scale = (_MAX_DIVISOR - 1) // max(near.numerator, near.denominator)
        count = near.numerator * scale
        return (near.numerator, near.denominator) if near <= speed else (count, math.ceil(count / speed))
    return speed.numerator, speed.denominator


def _recoverable(algorithm: str, capacity: int, count: int, period: int) -> Rule:
    windows = 2 if ALGORITHMS[algorithm] is SLIDING_COUNTER else 1
    if capacity * period * windows > MAX_RECOVERY * count:
        raise BadValueError("this limit would need more than 100 years to recover")
    return assemble(algorithm, capacity, count, period)
