"""What applies to a descriptor. All that does not depend on its values is worked out once for each rule."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from ratelimit._base import SECOND
from ratelimit._core import MAX_RECOVERY, REQUIRED, Limit, Vote, assemble
from ratelimit_server._calls import invalid
from ratelimit_server._config import UNITS, DescriptorRule, Unit
from ratelimit_server._services.envoy.rls_pb2 import RateLimitRequest, RateLimitResponse
from ratelimit_server._telemetry import stat_name

MAX_UINT32: Final = 2**32 - 1

_UNIT_BY_NUMBER: Final = {unit.number: unit for unit in UNITS}


class Counter(NamedTuple):
    limit: Limit
    shown: bytes
    """A status with only `current_limit`, encoded."""


@dataclass(frozen=True, slots=True)
class MatchedRule:
    rule: DescriptorRule
    """The one whose limit and flags apply."""
    path: Sequence[DescriptorRule] = ()
    """The rule chosen for each entry. Empty without a match, and for an override."""
    counter: Counter | None = None
    labels: tuple[str, ...] = ("", "")
    """The domain and the path, in metrics. They never hold a caller's text."""
    vote: Vote = REQUIRED
    """NONE for a shadow rule or limiter."""
    shares_threshold: bool = False
    replaces: bool = False
    """Whether its limit takes the place of others in the same request."""

    @property
    def unlimited(self) -> bool:
        return self.rule.rate_limit is not None and self.rule.rate_limit.unit is None


NO_MATCH: Final = MatchedRule(DescriptorRule(""))


@functools.lru_cache(maxsize=65_536)
def match_of(domain: str, limit: Limit | None, *path: DescriptorRule) -> MatchedRule:
    """`limit` is the one in force, if the last rule names a limiter."""
    rule, counter = path[-1], None
    if limit:
        counter = _limiter_counter(limit, rule.shadow_mode)
    elif (plain := rule.rate_limit) and plain.unit:
        counter = _labelled(
            _plain_counter(plain.count, plain.unit, 1, plain.name), domain, *(one.name for one in path)
        )
    labels = domain, *(stat_name(one.name) for one in path)
    vote = Vote.ADVISORY if rule.shadow_mode or (limit and limit.shadow) else REQUIRED
    shares_threshold = any(one.share_threshold for one in path)
    replaces = bool(rule.rate_limit and rule.rate_limit.replaces)
    return MatchedRule(rule, path, counter, labels, vote, shares_threshold, replaces)


def match_of_override(domain: str, override: RateLimitRequest.Override) -> MatchedRule:
    return MatchedRule(
        NO_MATCH.rule, (), _labelled(_override(override), domain, "override"), (domain, "override")
    )


@functools.lru_cache(maxsize=16_384)
def _labelled(counter: Counter, domain: str, *path: str) -> Counter:
    """Plain rules share their limits, but each has top keys of its own."""
    return counter._replace(limit=replace(counter.limit, label=f"@envoy:{'.'.join((domain, *path))}"))


def _override(override: RateLimitRequest.Override) -> Counter:
    unit = _UNIT_BY_NUMBER.get(override.unit)
    multiplier = override.unit_multiplier.value if override.HasField("unit_multiplier") else 1
    if unit is None or not multiplier:
        problem = "a descriptor's limit needs a known unit, and a unit_multiplier above 0 if it has one"
        raise invalid(problem)
    return _plain_counter(override.requests_per_unit, unit, multiplier, "")


def _shown(count: int, unit: Unit, multiplier: int, name: str) -> bytes:
    shown = RateLimitResponse.Limit(requests_per_unit=min(count, MAX_UINT32), name=name)
    shown.unit = unit.number  # type: ignore[assignment]
    if multiplier > 1:
        shown.unit_multiplier.value = min(multiplier, MAX_UINT32)
    return RateLimitResponse.Status(current_limit=shown).SerializeToString()


@functools.lru_cache(maxsize=16_384)
def _plain_counter(count: int, unit: Unit, multiplier: int, name: str) -> Counter:
    """The window's length is part of a counter's name, and the count is not, so a new count keeps usage."""
    seconds = min(unit.seconds * multiplier, MAX_RECOVERY // SECOND)
    limit = Limit("@envoy", assemble("fixed_window", count, count, seconds * SECOND), stem=f"@envoy{seconds}")
    return Counter(limit, _shown(count, unit, multiplier, name))


def _limiter_counter(limit: Limit, shadow_mode: bool) -> Counter:
    period = math.lcm(limit.rule.period, SECOND)  # Envoy has no unit below a second.
    seconds = period // SECOND
    unit = next(unit for unit in reversed(UNITS) if seconds % unit.seconds == 0)
    count = limit.rule.count * period // limit.rule.period if limit.rule.capacity else 0
    shown = _shown(count, unit, seconds // unit.seconds, limit.name)
    # This service excuses a denial itself, once it has counted it.
    return Counter(replace(_shadow_of(limit) if shadow_mode else limit, shadow=False), shown)


def _shadow_of(limit: Limit) -> Limit:
    """The same limit with budgets of its own."""
    return replace(limit, stem=f"@shadow:{limit.stem}", former=limit.former and _shadow_of(limit.former))
