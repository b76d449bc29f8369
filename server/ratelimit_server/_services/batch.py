"""BatchService: independent checks and takes in one call."""

from collections.abc import Sequence
from typing import Any, Final

from ratelimit._core import LOOK, TAKE, Limit, Verdict
from ratelimit._engine import MAX_BATCH_ITEMS, BatchItem, Plan, cost_in
from ratelimit._wire import read_options, write_result
from ratelimit.v1 import batch_service_pb2 as api
from ratelimit_server._calls import Scope, invalid, methods_of, refusal_of


def _items(request: api.BatchServiceBatchRequest) -> list[BatchItem]:
    items = []
    for item in request.items[:]:
        name, key, n = cost_in(item)
        mode = LOOK if item.check else TAKE
        items.append((name, key, n, mode, read_options(item, mode)))
    return items


def _batch(scope: Scope, request: api.BatchServiceBatchRequest, response: Any) -> Plan[None]:
    if (size := len(request.items)) > MAX_BATCH_ITEMS:
        raise invalid(f"a batch takes at most {MAX_BATCH_ITEMS:,} items, not {size:,}")
    return scope.planner.batch(_items(request)).then(_write, scope, response)


def _write(answers: Sequence[tuple[Verdict, Limit] | Exception], scope: Scope, response: Any) -> None:
    add = response.answers.add
    for answer in answers:
        if isinstance(answer, tuple):
            write_result(add().result, *answer)
        else:
            refusal = refusal_of(answer)
            scope.metrics.refusals["BatchService/Batch", refusal.code] += 1
            add(error={"code": refusal.code.value[0], "message": str(refusal)})


RPCS: Final = methods_of(api.DESCRIPTOR.services_by_name["BatchService"], Batch=_batch)
