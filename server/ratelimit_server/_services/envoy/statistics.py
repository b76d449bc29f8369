"""Counts hits for each rule, as envoyproxy/ratelimit does."""

from ratelimit._core import REQUIRED, Verdict
from ratelimit_server._services.envoy.matching import MatchedRule
from ratelimit_server._telemetry import Metrics


def count_hit(metrics: Metrics, near_ratio: float, matched: MatchedRule, cost: int, verdict: Verdict) -> None:
    """The positions are those of RULE_STATS."""
    counts = metrics.rules[matched.labels]
    allowed, limit, left, _, _, _, failure = verdict
    counts[0] += cost
    if failure:
        return
    if allowed and left >= 0:
        counts[1] += cost
        over = 0
    else:
        over = min(cost, -left) if left < 0 else cost  # A denial that counted nothing is over by all of it.
        counts[2] += over
        counts[4] += over * (matched.vote is not REQUIRED)
        left = max(left, 0)
    if limit - left > (far := limit * near_ratio):
        counts[3] += min(limit - left - int(far), cost - over)
