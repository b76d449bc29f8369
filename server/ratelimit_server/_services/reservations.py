"""ReservationService: charge an estimate now, and correct it later."""

from typing import Any, Final

from ratelimit._core import MAX_CHARGES, TAKE
from ratelimit._engine import DEFAULT_TTL, Grant, plan_renew, plan_reserve, plan_settle
from ratelimit._wire import read_options, read_time, write_time
from ratelimit.v1 import reservation_service_pb2 as api
from ratelimit_server._calls import DecisionPlan, Scope, invalid, methods_of, responding
from ratelimit_server._services.anonymous import bounded
from ratelimit_server._services.multi import read_costs, write_group


def _ttl(request: Any) -> int:
    return read_time(request.ttl) if request.HasField("ttl") else DEFAULT_TTL


def _reserve(scope: Scope, request: api.ReservationServiceReserveRequest) -> DecisionPlan:
    def write(response: Any, grant: Grant) -> None:
        write_group(response, plan.group.charges, grant.verdicts)
        response.reservation_id = grant.id
        write_time(response.expires_at, grant.expires)

    plan = plan_reserve(scope.planner, read_costs(request), _ttl(request), read_options(request, TAKE))
    return responding(bounded(scope, plan), write)


def _settle(scope: Scope, request: api.ReservationServiceSettleRequest) -> DecisionPlan:
    costs: dict[int, int] = {}
    for cost in request.costs[: MAX_CHARGES + 1]:  # Among so many, one is out of range or repeated.
        if cost.index in costs:
            raise invalid(f"charge {cost.index} has two costs; give it one")
        costs[cost.index] = cost.n
    plan = bounded(scope, plan_settle(scope.planner, request.reservation_id, costs))
    return responding(plan, lambda response, ended: setattr(response, "settled", ended))


def _cancel(scope: Scope, request: api.ReservationServiceCancelRequest) -> DecisionPlan:
    plan = bounded(scope, plan_settle(scope.planner, request.reservation_id, None))
    return responding(plan, lambda response, ended: setattr(response, "cancelled", ended))


def _renew(scope: Scope, request: api.ReservationServiceRenewRequest) -> DecisionPlan:
    def write(response: Any, expires: int) -> None:
        response.renewed = expires > 0
        write_time(response.expires_at, expires)

    plan = plan_renew(scope.planner, request.reservation_id, _ttl(request))
    return responding(bounded(scope, plan), write)


RPCS: Final = methods_of(
    api.DESCRIPTOR.services_by_name["ReservationService"],
    Reserve=_reserve,
    Settle=_settle,
    Cancel=_cancel,
    Renew=_renew,
)
