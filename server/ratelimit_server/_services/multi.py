"""MultiService: several limits, all or nothing."""

from collections.abc import Sequence
from typing import Any, Final

from ratelimit._core import LOOK, TAKE, Charge, Mode, Verdict, check_group_size, refusers, tightest
from ratelimit._engine import Cost, Plan, cost_in
from ratelimit._wire import read_options, write_denial, write_result, write_time
from ratelimit.v1 import multi_service_pb2
from ratelimit_server._calls import Handler, Scope, methods_of


def read_costs(request: Any) -> Sequence[Cost]:
    check_group_size(len(request.charges))
    return list(map(cost_in, request.charges))


def write_group(verdicts: Sequence[Verdict], charges: Sequence[Charge], response: Any) -> None:
    names, whole = [charge.limit.name for charge in charges], tightest(verdicts)
    response.allowed = whole.allowed
    write_time(response.retry_after, whole.wait)
    if whole.reason:
        write_denial(response, whole.reason, refusers(names, verdicts))
    for charge, verdict in zip(charges, verdicts, strict=True):
        write_result(response.results.add(), verdict, charge.limit)


def _deciding(mode: Mode) -> Handler:
    def plan(scope: Scope, request: Any, response: Any) -> Plan[None]:
        decision = scope.planner.decision(read_costs(request), mode, read_options(request, mode))
        return decision.then(write_group, decision.groups[0].charges, response)

    return plan


RPCS: Final = methods_of(
    multi_service_pb2.DESCRIPTOR.services_by_name["MultiService"], Check=_deciding(LOOK), Take=_deciding(TAKE)
)
