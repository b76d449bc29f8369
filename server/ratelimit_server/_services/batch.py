"""BatchService: independent checks and takes in one call."""

from collections.abc import Sequence
from typing import Final

from ratelimit._core import LOOK, TAKE, Outcome, Verdict
from ratelimit._engine import MAX_BATCH_ITEMS, BatchItem, cost_in, plan_batch
from ratelimit._wire import read_options, write_result
from ratelimit.v1 import batch_service_pb2 as api
from ratelimit_server._calls import DecisionPlan, Scope, invalid, methods_of, refusal_of


def _items(request: api.BatchServiceBatchRequest) -> list[BatchItem]:
    items = []
    for item in request.items[:]:
        name, key, n = cost_in(item)
        mode = LOOK if item.check else TAKE
        items.append((name, key, n, mode, read_options(item, mode)))
    return items


def _batch(scope: Scope, request: api.BatchServiceBatchRequest) -> DecisionPlan:
    if (size := len(request.items)) > MAX_BATCH_ITEMS:
        raise invalid(f"a batch takes at most {MAX_BATCH_ITEMS:,} items, not {size:,}")
    groups, answers = plan_batch(scope.planner, _items(request))

    def respond(response: api.BatchServiceBatchResponse, outcomes: Sequence[Outcome]) -> None:
        add, decided = response.answers.add, iter(groups)
        for answer in answers(outcomes):
            if isinstance(answer, Verdict):
                write_result(add().result, answer, next(decided).charges[0].limit)
            else:
                refusal = refusal_of(answer)
                scope.metrics.refusals["BatchService/Batch", refusal.code] += 1
                add(error={"code": refusal.code.value[0], "message": str(refusal)})

    # An item's mistake can take 200 times the bytes of the item, by which kept plans are measured.
    return DecisionPlan(groups, respond, worth_keeping=len(groups) == size)


RPCS: Final = methods_of(api.DESCRIPTOR.services_by_name["BatchService"], Batch=_batch)
