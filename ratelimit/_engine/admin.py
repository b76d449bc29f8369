"""What an operator asks of a store. A server calls these functions, and so does `StoreAdmin`."""

import sys
from typing import NamedTuple

from ratelimit._base import SECOND, InvalidRequestError, problem_of
from ratelimit._core import INSPECT, Charge, Group, Verdict, check_key
from ratelimit._engine.calls import Explanation, Inspection, LimiterInfo, Override, TopKey
from ratelimit._engine.engine import Admin
from ratelimit._engine.limiter_config import LimiterConfig
from ratelimit._engine.plans import Plan, Planner, carried_out, check_length
from ratelimit._engine.store_engine import StoreEngine
from ratelimit._engine.top import TopQuery, read_traffic, top_keys
from ratelimit._engine.why import explain
from ratelimit._runtime import Runtime
from ratelimit._stores import StoredOverride


class OverrideReport(NamedTuple):
    override: Override
    in_force: LimiterConfig | None
    """None if the override is ignored, for the reason that its rule gives."""
    expires: int


class UsageReport(NamedTuple):
    in_force: LimiterConfig
    source: str
    override_expires: int
    usage: Verdict
    """Its wait is what is left of a block."""

    def inspection(self) -> Inspection:
        usage = self.usage
        return Inspection(
            algorithm=self.in_force.limit.rule.name,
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
    if (override := planner.overrides.get(name, key)) and planner.limiter(name).overridden(override):
        source, expires = "override", override.expires
    group = Group([Charge(in_force.limit, key, 0, INSPECT)])
    return Plan(
        group, lambda outcome: UsageReport(in_force, source, expires, carried_out(outcome).verdicts[0])
    )


def _owner(planner: Planner, name: str) -> LimiterConfig | None:
    """None for a limiter that has left the configuration, but whose overrides are still stored."""
    left_behind = name in planner.overrides.by_limiter and planner.reaches(name)
    return planner.limiters.get(name) if left_behind else planner.limiter(name)


def _report(limiter: LimiterConfig | None, stored: StoredOverride) -> OverrideReport:
    in_force = limiter and limiter.overridden(stored)
    flaw = f"it does not suit {limiter.limit.rule.name}" if limiter else "no limiter has this name"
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
        wanted = limiter.new_override(check_key(key), limit, burst)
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
    """In the order of limiter and key, from behind the pair `after`."""
    await planner.overrides.refresh(runtime)
    names = [name] if name else sorted(filter(planner.reaches, [*planner.overrides.by_limiter]))
    reports: list[OverrideReport] = []
    for one in names:
        limiter = _owner(planner, one)
        if one >= after[0]:
            listed = planner.overrides.listed(one, after[1] if one == after[0] else None, most - len(reports))
            reports += (_report(limiter, stored) for stored in listed)
    return reports


class StoreAdmin(Admin):
    def __init__(self, engine: StoreEngine) -> None:
        self._engine = engine

    async def list_limiters(self, runtime: Runtime) -> list[LimiterInfo]:
        return [
            LimiterInfo(
                name=name,
                algorithm=limiter.limit.rule.name,
                limit=limiter.text,
                fail=limiter.limit.fail,
                shadow=limiter.limit.shadow,
                tiers={tier: limiter.tiers[tier].text for tier in sorted(limiter.tiers)},
            )
            for name, limiter in self._engine.planner.limiters.items()
        ]

    async def inspect(self, runtime: Runtime, name: str, key: str, tier: str) -> Inspection:
        return (await self._engine.carry_out(runtime, plan_inspect, name, key, tier)).inspection()

    async def set_override(
        self, runtime: Runtime, name: str, key: str, limit: str, burst: int | None, ttl: int | None
    ) -> Override:
        return (await set_override(self._engine.planner, runtime, name, key, limit, burst, ttl)).override

    async def clear_override(self, runtime: Runtime, name: str, key: str) -> bool:
        await self._engine.catch_up(runtime)
        return await clear_override(self._engine.planner, runtime, name, key)

    async def list_overrides(self, runtime: Runtime, name: str | None) -> list[Override]:
        return [report.override for report in await list_overrides(self._engine.planner, runtime, name)]

    async def top(self, runtime: Runtime, query: TopQuery) -> list[TopKey]:
        return top_keys(await read_traffic(self._engine.planner, self._engine.history, runtime, query), query)

    async def why(self, runtime: Runtime, text: str) -> list[Explanation]:
        await (engine := self._engine).catch_up(runtime)
        return await explain(engine.planner, engine.backend, engine.history, runtime, text)
