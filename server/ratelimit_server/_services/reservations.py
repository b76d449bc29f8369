"""ReservationService: charge an estimate now, and correct it later."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from ratelimit._base import SECOND
from ratelimit._core import (
    FORCE,
    LOOK,
    MAX_USED,
    REFUND,
    TAKE,
    Charge,
    Group,
    Outcome,
    RecordOp,
    RecordRequest,
    RecordStatus,
)
from ratelimit._wire import write_time
from ratelimit.v1 import reservation_service_pb2 as api
from ratelimit_server._calls import DecisionPlan, Scope, checked, invalid, methods_of
from ratelimit_server._services.multi import write_group
from ratelimit_server._services.reading import (
    answered,
    carried_out,
    new_receipt,
    proof_of,
    read_charges,
    valid_duration,
)
from ratelimit_server._services.reservation_id import ReservationId

_DEFAULT_TTL: Final = 60 * SECOND


def _ttl(request: Any) -> int:
    return valid_duration(request.ttl, "a ttl", 1) if request.HasField("ttl") else _DEFAULT_TTL


def _reserve(scope: Scope, request: api.ReservationServiceReserveRequest, response: Any) -> DecisionPlan:
    charges = read_charges(scope, request.charges, request.tier, TAKE)
    receipt = new_receipt(scope, request, charges, _ttl(request))

    def respond(outcomes: Sequence[Outcome]) -> Any:
        write_group(response, outcome := answered(outcomes[0]))
        if outcome.admitted and outcome.record and not outcome.error:
            response.reservation_id = str(
                ReservationId(receipt.name, outcome.record.secret, request.charges, request.tier)
            )
            # A repeat may find the reservation ended.
            write_time(response.expires_at, outcome.record.open_until or outcome.at)
        return response

    return DecisionPlan([Group(charges, receipt)], respond)


def _reserved(scope: Scope, request: Any, op: RecordOp, ttl: int = 0) -> Group:
    name, secret, wanted, tier = checked(ReservationId.parse, request.reservation_id)
    charges = read_charges(scope, wanted, tier, LOOK)
    return Group(charges, RecordRequest(op, name, proof_of(charges, tier, reserves=True), secret, ttl))


def _correction(charge: Charge, cost: int) -> Charge:
    excess = (0 if charge.limit.is_concurrency else cost) - charge.n
    return replace(charge, n=abs(excess), mode=FORCE if excess > 0 else REFUND if excess else LOOK)


def _changing(group: Group, response: Any, field: str) -> DecisionPlan:
    def respond(outcomes: Sequence[Outcome]) -> Any:
        reply = carried_out(outcomes[0]).record
        if reply and reply.status is RecordStatus.DONE:
            setattr(response, field, True)
            if reply.open_until:
                write_time(response.expires_at, reply.open_until)
        return response

    return DecisionPlan([group], respond)


def _corrected(group: Group, costs: Mapping[int, int]) -> Group:
    return Group([_correction(one, costs.get(i, one.n)) for i, one in enumerate(group.charges)], group.record)


def _settle(scope: Scope, request: api.ReservationServiceSettleRequest, response: Any) -> DecisionPlan:
    group = _reserved(scope, request, RecordOp.REDEEM)
    costs: dict[int, int] = {}
    for cost in request.costs:
        if cost.index >= len(group.charges):
            raise invalid(
                f"the reservation has no charge {cost.index}; they are 0 to {len(group.charges) - 1}"
            )
        if cost.index in costs:
            raise invalid(f"charge {cost.index} has two costs; give it one")
        if cost.n < 0:
            raise invalid(f"a cost must be 0 or more, not {cost.n}")
        costs[cost.index] = min(cost.n, MAX_USED)
    return _changing(_corrected(group, costs), response, "settled")


def _cancel(scope: Scope, request: api.ReservationServiceCancelRequest, response: Any) -> DecisionPlan:
    group = _reserved(scope, request, RecordOp.REDEEM)
    return _changing(_corrected(group, dict.fromkeys(range(len(group.charges)), 0)), response, "cancelled")


def _renew(scope: Scope, request: api.ReservationServiceRenewRequest, response: Any) -> DecisionPlan:
    return _changing(_reserved(scope, request, RecordOp.RENEW, _ttl(request)), response, "renewed")


RPCS: Final = methods_of(
    api.DESCRIPTOR.services_by_name["ReservationService"],
    Reserve=_reserve,
    Settle=_settle,
    Cancel=_cancel,
    Renew=_renew,
)
