"""Turns the descriptors of a request into charges."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from grpc import StatusCode

from ratelimit._algorithms.step import FORCE, LOOK, MAX_USED, REFUND, TAKE
from ratelimit._charges import REQUIRED, Charge, Limit, Vote
from ratelimit._keys import WHOLE, build_key
from ratelimit._rule import MAX_RECOVERY, assemble
from ratelimit._text import quoted
from ratelimit._time import SECOND
from ratelimit_server._envoy.rls_pb2 import RateLimitRequest, RateLimitResponse
from ratelimit_server._envoy.rules import UNITS, EnvoySettings, Level, Rule, Unit
from ratelimit_server._method import CallError, Scope

MAX_UINT32: Final = 2**32 - 1

_UNIT_BY_NUMBER: Final = {unit.number: unit for unit in UNITS}
_NO_RULE: Final = Rule("")


class Counter(NamedTuple):
    limit: Limit
    shown: RateLimitResponse.Limit
    shadow: bool = False
    """Of a shadow limiter, whose denials this service excuses itself, once it has counted them."""


@dataclass(slots=True)
class Hit:
    """One descriptor, and what applies to it."""

    descriptor: RateLimitRequest.Descriptor
    entries: list[tuple[str, str]]
    path: Sequence[Rule]
    """The rule chosen for each entry. Empty without a match, and for an override."""
    rule: Rule
    """The one whose limit and flags apply."""
    counter: Counter | None = None
    charge: Charge | None = None

    @property
    def shadow(self) -> bool:
        return self.rule.shadow_mode or (self.counter is not None and self.counter.shadow)

    @property
    def unlimited(self) -> bool:
        return self.rule.rate_limit is not None and self.rule.rate_limit.unit is None


def text(value: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def read_hits(scope: Scope, envoy: EnvoySettings, request: RateLimitRequest) -> list[Hit]:
    domain = text(request.domain)
    level = envoy.domains.get(domain)
    hits = [_matched(scope, level, descriptor) for descriptor in request.descriptors]
    if len(hits) > 1:
        _drop_replaced(hits)
    if not scope.token.reaches_domain(domain):
        _check_reach(scope, domain, hits)
    default_cost = request.hits_addend or 1
    for hit in hits:
        if hit.counter:
            hit.charge = _charge(envoy, domain, hit, hit.counter.limit, default_cost)
    _assign_votes(envoy, hits)
    return hits


def _check_reach(scope: Scope, domain: str, hits: Sequence[Hit]) -> None:
    """A token that is not for a domain can still use those of its rules that name the token's limiters."""
    for hit in hits:
        if hit.rule.limiter is not None:
            scope.limiter(hit.rule.limiter)
        elif hit.counter:
            raise CallError(
                StatusCode.PERMISSION_DENIED, f"this token is not for the domain {quoted(domain)}"
            )


def _matched(scope: Scope, level: Level | None, descriptor: RateLimitRequest.Descriptor) -> Hit:
    entries = [(text(entry.key), text(entry.value)) for entry in descriptor.entries]
    if level is None:
        return Hit(descriptor, entries, (), _NO_RULE)
    if descriptor.HasField("limit"):
        return Hit(descriptor, entries, (), _NO_RULE, _override(descriptor.limit))
    path = level.match(entries)
    hit = Hit(descriptor, entries, path, rule := path[-1] if path else _NO_RULE)
    if rule.limiter is not None:
        limiter = scope.in_force(scope.settings.limiters[rule.limiter], _limiter_key(hit))
        hit.counter = _limiter_counter(limiter.limit, rule.shadow_mode)
    elif (limit := rule.rate_limit) and limit.unit:
        hit.counter = _plain_counter(limit.count, limit.unit, 1, limit.name)
    return hit


def _override(override: RateLimitRequest.Override) -> Counter:
    unit = _UNIT_BY_NUMBER.get(override.unit)
    multiplier = override.unit_multiplier.value if override.HasField("unit_multiplier") else 1
    if unit is None or not multiplier:
        problem = "a descriptor's limit needs a known unit, and a unit_multiplier above 0 if it has one"
        raise CallError(StatusCode.INVALID_ARGUMENT, problem)
    return _plain_counter(override.requests_per_unit, unit, multiplier, "")


def _shown(count: int, unit: Unit, multiplier: int, name: str) -> RateLimitResponse.Limit:
    shown = RateLimitResponse.Limit(requests_per_unit=min(count, MAX_UINT32), name=name)
    shown.unit = unit.number  # type: ignore[assignment]
    if multiplier > 1:
        shown.unit_multiplier.value = min(multiplier, MAX_UINT32)
    return shown


@functools.lru_cache(maxsize=16_384)
def _plain_counter(count: int, unit: Unit, multiplier: int, name: str) -> Counter:
    """The window's length is part of a counter's name, and the count is not, so a new count keeps usage."""
    seconds = min(unit.seconds * multiplier, MAX_RECOVERY // SECOND)
    limit = Limit.reserved("envoy", seconds, assemble("fixed_window", count, count, seconds * SECOND))
    return Counter(limit, _shown(count, unit, multiplier, name))


@functools.lru_cache(maxsize=16_384)
def _limiter_counter(limit: Limit, shadow_mode: bool) -> Counter:
    period = math.lcm(limit.rule.period, SECOND)  # Envoy has no unit below a second.
    seconds = period // SECOND
    unit = next(unit for unit in reversed(UNITS) if seconds % unit.seconds == 0)
    count = limit.rule.count * period // limit.rule.period
    shown = _shown(count, unit, seconds // unit.seconds, limit.name)
    counted = _shadow_of(limit) if shadow_mode else copy.copy(limit)
    counted.shadow = False
    return Counter(counted, shown, limit.shadow)


def _shadow_of(limit: Limit) -> Limit:
    """The same limit with budgets of its own, in a space that no name leads to, as in `Limit.reserved`."""
    shadow = copy.copy(limit)
    shadow.space = f"@shadow:{limit.space}"
    shadow.local = limit.local and _shadow_of(limit.local)
    return shadow


def _drop_replaced(hits: Sequence[Hit]) -> None:
    """A shadow rule replaces only shadow rules: a dry run must not change what is enforced."""
    replacing = {
        (name, hit.rule.shadow_mode)
        for hit in hits
        if hit.rule.rate_limit
        for name in hit.rule.rate_limit.replaces
    }
    for hit in hits if replacing else ():
        name = hit.rule.rate_limit.name if hit.rule.rate_limit else hit.rule.limiter
        if (name, False) in replacing or (name, hit.rule.shadow_mode) in replacing:
            hit.rule, hit.counter = _NO_RULE, None


def _charge(envoy: EnvoySettings, domain: str, hit: Hit, limit: Limit, cost: int) -> Charge:
    descriptor, rule = hit.descriptor, hit.rule
    if descriptor.HasField("hits_addend"):
        cost = min(descriptor.hits_addend.value, MAX_USED)
    key = _plain_key(domain, hit) if rule.limiter is None else _limiter_key(hit)
    if descriptor.is_negative_hits:
        accepted = rule.limiter is None or rule.refunds
        return Charge(limit, key, cost if accepted else 0, REFUND if accepted else LOOK, Vote.NONE)
    if rule.limiter is None and envoy.stop_counting_when_over:
        return Charge(limit, key, cost, TAKE if cost else LOOK, spills=True)
    if rule.limiter is None or (rule.debt and cost):
        return Charge(limit, key, cost, FORCE)
    return Charge(limit, key, cost, TAKE if cost else LOOK)


def _plain_key(domain: str, hit: Hit) -> str:
    parts = [domain]
    for index, entry in enumerate(hit.entries):
        shared = hit.path and hit.path[index].share_threshold
        parts += (entry[0], hit.path[index].value) if shared else entry
    return build_key(*parts)


def _limiter_key(hit: Hit) -> str:
    open_values = [
        value
        for rule, (_, value) in zip(hit.path, hit.entries, strict=True)
        if not rule.value or ("*" in rule.value and not rule.share_threshold)
    ]
    return build_key(*open_values) if open_values else WHOLE


def is_quota(envoy: EnvoySettings, hit: Hit) -> bool:
    return envoy.quota_mode or hit.rule.quota_mode


def _assign_votes(envoy: EnvoySettings, hits: Sequence[Hit]) -> None:
    quotas = []
    for hit in hits:
        if charge := hit.charge:
            if hit.shadow:
                charge.vote = Vote.NONE
            if is_quota(envoy, hit):
                quotas.append(charge)
    if quotas:
        # A quota that cannot say no, such as a shadow one, keeps all of them from being spent.
        vote = Vote.QUOTA if all(charge.vote is REQUIRED for charge in quotas) else Vote.NONE
        for charge in quotas:
            charge.vote = vote
