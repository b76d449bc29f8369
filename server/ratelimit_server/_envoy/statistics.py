"""Counts hits for each rule, as envoyproxy/ratelimit does."""

import functools
import re
from typing import Final

from ratelimit._result import Verdict
from ratelimit_server._envoy.counting import Hit
from ratelimit_server._envoy.rules import EnvoySettings, Rule
from ratelimit_server._metrics import Metrics

_REWRITTEN: Final = re.compile(r"[:|]|(?<!\d)\d{1,3}(?:\.\d{1,3}){3}(?!\d)")


@functools.lru_cache(maxsize=16_384)
def _labels(domain: str, first: Rule | None = None, second: Rule | None = None, /) -> tuple[str, str, str]:
    """An override has no rule. Its entries are the caller's text, so they cannot name it."""
    return domain, _label(first) if first else "override", _label(second) if second else ""


def _label(rule: Rule) -> str:
    name = f"{rule.key}_{rule.value}" if rule.value else rule.key
    return _REWRITTEN.sub(lambda found: re.sub(r"\D", "_", found[0]), name)


def count_hit(
    metrics: Metrics, envoy: EnvoySettings, domain: str, hit: Hit, cost: int, verdict: Verdict
) -> None:
    """The positions are those of RULE_STATS."""
    counts = metrics.rules[_labels(domain, *hit.path[:2])]
    allowed, limit, left, _, _, failure = verdict
    counts[0] += cost
    if failure:
        return
    if allowed and left >= 0:
        counts[1] += cost
        over = 0
    else:
        over = min(cost, -left) if left < 0 else cost  # A denial that counted nothing is over by all of it.
        counts[2] += over
        counts[4] += over * hit.shadow
    near = limit - int(limit * envoy.near_limit_ratio) - max(left, 0)
    if near > 0:
        counts[3] += min(near, cost - over)
