"""Usage and overrides as an operator sees them, with the limits in force."""

import sys
from typing import NamedTuple

from ratelimit._base import SECOND, InvalidRequestError, problem_of
from ratelimit._core import INSPECT, Charge, Limit, Verdict, check_key
from ratelimit._engine.calls import Inspection, Override
from ratelimit._engine.limits import new_override, overridden
from ratelimit._engine.plans import Plan, Planner, check_length, plan_one
from ratelimit._runtime import Runtime
from ratelimit._stores import StoredOverride


class OverrideReport(NamedTuple):
    override: Override
    in_force: Limit | None
    """It is None if the override is ignored, for the reason that its rule gives."""
    expires: int


class UsageReport(NamedTuple):
    usage: Verdict
    """Its wait is what is left of a block."""
    in_force: Limit
    source: str
    override_expires: int

    def inspection(self) -> Inspection:
        usage = self.usage
        return Inspection(
            algorithm=self.in_force.rule.name,
            rule=self.in_force.text,
            source=self.source,
            override_expires_at=self.override_expires / SECOND or None,
            limit=usage.limit,
            used=usage.limit - usage.left,
            remaining=0 if usage.wait else max(usage.left, 0),
            reset_at=usage.reset / SECOND or None,
            blocked_for=usage.wait / SECOND,
        )


def plan_inspect(planner: Planner, name: str, key: str, tier: str) -> Plan[UsageReport]:
    in_force = planner.in_force(name, key := check_key(key), tier)
    source, expires = "tier" if tier else "limiter", 0
    if (override := planner.overrides.get(name, key)) and planner.override_on(name, key):
        source, expires = "override", override.expires
    return plan_one(Charge(in_force, key, 0, INSPECT)).then(UsageReport, in_force, source, expires)


def _owner(planner: Planner, name: str) -> Limit | None:
    """Return the limiter, or None if it has left the configuration while its overrides are still stored."""
    left_behind = name in planner.overrides.by_limiter and planner.reaches(name)
    return planner.limiters.get(name) if left_behind else planner.limiter(name)


def _report(limiter: Limit | None, stored: StoredOverride) -> OverrideReport:
    in_force = limiter and overridden(limiter, stored.limit_text, stored.burst)
    flaw = f"it does not suit {limiter.rule.name}" if limiter else "no limiter has this name"
    override = Override(
        limiter=stored.limiter,
        key=stored.key or None,
        rule=in_force.text if in_force else f"ignored, as {flaw}",
        expires_at=stored.expires / SECOND or None,
    )
    return OverrideReport(override, in_force, stored.expires)


async def set_override(
    planner: Planner, runtime: Runtime, name: str, key: str, limit: str, burst: int | None, ttl: int | None
) -> OverrideReport:
    limiter = planner.limiter(name)
    try:
        wanted = new_override(limiter, check_key(key), limit, burst)
    except ValueError as error:
        raise InvalidRequestError(problem_of(error)) from None
    length = 0 if ttl is None else check_length(ttl, "a ttl", 36_525)
    return _report(limiter, await planner.overrides.put(runtime, wanted, length))


async def clear_override(planner: Planner, runtime: Runtime, name: str, key: str) -> bool:
    _owner(planner, name)
    return await planner.overrides.remove(runtime, name, check_key(key))


async def list_overrides(
    planner: Planner,
    runtime: Runtime,
    name: str | None,
    after: tuple[str, str] = ("", ""),
    most: int = sys.maxsize,
) -> list[OverrideReport]:
    """List the overrides in the order of limiter and key, starting behind the pair `after`."""
    await planner.overrides.refresh(runtime)
    names = [name] if name else sorted(filter(planner.reaches, [*planner.overrides.by_limiter]))
    reports: list[OverrideReport] = []
    for one in names:
        limiter = _owner(planner, one)
        if one >= after[0]:
            listed = planner.overrides.listed(one, after[1] if one == after[0] else None, most - len(reports))
            reports += (_report(limiter, stored) for stored in listed)
    return reports
