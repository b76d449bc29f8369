"""Finds the limits whose usage matters for too long to be kept in memory alone."""

from typing import Final

from ratelimit._base import SECOND, quoted
from ratelimit._core import Rule
from ratelimit_server._config.settings import Settings
from ratelimit_server._envoy.config.rules import Level

_DAY: Final = 86_400 * SECOND
_MOST_NAMED: Final = 5


def restart_warnings(settings: Settings) -> tuple[str, ...]:
    if settings.store != "memory" or settings.snapshot:
        return ()
    names = [
        quoted(name)
        for name, limiter in settings.limiters.items()
        if any(_is_long(one.rule) for one in (limiter, *limiter.tiers.values()))
    ]
    domains = settings.envoy.domains if settings.envoy else {}
    names += [f"Envoy domain {quoted(name)}" for name, level in domains.items() if _has_long_rule(level)]
    if not names:
        return ()
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        (
            f"a restart forgets what was used of limits of a day or more ({', '.join(names[:_MOST_NAMED])}"
            f"{more}); keep it with --snapshot FILE, or in Redis with --store URL"
        ),
    )


def _is_long(rule: Rule) -> bool:
    """A fraction such as 33.33/hour is held as 3333 in 100 hours, so a period counts only in whole days."""
    return rule.refill_time >= _DAY or (rule.period > 0 and rule.period % _DAY == 0)


def _has_long_rule(level: Level) -> bool:
    return any(
        (rule.rate_limit and (unit := rule.rate_limit.unit) and unit.seconds * SECOND >= _DAY)
        or _has_long_rule(rule.children)
        for rule in level.rules
    )
