"""MultiService: several limits, all or nothing."""

from collections.abc import Sequence
from typing import Any, Final

from google.protobuf.message import Message

from ratelimit._algorithms.step import LOOK, TAKE, Mode
from ratelimit._charges import Charge, Group, Outcome, check_group_size
from ratelimit._keys import WHOLE
from ratelimit._result import tightest
from ratelimit._wire import write_result, write_time
from ratelimit.v1 import charge_pb2, multi_service_pb2
from ratelimit_server._method import Decision, Planner, Scope, checked, methods_of, valid_key


def read_charges(scope: Scope, charges: Sequence[charge_pb2.Charge], mode: Mode) -> list[Charge]:
    checked(check_group_size, len(charges))
    return [scope.charge(one, valid_key(one.key) if one.HasField("key") else WHOLE, mode) for one in charges]


def write_group(response: Any, outcome: Outcome) -> None:
    response.allowed, _, _, wait, _, _ = tightest(outcome.verdicts)
    write_time(response.retry_after, wait)
    for verdict in outcome.verdicts:
        write_result(response.results.add(), verdict)


def _deciding(mode: Mode) -> Planner:
    def plan(scope: Scope, request: Any, response: Message) -> Decision:
        def respond(outcomes: Sequence[Outcome]) -> Message:
            write_group(response, outcomes[0])
            return response

        return Decision([Group(read_charges(scope, request.charges, mode))], respond)

    return plan


METHODS: Final = methods_of(
    multi_service_pb2.DESCRIPTOR.services_by_name["MultiService"], Check=_deciding(LOOK), Take=_deciding(TAKE)
)
