"""The engine behind limits that are written as text on a route."""

import functools
from dataclasses import replace
from decimal import Decimal
from typing import Final

from ratelimit._base import SECOND
from ratelimit._core import (
    MAX_LIMIT,
    Limit,
    Rate,
    Rule,
    build_rule,
    concurrency_rule,
    parse_limit,
    parse_limits,
    with_no_capacity,
)
from ratelimit._engine import LimiterConfig, StoreEngine, rule_from_text
from ratelimit._runtime import Runtime
from ratelimit._stores import Store, backend_of

IN_FLIGHT: Final = "in flight"
"""In place of an algorithm, for the counter of attempts whose `count_if` is still to be asked."""

_SPACE: Final = "@route:"
"""No limiter's name leads here, because quoting escapes "@"."""


@functools.lru_cache(maxsize=4096)
def read_limits(text: str, algorithm: str) -> tuple[tuple[str, int], ...]:
    """Each limit in the text, in its plainest spelling, with its period. Raises ValueError for a mistake."""
    if text.strip().lower() == "unlimited":
        return ()
    by_period: dict[float, Rate] = {}
    for rate in sorted(parse_limits(text, or_zero=True), key=lambda rate: rate.amount):
        by_period.setdefault(rate.period.seconds, rate)  # Two of one period would share a counter.
    for rate in by_period.values():
        _rule(algorithm, rate)
    return tuple((str(rate), round(period * SECOND)) for period, rate in sorted(by_period.items()))


def _rule(algorithm: str, rate: Rate) -> Rule:
    rule, _ = rule_from_text(algorithm, None, str(replace(rate, amount=rate.amount or Decimal(1))))
    return rule if rate.amount else with_no_capacity(rule)


def limiter_name(algorithm: str, limit: str, counter: str) -> str:
    return f"{algorithm}|{limit}|{counter}"


def _in_space(limit: Limit, key_prefix: str) -> Limit:
    limit.key_prefix = key_prefix
    if limit.fallback:
        _in_space(limit.fallback, key_prefix)
    return limit


class _Limiters(dict[str, LimiterConfig]):
    """Makes a limiter from its name, since a function of the request can give any number of limits."""

    def __init__(self, fail: str) -> None:
        self._fail = fail
        self.get = functools.lru_cache(maxsize=16_384)(self._build)  # type: ignore[method-assign]

    def _build(self, name: str) -> LimiterConfig:
        algorithm, text, counter = name.split("|", 2)
        if algorithm == IN_FLIGHT:
            limit = Limit(counter, concurrency_rule(MAX_LIMIT))
        else:
            # The counter is named by the period and not by the count, so a change of plan keeps the usage.
            rate = parse_limit(text, or_zero=True)
            limit = Limit(f"{counter} {rate.period.seconds:.3f}", _rule(algorithm, rate), self._fail)
        return LimiterConfig(_in_space(limit, _SPACE + limit.key_prefix))


class TextLimits:
    def __init__(self, store: Store, fail: str) -> None:
        self._backend = backend_of(store)
        self._all = _in_space(Limit("all", build_rule("fixed_window", 1, 1), fail), _SPACE)
        self.engine = StoreEngine(store, _Limiters(fail), with_overrides=False)

    async def reset(self, runtime: Runtime) -> None:
        await self._backend.reset(runtime, self._all, None)
