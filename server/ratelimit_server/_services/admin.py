"""AdminService: what operators ask."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, Final

from ratelimit._config import LimiterConfig
from ratelimit._core import BLOCK, Charge, Group, Outcome
from ratelimit._stores import Override, Store
from ratelimit._wire import write_time
from ratelimit.v1 import admin_service_pb2 as admin
from ratelimit_server._calls import DecisionPlan, Scope, StoreTask, checked, methods_of
from ratelimit_server._services.reading import carried_out, optional_key, valid_duration

_PAGE: Final = 1000


def _write_rule(message: admin.Rule, limiter: LimiterConfig) -> None:
    rule = limiter.limit.rule
    message.text, message.capacity, message.count = limiter.text, rule.capacity, rule.capacity and rule.count
    write_time(message.period, rule.period)


def _list_limiters(scope: Scope, _: object, response: admin.AdminServiceListLimitersResponse) -> DecisionPlan:
    scope.require_admin()
    for name, limiter in scope.settings.limiters.items():
        if scope.token.reaches(name):
            limit = limiter.limit
            info = response.limiters.add(
                name=name, algorithm=limit.rule.name, fail=limit.fail, shadow=limit.shadow
            )
            _write_rule(info.rule, limiter)
            for tier, terms in limiter.tiers.items():
                _write_rule(info.tiers[tier], terms)
    return DecisionPlan([], lambda _: response)


def _subject(scope: Scope, request: Any) -> tuple[LimiterConfig, str]:
    scope.require_admin()
    return scope.limiter(request.limiter), optional_key(request)


def _owner(scope: Scope, name: str) -> LimiterConfig | None:
    """None for a limiter that has left the configuration, but whose overrides are still stored."""
    left_behind = name in scope.overrides.by_limiter and scope.token.reaches(name)
    return scope.settings.limiters.get(name) if left_behind else scope.limiter(name)


def _write_override(message: admin.Override, limiter: LimiterConfig | None, override: Override) -> None:
    message.limiter = override.limiter
    if override.key:
        message.key = override.key
    if limiter is None:
        message.rule.text = "ignored, as no limiter has this name"
    elif in_force := limiter.overridden(override.terms):
        _write_rule(message.rule, in_force)
    else:
        message.rule.text = f"ignored, as it does not suit {limiter.limit.rule.name}"
    write_time(message.expires_at, override.expires)


def _set_override(scope: Scope, request: admin.AdminServiceSetOverrideRequest, response: Any) -> StoreTask:
    limiter, key = _subject(scope, request)
    burst = request.burst if request.HasField("burst") else None
    terms = checked(partial(limiter.override_terms, burst=burst), request.limit)
    ttl = valid_duration(request.ttl, "a ttl", 36_525) if request.HasField("ttl") else 0

    async def put(store: Store) -> Any:
        _write_override(
            response.override, limiter, await store._overrides.put(request.limiter, key, terms, ttl)
        )
        return response

    return put


def _clear_override(
    scope: Scope, request: admin.AdminServiceClearOverrideRequest, response: Any
) -> StoreTask:
    scope.require_admin()
    _owner(scope, request.limiter)
    key = optional_key(request)

    async def remove(store: Store) -> Any:
        response.cleared = await store._overrides.remove(request.limiter, key)
        return response

    return remove


def _list_overrides(
    scope: Scope, request: admin.AdminServiceListOverridesRequest, response: Any
) -> StoreTask:
    scope.require_admin()
    names = (
        [request.limiter]
        if request.limiter
        else filter(scope.token.reaches, {*scope.settings.limiters, *scope.overrides.by_limiter})
    )
    limiters = {name: _owner(scope, name) for name in sorted(names)}
    last_name, _, last_key = request.page_token.partition("\n")  # No limiter's name holds a line break.

    async def read(store: Store) -> Any:
        await store._overrides.refresh()
        listed = chain.from_iterable(
            store._overrides.listed(name, last_key if name == last_name else None, _PAGE + 1)
            for name in limiters
            if name >= last_name
        )
        for override in (page := list(islice(listed, _PAGE))):
            _write_override(response.overrides.add(), limiters[override.limiter], override)
        if next(listed, None):
            response.next_page_token = f"{page[-1].limiter}\n{page[-1].key}"
        return response

    return read


def _inspect(
    scope: Scope, request: admin.AdminServiceInspectRequest, response: admin.AdminServiceInspectResponse
) -> DecisionPlan:
    limiter, key = _subject(scope, request)
    in_force = scope.in_force(limiter, key, request.tier)
    response.algorithm = in_force.limit.rule.name
    _write_rule(response.rule, in_force)
    response.source = admin.RULE_SOURCE_TIER if request.tier else admin.RULE_SOURCE_LIMITER
    if (override := scope.overrides.get(request.limiter, key)) and limiter.overridden(override.terms):
        response.source = admin.RULE_SOURCE_OVERRIDE
        write_time(response.override_expires_at, override.expires)

    def respond(outcomes: Sequence[Outcome]) -> Any:
        _, capacity, left, blocked_for, reset, _ = carried_out(outcomes[0]).verdicts[0]
        response.used, response.remaining = capacity - left, 0 if blocked_for else max(left, 0)
        write_time(response.reset_at, reset)
        write_time(response.blocked_for, blocked_for)
        return response

    # A block of no length changes nothing, and its verdict tells a block from a spent allowance.
    return DecisionPlan([Group([Charge(in_force.limit, key, 0, BLOCK)])], respond)


RPCS: Final = methods_of(
    admin.DESCRIPTOR.services_by_name["AdminService"],
    ListLimiters=_list_limiters,
    SetOverride=_set_override,
    ClearOverride=_clear_override,
    ListOverrides=_list_overrides,
    Inspect=_inspect,
)
