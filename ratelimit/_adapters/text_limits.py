"""The engine behind limits that are written as text on a route."""

import functools
import json
from dataclasses import replace
from decimal import Decimal
from typing import Final, NamedTuple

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
    stem_of,
    with_no_capacity,
)
from ratelimit._engine import LimiterConfig, StoreEngine, rule_from_text
from ratelimit._runtime import Runtime
from ratelimit._stores import Store, backend_of

IN_FLIGHT: Final = "in flight"
"""In place of an algorithm, for the counter of attempts whose `count_if` is still to be asked."""

_SPACE: Final = "@route"
_LARGEST_EXACT: Final = 10_000
_SPANS: Final = 1000
"""The default log of a larger limit has at most so many entries."""


class Counter(NamedTuple):
    """Names the counts of one limit on a route, or of a scope."""

    place: str
    app: str = ""
    """Empty for a scope, which any app may name."""


@functools.lru_cache(maxsize=4096)
def read_limits(text: str, algorithm: str | None) -> tuple[tuple[str, int], ...]:
    """Each limit in the text, in its plainest spelling, with its period. Raises ValueError for a mistake."""
    if text.strip().lower() == "unlimited":
        return ()
    by_period: dict[float, Rate] = {}
    for rate in sorted(parse_limits(text, or_zero=True), key=lambda rate: rate.amount):
        by_period.setdefault(rate.period.seconds, rate)  # Two of one period would share a counter.
    for rate in by_period.values():
        _rule(algorithm, rate)
    return tuple((str(rate), round(period * SECOND)) for period, rate in sorted(by_period.items()))


def _rule(algorithm: str | None, rate: Rate) -> Rule:
    rule, _ = rule_from_text(
        algorithm or "sliding_window", None, str(replace(rate, amount=rate.amount or Decimal(1)))
    )
    if algorithm is None and rule.capacity > _LARGEST_EXACT:
        return replace(rule, grain=rule.period // _SPANS)
    return rule if rate.amount else with_no_capacity(rule)


@functools.lru_cache(maxsize=16_384)
def limiter_name(algorithm: str | None, limit: str, counter: Counter) -> str:
    return json.dumps([algorithm, limit, *counter])


def _limit(name: str, rule: Rule, fail: str = "open", former: Limit | None = None) -> Limit:
    return Limit(name, rule, fail, stem=stem_of(name, f"{_SPACE}:"), former=former)


class _Limiters(dict[str, LimiterConfig]):
    """Makes a limiter from its name, since a function of the request can give any number of limits."""

    def __init__(self, fail: str) -> None:
        self._fail = fail
        self.get = functools.lru_cache(maxsize=16_384)(self._build)  # type: ignore[method-assign]

    def _build(self, name: str) -> LimiterConfig:
        algorithm, text, place, app = json.loads(name)
        in_app = f"{app} " if app else ""
        if algorithm == IN_FLIGHT:
            return LimiterConfig(_limit(in_app + place, concurrency_rule(MAX_LIMIT)))
        # The counter is named by the period and not by the count, so a change of plan keeps the usage.
        rate = parse_limit(text, or_zero=True)
        place = f"{place} {rate.period.seconds:.3f}"
        # Format 1 named no app, and had another default.
        former = _limit(place, _rule(algorithm or "sliding_window_counter", rate))
        has_moved = app or algorithm is None
        return LimiterConfig(
            _limit(in_app + place, _rule(algorithm, rate), self._fail, former if has_moved else None)
        )


class TextLimits:
    def __init__(self, store: Store, fail: str) -> None:
        self._backend = backend_of(store)
        self._all = Limit("all", build_rule("fixed_window", 1, 1), fail, stem=_SPACE)
        self.engine = StoreEngine(store, _Limiters(fail), with_overrides=False)

    async def reset(self, runtime: Runtime) -> None:
        await self._backend.reset(runtime, self._all, None)
