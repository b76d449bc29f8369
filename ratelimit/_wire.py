"""Verdicts to and from protobuf, for the server and the SDK. `import ratelimit` does not load this."""

from typing import Final

from ratelimit._errors import StoreError
from ratelimit._result import Failure, Verdict
from ratelimit._time import SECOND
from ratelimit.v1 import result_pb2

CAUSE_TRAILER: Final = "ratelimit-cause"
"""On an UNAVAILABLE from the server itself, which tells it from a server that was not reached."""
STORE_FAILED: Final = "store-failed"
SCAN_UNSUPPORTED: Final = "scan-unsupported"


def write_result(message: result_pb2.Result, verdict: Verdict) -> None:
    message.allowed, message.limit, left, wait, reset, failure = verdict
    if left > 0:
        message.remaining = left
    if wait:
        message.retry_after.seconds, message.retry_after.nanos = divmod(wait * 1000, 10**9)
    if reset:
        message.reset_at.seconds, message.reset_at.nanos = divmod(reset * 1000, 10**9)
    if failure:
        message.degraded, message.failed_closed = True, failure.closed


def read_result(message: result_pb2.Result) -> Verdict:
    wait = reset = 0
    failure = None
    if not message.allowed:
        wait = message.retry_after.seconds * SECOND + message.retry_after.nanos // 1000
    if message.HasField("reset_at"):
        reset = message.reset_at.seconds * SECOND + message.reset_at.nanos // 1000
    if message.degraded:
        failure = Failure(StoreError("the server could not ask its store"), message.failed_closed)
    return message.allowed, message.limit, message.remaining, wait, reset, failure
