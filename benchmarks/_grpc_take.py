"""A keyed Take over gRPC, in memory and in Redis, against an empty grpc.aio handler."""

from collections.abc import Iterator
from functools import partial
from typing import Final

from benchmarks._h2load import framed, send
from benchmarks._measure import Figure, compare, expect
from benchmarks._processes import Running, empty_server, ratelimit_server, redis_server, two_cores
from ratelimit.v1.keyed_result_limiter_service_pb2 import KeyedResultLimiterServiceTakeRequest
from ratelimit_client import Client

_TAKE: Final = "/ratelimit.v1.KeyedResultLimiterService/Take"
_REQUEST: Final = KeyedResultLimiterServiceTakeRequest(limiter="api", key="user:42")
# No token comes back within a round, so the bucket counts its calls exactly.
_CONFIG: Final = "limiters: {api: {limit: 1/hour, burst: 800000}}"
_WARM_UP_CALLS: Final = 256


def _decided(core: int, server: Running, calls: int) -> float:
    with Client(server.address) as client:
        limiter = client.keyed(_REQUEST.limiter)
        limiter.reset(_REQUEST.key)
        load = send(core, server.address, _TAKE, _REQUEST, calls)
        after = limiter.check(_REQUEST.key)
    expect("units charged, and degraded", (after.limit - after.remaining, after.degraded), (calls, False))
    # A call that timed out in Redis is degraded yet may be charged. The server logs the first such call.
    expect("the server's log", server.errors.read_text(), "")
    return load.calls_a_second


def _answered(core: int, server: Running, calls: int) -> float:
    load = send(core, server.address, _TAKE, _REQUEST, calls)
    # A call that fails has no message, not even an empty one.
    expect("bytes of the baseline's replies", load.reply_bytes, calls * len(framed(b"")))
    return load.calls_a_second


def run(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 1000) if quick else (9, 5000)
    cores = two_cores()
    with redis_server(cores.load) as redis, empty_server(cores.server, _TAKE) as empty:
        for name, store in {"memory": "memory", "Redis": redis}.items():
            with ratelimit_server(cores.server, _CONFIG, "--store", store) as server:
                subject, baseline = (
                    partial(_decided, cores.load, server),
                    partial(_answered, cores.load, empty),
                )
                subject(_WARM_UP_CALLS)
                baseline(_WARM_UP_CALLS)
                yield compare(
                    f"gRPC Take, {name}",
                    partial(subject, calls),
                    {"empty handler": partial(baseline, calls)},
                    pairs=pairs,
                    target=0.75,
                )
