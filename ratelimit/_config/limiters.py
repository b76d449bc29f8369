"""One limiter of the configuration, and the other limits that can judge its counters: tiers and overrides."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Final, TypeVar

from ratelimit._base import ConfigError, quoted
from ratelimit._config.limit_text import SHORTEST_TIME, parse_limit, parse_number, parse_whole_number
from ratelimit._config.values import Reader, Value, one_of, parsed_by, read_fields, read_switch
from ratelimit._core import (
    ALGORITHM_NAMES,
    BUCKET,
    USUAL_DAYS,
    Limit,
    Rule,
    build_rule,
    calendar_rule,
    concurrency_rule,
    with_no_capacity,
    with_no_limit,
    zone_named,
)

_T = TypeVar("_T")

_UNLIMITED: Final = "unlimited"


@dataclass(frozen=True)
class LimiterConfig:
    limit: Limit
    text: str
    """The limit for people to read, such as `100/minute, burst 200`."""
    reset_role: str = "admin"
    zone: tzinfo | None = None
    tiers: Mapping[str, LimiterConfig] = field(default_factory=dict)

    def overridden(self, terms: str) -> LimiterConfig | None:
        """None if the terms do not suit this limiter, whose algorithm must have changed since."""
        return _overridden(self.limit, self.zone, terms)

    def override_terms(self, text: str, burst: int | None) -> str:
        """What is stored of an override. Raises ValueError unless it suits this limiter."""
        # Replicas of an older release read it too, so it is stored in a spelling that they know.
        text = _plainly(self.limit, text)
        _in_place_of(self.limit, self.zone, text, burst)
        return json.dumps({"limit": text, "burst": burst})


@functools.lru_cache(maxsize=16_384)
def _overridden(limit: Limit, zone: tzinfo | None, terms: str) -> LimiterConfig | None:
    with suppress(ValueError):
        match json.loads(terms):
            case {"limit": str(text), "burst": None | int() as burst}:
                return _in_place_of(limit, zone, text, burst)
    return None


def _plainly(limit: Limit, text: str) -> str:
    """The one spelling of a tier's or an override's limit. Every limit of 0 is `0`."""
    if (word := text.strip().lower()) in (_UNLIMITED, "0"):
        return word
    if limit.is_concurrency:
        return str(_parse_in_flight(text, or_zero=True))
    rate = parse_limit(text, or_zero=True)
    return str(rate) if rate.amount else "0"


def _in_place_of(limit: Limit, zone: tzinfo | None, text: str, burst: int | None) -> LimiterConfig:
    """A tier or an override: another rule for the counters of `limit`."""
    text = _plainly(limit, text)
    if text in (_UNLIMITED, "0") and burst is not None:
        raise ValueError(f"a limit that is {text} has no burst; remove it")
    if text == "0":
        return LimiterConfig(limit.under(with_no_capacity(limit.rule)), "0 (denies all)")
    if text == _UNLIMITED:  # Its answer does not depend on the store, so an outage is no reason to deny.
        return LimiterConfig(Limit(limit.name, with_no_limit(limit.rule), "open", shadow=limit.shadow), text)
    rule, text = _rule_of(limit.rule.name, zone, text, burst)
    if rule.algorithm is not BUCKET and rule.period < limit.rule.period:
        raise ValueError(
            "a shorter window than the limiter's own would forget what a key has used; "
            "use the same period, or a limiter of its own"
        )
    return LimiterConfig(limit.under(rule), text)


def _parse_in_flight(text: str, *, or_zero: bool = False) -> int:
    if "/" in text or "per" in text.lower():
        raise ValueError("a concurrency limit has no period; write the number in flight, such as 8")
    return parse_whole_number(text.strip(), or_zero=or_zero)


def _rule_of(algorithm: str, zone: tzinfo | None, text: str, burst: int | None = None) -> tuple[Rule, str]:
    """The rule, and how it reads."""
    if text.lower() == _UNLIMITED:
        raise ValueError("only a tier or an override can be unlimited; give the limiter a limit of its own")
    if algorithm == "concurrency":
        if burst is not None:
            raise ValueError("concurrency has no burst; only token_bucket and leaky_bucket do")
        rule = concurrency_rule(_parse_in_flight(text))
        return rule, f"{rule.capacity} at once"
    rate = parse_limit(text)
    unit, single = rate.period.unit, rate.period.multiple == 1
    if rate.period.seconds < SHORTEST_TIME:
        raise ValueError("the period is too short; use at least 1ms")
    if algorithm == "fixed_window" and burst is None and unit in USUAL_DAYS and (zone or unit != "day"):
        if not single:
            raise ValueError(
                f"a fixed window follows the calendar for one {unit} only; write the period in hours, "
                "or in days and without a timezone, or choose another algorithm"
            )
        return calendar_rule(rate.count, unit, zone or UTC), f"{rate} ({zone or UTC})"
    rule = build_rule(algorithm, rate.count, rate.period.seconds, burst)
    return rule, str(rate) if burst is None else f"{rate}, burst {burst}"


def _limit_fields(value: Value, keys: Mapping[str, Reader]) -> dict[str, Value]:
    fields = {"limit": value} if value.is_scalar and not value.is_empty else value.fields(keys)
    if "limit" not in fields:
        raise value.error(
            "the limit is missing; add one, indented under the name, such as `limit: 100/minute`"
        )
    return fields


def _read_limit(fields: Mapping[str, Value], build: Callable[[str, int | None], _T]) -> _T:
    limit, burst = fields["limit"], fields.get("burst")
    try:
        with (burst or limit).blamed():
            return build(limit.text(), burst.parsed(parse_whole_number) if burst else None)
    except ConfigError:
        with limit.blamed():  # The burst is at fault only if the limit is sound without it.
            build(limit.text(), None)
        raise


def _check_name(name: str, value: Value) -> None:
    if not name:
        raise value.error("the name is empty, so no call could use it; give it one")
    if not name.isprintable() or name != name.strip():
        raise value.error("the name holds an invisible character or an outer space; type it again")
    if name.startswith("@"):
        raise value.error("names that start with @ are the server's own; choose another")


def read_limiter(name: str, value: Value) -> LimiterConfig:
    _check_name(name, value)
    fields = _limit_fields(value, _LIMITER_KEYS)
    options = read_fields(fields, _LIMITER_KEYS)
    algorithm, zone = options.get("algorithm", "token_bucket"), options.get("timezone")
    if "local_share" in options and options.get("fail") != "local":
        raise fields["local_share"].error("applies only with `fail: local`; add that, or remove this key")
    if algorithm == "concurrency" and options.get("fail") == "local":
        raise fields["fail"].error("units held in one process could not be settled; use open or closed")

    rule, text = _read_limit(fields, functools.partial(_rule_of, algorithm, zone))
    with value.blamed():
        limit = Limit(name, rule, **{key: options[key] for key in _LIMIT_OPTIONS if key in options})
    tiers = {}
    if own_tier := options.get("default_tier"):
        _check_name(own_tier, fields["default_tier"])
        tiers[own_tier] = LimiterConfig(limit, text)
    for tier, terms in options.get("tiers", {}).items():
        _check_name(tier, terms)
        if tier == own_tier:
            raise terms.error("`default_tier` gives this name to the limiter's own `limit`; remove this tier")
        tiers[tier] = _read_limit(
            _limit_fields(terms, _RULE_KEYS), functools.partial(_in_place_of, limit, zone)
        )
    if zone and not (rule.calendar or any(tier.limit.rule.calendar for tier in tiers.values())):
        raise fields["timezone"].error(
            "applies only to a fixed_window of a day, week, month or year; remove it"
        )
    return LimiterConfig(limit, text, options.get("reset_role", "admin"), zone, tiers)


def _parse_share(text: str) -> float:
    share = parse_number(text)
    if share > 1:
        raise ValueError(f"{quoted(text)} is more than the whole limit; use at most 1, such as 0.25")
    return float(share)


_RULE_KEYS: Final[dict[str, Reader]] = {"limit": Value.text, "burst": parsed_by(parse_whole_number)}
_LIMIT_OPTIONS: Final = ("fail", "local_share", "shadow")
_LIMITER_KEYS: Final[dict[str, Reader]] = {
    **_RULE_KEYS,
    "algorithm": one_of(*ALGORITHM_NAMES, "concurrency"),
    "fail": one_of("open", "closed", "local"),
    "local_share": parsed_by(_parse_share),
    "shadow": read_switch,
    "reset_role": one_of("use", "admin"),
    "tiers": Value.entries,
    "default_tier": Value.text,
    "timezone": parsed_by(zone_named),
}
