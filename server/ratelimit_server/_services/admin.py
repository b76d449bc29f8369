"""AdminService: what operators ask."""

from typing import Any, Final

from ratelimit._engine import (
    LimiterConfig,
    OverrideReport,
    UsageReport,
    clear_override,
    key_in,
    list_overrides,
    plan_inspect,
    set_override,
)
from ratelimit._runtime import ASYNCIO
from ratelimit._stores import Backend, MemoryBackend
from ratelimit._wire import read_time, write_time
from ratelimit.v1 import admin_service_pb2 as admin
from ratelimit_server._calls import DecisionPlan, Scope, StoreTask, methods_of, responding
from ratelimit_server._services.top import top, why

_PAGE: Final = 1000


def _write_rule(message: admin.Rule, limiter: LimiterConfig) -> None:
    rule = limiter.limit.rule
    message.text, message.capacity, message.count = limiter.text, rule.capacity, rule.capacity and rule.count
    write_time(message.period, rule.period)


def _list_limiters(scope: Scope, _: object) -> DecisionPlan:
    scope.require_admin()

    def write(response: admin.AdminServiceListLimitersResponse, _: object) -> None:
        for name, limiter in scope.settings.limiters.items():
            if scope.planner.reaches(name):
                limit = limiter.limit
                info = response.limiters.add(
                    name=name, algorithm=limit.rule.name, fail=limit.fail, shadow=limit.shadow
                )
                _write_rule(info.rule, limiter)
                for tier, its_limit in limiter.tiers.items():
                    _write_rule(info.tiers[tier], its_limit)

    return DecisionPlan([], write)


def _write_override(message: admin.Override, report: OverrideReport) -> None:
    message.limiter, message.rule.text = report.override.limiter, report.override.rule
    if report.override.key:
        message.key = report.override.key
    if report.in_force:
        _write_rule(message.rule, report.in_force)
    write_time(message.expires_at, report.expires)


def _set_override(scope: Scope, request: admin.AdminServiceSetOverrideRequest) -> StoreTask:
    scope.require_admin()
    burst = request.burst if request.HasField("burst") else None
    ttl = read_time(request.ttl) if request.HasField("ttl") else None

    async def put(response: Any, _: Backend) -> None:
        report = await set_override(
            scope.planner, ASYNCIO, request.limiter, key_in(request), request.limit, burst, ttl
        )
        _write_override(response.override, report)

    return put


def _clear_override(scope: Scope, request: admin.AdminServiceClearOverrideRequest) -> StoreTask:
    scope.require_admin()

    async def remove(response: Any, _: Backend) -> None:
        response.cleared = await clear_override(scope.planner, ASYNCIO, request.limiter, key_in(request))

    return remove


def _list_overrides(scope: Scope, request: admin.AdminServiceListOverridesRequest) -> StoreTask:
    scope.require_admin()
    last_name, _, last_key = request.page_token.partition("\n")  # No limiter's name holds a line break.

    async def read(response: Any, _: Backend) -> None:
        reports = await list_overrides(
            scope.planner, ASYNCIO, request.limiter, (last_name, last_key), _PAGE + 1
        )
        for report in reports[:_PAGE]:
            _write_override(response.overrides.add(), report)
        if reports[_PAGE:]:
            response.next_page_token = f"{response.overrides[-1].limiter}\n{response.overrides[-1].key}"

    return read


def _write_usage(response: admin.AdminServiceInspectResponse, report: UsageReport) -> None:
    found = report.inspection()
    response.algorithm, response.used, response.remaining = found.algorithm, found.used, found.remaining
    response.source = admin.RuleSource.Value(f"RULE_SOURCE_{found.source.upper()}")
    _write_rule(response.rule, report.in_force)
    write_time(response.override_expires_at, report.override_expires)
    write_time(response.reset_at, report.usage.reset)
    write_time(response.blocked_for, report.usage.wait)


def _inspect(scope: Scope, request: admin.AdminServiceInspectRequest) -> DecisionPlan:
    scope.require_admin()
    return responding(
        plan_inspect(scope.planner, request.limiter, key_in(request), request.tier), _write_usage
    )


def _store_health(scope: Scope, _: object) -> StoreTask:
    scope.require_admin()

    async def probe(response: admin.AdminServiceStoreHealthResponse, backend: Backend) -> None:
        response.kind = "memory" if isinstance(backend, MemoryBackend) else "redis"
        response.reachable = await backend.reachable(ASYNCIO)
        response.down.extend(node for node, is_down in backend.breakers().items() if is_down)

    return probe


RPCS: Final = methods_of(
    admin.DESCRIPTOR.services_by_name["AdminService"],
    ListLimiters=_list_limiters,
    SetOverride=_set_override,
    ClearOverride=_clear_override,
    ListOverrides=_list_overrides,
    Inspect=_inspect,
    Top=top,
    Why=why,
    StoreHealth=_store_health,
)
