"""BatchService: independent checks and takes in one call."""

from collections.abc import Sequence
from typing import Final

from ratelimit._core import LOOK, TAKE, Outcome
from ratelimit._wire import MAX_BATCH_ITEMS, write_result
from ratelimit.v1 import batch_service_pb2 as api
from ratelimit_server._calls import CallError, DecisionPlan, Scope, invalid, methods_of
from ratelimit_server._services.reading import answered, lone_group, optional_key


def _refuse(scope: Scope, answer: api.BatchAnswer, error: CallError) -> None:
    scope.metrics.refusals["BatchService/Batch", error.code] += 1
    answer.error.code, answer.error.message = error.code.value[0], str(error)


def _batch(
    scope: Scope, request: api.BatchServiceBatchRequest, response: api.BatchServiceBatchResponse
) -> DecisionPlan:
    if (size := len(request.items)) > MAX_BATCH_ITEMS:
        raise invalid(f"a batch takes at most {MAX_BATCH_ITEMS:,} items, not {size:,}")
    groups, answers, add = [], [], response.answers.add
    for item in request.items:
        try:
            groups.append(lone_group(scope, item, optional_key(item), LOOK if item.check else TAKE))
            answers.append(add())
        except CallError as error:
            _refuse(scope, add(), error)

    def respond(outcomes: Sequence[Outcome]) -> api.BatchServiceBatchResponse:
        for answer, outcome in zip(answers, outcomes, strict=True):
            try:
                verdict = answered(outcome).verdicts[0]
            except CallError as error:
                _refuse(scope, answer, error)
            else:
                write_result(answer.result, verdict)
        return response

    return DecisionPlan(groups, respond)


RPCS: Final = methods_of(api.DESCRIPTOR.services_by_name["BatchService"], Batch=_batch)
