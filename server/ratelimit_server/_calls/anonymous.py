"""Off loopback with no tokens, anyone may call. So no one call may shut a key out for long."""

import functools
from dataclasses import replace
from typing import Final, TypeVar

from ratelimit._base import SECOND
from ratelimit._core import BUCKET, Limit
from ratelimit._engine import Plan
from ratelimit_server._calls.method import Scope

T = TypeVar("T")

_LONGEST: Final = 3600 * SECOND


def _is_anonymous(scope: Scope) -> bool:
    return not (scope.token.admin or scope.settings.tokens)


def block_length(scope: Scope, asked: int) -> int:
    return min(asked, _LONGEST) if _is_anonymous(scope) else asked


def bounded(scope: Scope, plan: Plan[T]) -> Plan[T]:
    """Cut how long a reservation holds slots, and how deep any charge puts a bucket in debt."""
    if _is_anonymous(scope):
        (group,) = plan.groups
        if group.record and any(charge.limit.is_concurrency for charge in group.charges):
            group.record = replace(group.record, ttl=min(group.record.ttl, _LONGEST))
        for charge in group.charges:
            # Even a refund can turn what a larger tier has taken into debt. A window forgets its debt.
            if not charge.mode.asks and charge.limit.rule.algorithm is BUCKET:
                charge.limit = _with_short_debt(charge.limit)
    return plan


@functools.lru_cache(maxsize=1024)
def _with_short_debt(limit: Limit) -> Limit:
    rule = limit.rule
    ceiling = rule.capacity + _LONGEST * rule.count // rule.period
    return replace(limit, rule=replace(rule, ceiling=min(ceiling, rule.ceiling)))
