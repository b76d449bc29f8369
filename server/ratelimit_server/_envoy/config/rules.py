"""A domain's tree of rules, and how a descriptor finds its way through it."""

import heapq
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

_REWRITTEN: Final = re.compile(r"[:|]|(?<!\d)\d{1,3}(?:\.\d{1,3}){3}(?!\d)")


def stat_name(text: str) -> str:
    """Write it as envoyproxy/ratelimit does, with `_` for `:`, `|` and the dots of an IPv4 address."""
    return _REWRITTEN.sub(lambda found: re.sub(r"\D", "_", found[0]), text)


class Unit(NamedTuple):
    name: str
    number: int
    """The unit has this number in Envoy's enum."""
    seconds: int


UNITS: Final = (
    Unit("second", 1, 1),
    Unit("minute", 2, 60),
    Unit("hour", 3, 3600),
    Unit("day", 4, 86_400),
    Unit("week", 7, 7 * 86_400),
    Unit("month", 5, 30 * 86_400),
    Unit("year", 6, 365 * 86_400),
)


@dataclass(frozen=True, slots=True)
class RateLimit:
    count: int
    unit: Unit | None
    """An unlimited rule has no unit."""
    name: str = ""
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class DescriptorRule:
    key: str
    value: str = ""
    """An empty value matches any."""
    rate_limit: RateLimit | None = None
    limiter: str | None = None
    """A limiter of the main configuration, in place of `rate_limit`."""
    refunds: bool = False
    debt: bool = False
    shadow_mode: bool = False
    quota_mode: bool = False
    share_threshold: bool = False
    detailed_metric: bool = False
    value_to_metric: bool = False
    metadata: Mapping[str, Any] = field(default_factory=dict)
    children: "Level" = field(default_factory=lambda: Level([]))

    @property
    def name(self) -> str:
        """The rule's name as envoyproxy/ratelimit writes it in patterns, metrics and listings."""
        return f"{self.key}_{self.value}" if self.value else self.key

    @property
    def is_wildcard(self) -> bool:
        return "*" in self.key or "*" in self.value


class _Wildcard(NamedTuple):
    position: int
    """The rule has this position among its siblings."""
    pieces: list[str]
    """What lies between the stars of `key_value`. So a star in a key can cover a value too."""
    rule: DescriptorRule


class Level:
    """Sibling rules, in the order of their file. It holds few objects, since a collection walks them all."""

    __slots__ = "_by_entry", "_key_wildcards", "_wildcards", "rules"

    def __init__(self, rules: Sequence[DescriptorRule]) -> None:
        self.rules = rules
        self._by_entry = {(rule.key, rule.value): rule for rule in rules}
        self._wildcards: dict[str, list[_Wildcard]] = {}
        for position, rule in enumerate(rules):
            if rule.is_wildcard:
                wildcards = self._wildcards.setdefault("*" if "*" in rule.key else rule.key, [])
                wildcards.append(_Wildcard(position, rule.name.split("*"), rule))
        self._key_wildcards: Sequence[_Wildcard] = self._wildcards.pop("*", ())

    def match(self, entries: Sequence[tuple[str, str]]) -> list[DescriptorRule]:
        """Return a rule for every entry, or no rules at all. There is no backtracking.

        Each entry gets the exact rule, else the first wildcard that matches, else the rule for any value.
        """
        path, level = [], self
        for key, value in entries:
            rule = level._by_entry.get((key, value)) if value else None
            if rule is None and (key in level._wildcards or level._key_wildcards):
                rule = level._first_covering(level._wildcards.get(key, ()), f"{key}_{value}")
            if (rule := rule or level._by_entry.get((key, ""))) is None:
                return []
            path.append(rule)
            level = rule.children
        return path

    def _first_covering(self, of_key: Sequence[_Wildcard], entry: str) -> DescriptorRule | None:
        wildcards = heapq.merge(of_key, self._key_wildcards) if self._key_wildcards else of_key
        return next((rule for _, pieces, rule in wildcards if _covers(pieces, entry)), None)


def _covers(pieces: Sequence[str], value: str) -> bool:
    """Match each piece where it first occurs. Unlike a regex, this is fast for every value."""
    first, *middle, last = pieces
    start, end = len(first), len(value) - len(last)
    if start > end or not (value.startswith(first) and value.endswith(last)):
        return False
    for piece in middle:
        if (start := value.find(piece, start, end)) < 0:
            return False
        start += len(piece)
    return True
