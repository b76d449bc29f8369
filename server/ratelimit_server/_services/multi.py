"""MultiService: several limits, all or nothing."""

from collections.abc import Sequence
from typing import Any, Final

from google.protobuf.message import Message

from ratelimit._core import LOOK, TAKE, Mode, Outcome, tightest
from ratelimit._wire import write_result, write_time
from ratelimit.v1 import multi_service_pb2
from ratelimit_server._calls import DecisionPlan, Planner, Scope, methods_of
from ratelimit_server._services.reading import answered, plain_group, read_charges


def write_group(response: Any, outcome: Outcome) -> None:
    response.allowed, _, _, wait, _, _ = tightest(outcome.verdicts)
    write_time(response.retry_after, wait)
    for verdict in outcome.verdicts:
        write_result(response.results.add(), verdict)


def _deciding(mode: Mode) -> Planner:
    def plan(scope: Scope, request: Any, response: Message) -> DecisionPlan:
        def respond(outcomes: Sequence[Outcome]) -> Message:
            write_group(response, answered(outcomes[0]))
            return response

        charges = read_charges(scope, request.charges, request.tier, mode)
        return DecisionPlan([plain_group(scope, request, charges, mode)], respond)

    return plan


RPCS: Final = methods_of(
    multi_service_pb2.DESCRIPTOR.services_by_name["MultiService"], Check=_deciding(LOOK), Take=_deciding(TAKE)
)
