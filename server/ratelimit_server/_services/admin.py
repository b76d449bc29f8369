"""AdminService: what operators ask."""

from typing import Any, Final

from ratelimit._core import Limit
from ratelimit._engine import (
    OverrideReport,
    Plan,
    UsageReport,
    key_in,
    list_overrides,
    plan_inspect,
    set_override,
)
from ratelimit._runtime import ASYNCIO
from ratelimit._wire import read_time, write_time
from ratelimit.v1 import admin_service_pb2 as admin
from ratelimit_server._calls import Scope, methods_of
from ratelimit_server._services.top import top, why

_PAGE: Final = 1000


def _write_rule(message: admin.Rule, limit: Limit) -> None:
    rule = limit.rule
    message.text, message.capacity, message.count = limit.text, rule.capacity, rule.capacity and rule.count
    write_time(message.period, rule.period)


async def _list_limiters(scope: Scope, _: object, response: Any) -> None:
    scope.require_admin()
    for name, limit in scope.settings.limiters.items():
        if scope.planner.reaches(name):
            info = response.limiters.add(
                name=name, algorithm=limit.rule.name, fail=limit.fail, shadow=limit.shadow
            )
            _write_rule(info.rule, limit)
            for tier, its_limit in limit.tiers.items():
                _write_rule(info.tiers[tier], its_limit)


def _write_override(message: admin.Override, report: OverrideReport) -> None:
    message.limiter, message.rule.text = report.override.limiter, report.override.rule
    if report.override.key:
        message.key = report.override.key
    if report.in_force:
        _write_rule(message.rule, report.in_force)
    write_time(message.expires_at, report.expires)


async def _set_override(scope: Scope, request: admin.AdminServiceSetOverrideRequest, response: Any) -> None:
    scope.require_admin()
    burst = request.burst if request.HasField("burst") else None
    ttl = read_time(request.ttl) if request.HasField("ttl") else None
    report = await set_override(
        scope.planner, ASYNCIO, request.limiter, key_in(request), request.limit, burst, ttl
    )
    _write_override(response.override, report)


async def _clear_override(
    scope: Scope, request: admin.AdminServiceClearOverrideRequest, response: Any
) -> None:
    scope.require_admin()
    response.cleared = await scope.engine.clear_override(ASYNCIO, request.limiter, key_in(request))


async def _list_overrides(
    scope: Scope, request: admin.AdminServiceListOverridesRequest, response: Any
) -> None:
    scope.require_admin()
    last_name, _, last_key = request.page_token.partition("\n")  # No limiter's name holds a line break.
    reports = await list_overrides(scope.planner, ASYNCIO, request.limiter, (last_name, last_key), _PAGE + 1)
    for report in reports[:_PAGE]:
        _write_override(response.overrides.add(), report)
    if reports[_PAGE:]:
        response.next_page_token = f"{response.overrides[-1].limiter}\n{response.overrides[-1].key}"


def _write_usage(report: UsageReport, response: admin.AdminServiceInspectResponse) -> None:
    found = report.inspection()
    response.algorithm, response.used, response.remaining = found.algorithm, found.used, found.remaining
    response.source = admin.RuleSource.Value(f"RULE_SOURCE_{found.source.upper()}")
    _write_rule(response.rule, report.in_force)
    write_time(response.override_expires_at, report.override_expires)
    write_time(response.reset_at, report.usage.reset)
    write_time(response.blocked_for, report.usage.wait)


def _inspect(scope: Scope, request: admin.AdminServiceInspectRequest, response: Any) -> Plan[None]:
    scope.require_admin()
    return plan_inspect(scope.planner, request.limiter, key_in(request), request.tier).then(
        _write_usage, response
    )


async def _store_health(scope: Scope, _: object, response: admin.AdminServiceStoreHealthResponse) -> None:
    scope.require_admin()
    backend = scope.engine.backend
    response.kind, response.reachable = backend.kind, await backend.reachable(ASYNCIO)
    response.down.extend(node for node, is_down in backend.breakers().items() if is_down)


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
