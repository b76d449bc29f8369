"""Independent checks and takes in one call."""

from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from grpc import StatusCode

from ratelimit import RateLimitError
from ratelimit._runtime import Runtime
from ratelimit.v1 import (
    batch_service_pb2,
    keyed_result_limiter_service_pb2,
    result_limiter_service_pb2,
    result_pb2,
)
from ratelimit_client._transport.connection import Connection, Rpc
from ratelimit_client._transport.errors import error_for

Item: TypeAlias = dict[str, object]
"""The fields of a BatchItem, already checked."""
Answer: TypeAlias = result_pb2.Result | RateLimitError

(_BATCH,) = Rpc.all_of(batch_service_pb2, "Batch")
_SINGLE: Final = Rpc.all_of(result_limiter_service_pb2, "Take", "Check")
_KEYED: Final = Rpc.all_of(keyed_result_limiter_service_pb2, "Take", "Check")
_CODES: Final = {code.value[0]: code for code in StatusCode}


async def send(
    connection: Connection, runtime: Runtime, wanted: Callable[[], Sequence[Item]]
) -> list[Answer]:
    """Answer the items that `wanted` gave last. It is asked again when the call's turn has come.

    If the whole call fails, every item gets its error.
    """
    items = wanted()

    async def call() -> list[Answer]:
        nonlocal items
        return await _exchange(connection, runtime, items) if (items := wanted()) else []

    try:
        return await connection.in_turn(runtime, len(items), call)
    except RateLimitError as error:
        return [type(error)(*error.args) for _ in items]  # Each caller adds its own traceback.


async def _exchange(connection: Connection, runtime: Runtime, items: Sequence[Item]) -> list[Answer]:
    """A single item is sent as a plain call."""
    if len(items) == 1:
        fields = dict(items[0])
        rpc = (_KEYED if "key" in fields else _SINGLE)[bool(fields.pop("check", False))]
        return [(await connection.send(runtime, rpc, rpc.request(**fields))).result]
    reply = await connection.send(runtime, _BATCH, _BATCH.request(items=items))
    return [
        answer.result
        if answer.HasField("result")
        else error_for(
            connection.target, _CODES.get(answer.error.code, StatusCode.UNKNOWN), answer.error.message, None
        )
        for answer in reply.answers[:]  # A slice is quicker to walk than protobuf's own container.
    ]
