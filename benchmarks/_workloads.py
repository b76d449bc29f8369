"""Rounds of unary calls. Each checks that its calls were really decided."""

import json
import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NamedTuple

import grpc
from google.protobuf.message import Message

from benchmarks._h2load import Load, send
from benchmarks._measure import Round, expect
from benchmarks._paced import delays_of
from benchmarks._processes import Cores, Running, empty_server, on_core
from ratelimit.v1.keyed_result_limiter_service_pb2 import KeyedResultLimiterServiceTakeRequest
from ratelimit_client import Client
from ratelimit_server._listeners.fast.framing import framed
from ratelimit_server._services.envoy.rls_pb2 import RateLimitRequest, RateLimitResponse

_TAKE: Final = "/ratelimit.v1.KeyedResultLimiterService/Take"
_ENVOY: Final = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"

_MANY_KEYS: Final = 100

LIMITER, BURST = "api", 800_000
# No token comes back within a round, so the bucket counts its calls exactly.
_SETTINGS: Final = {
    "limiters": {LIMITER: {"limit": "1/hour", "burst": BURST}},
    "envoy_config": str(Path(__file__).with_name("envoy-rules.yaml")),
}
CONFIG: Final = json.dumps(_SETTINGS)


def config_with(**settings: object) -> str:
    return json.dumps(_SETTINGS | settings)


class Workload(NamedTuple):
    name: str
    path: str
    request: Callable[[str], Message]
    remaining: Callable[[str, str], int]
    """By address and key. It charges one unit itself."""


def _take_request(key: str) -> Message:
    return KeyedResultLimiterServiceTakeRequest(limiter=LIMITER, key=key)


def _left_after_take(address: str, key: str) -> int:
    with Client(address, fail="closed") as client:
        return client.keyed(LIMITER).take(key).remaining


def envoy_request(**values: str) -> Message:
    """With a descriptor for each value."""
    descriptors = [{"entries": [{"key": key, "value": value}]} for key, value in values.items()]
    return RateLimitRequest(domain="bench", descriptors=descriptors)  # type: ignore[arg-type]


def envoy_reply(address: str, request: Message, token: str = "") -> RateLimitResponse:
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    with grpc.insecure_channel(address) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_ENVOY)
        return RateLimitResponse.FromString(call(request.SerializeToString(), timeout=5, metadata=metadata))


def _envoy_request(key: str) -> Message:
    return envoy_request(user=key)


def _left_after_envoy_check(address: str, key: str) -> int:
    return envoy_reply(address, _envoy_request(key)).statuses[0].limit_remaining


TAKE: Final = Workload("Take", _TAKE, _take_request, _left_after_take)
ENVOY: Final = Workload("Envoy check", _ENVOY, _envoy_request, _left_after_envoy_check)


def decided(core: int, address: str, work: Workload, calls: int) -> Load:
    key = f"user:{uuid.uuid4().hex[:8]}"
    before = work.remaining(address, key)
    load = send(core, address, work.path, work.request(key), calls)
    expect(f"units charged by {address}", before - work.remaining(address, key) - 1, calls)
    return load


@contextmanager
def many_keys(address: str, work: Workload, calls: int) -> Iterator[list[bytes]]:
    """Yields requests, of which the block must have each decided once."""
    keys, each = [f"user:{uuid.uuid4().hex[:8]}" for _ in range(_MANY_KEYS)], calls // _MANY_KEYS
    before = [work.remaining(address, key) for key in keys]
    yield [work.request(key).SerializeToString() for key in keys] * each
    charged = {left - work.remaining(address, key) - 1 for left, key in zip(before, keys, strict=True)}
    expect(f"units charged by {address} to each key", charged, {each})


def p99_at(core: int, address: str, work: Workload, rate: float, seconds: float) -> float:
    with many_keys(address, work, round(rate * seconds)) as requests, on_core(core):
        delays = delays_of(address, work.path, requests, rate, math.inf)
    return delays[len(delays) * 99 // 100]


def speed_of(core: int, address: str, work: Workload, calls: int) -> Round:
    decided(core, address, work, calls // 10)  # To warm up.
    return lambda: decided(core, address, work, calls).calls_a_second


def expect_none_degraded(server: Running) -> None:
    """A call that timed out in Redis is degraded yet may be charged. The server logs the first such call."""
    lines = server.errors.read_text().splitlines()
    expect("the server's log", [line for line in lines if "a restart forgets" not in line], [])


@contextmanager
def baseline(cores: Cores, calls: int) -> Iterator[dict[str, Round]]:
    with empty_server(cores.server, _TAKE) as server:

        def answered() -> float:
            load = send(cores.load, server.address, _TAKE, _take_request("user:42"), calls)
            # A call that fails has no message, not even an empty one.
            expect("bytes of the baseline's replies", load.reply_bytes, calls * len(framed(b"")))
            return load.calls_a_second

        answered()
        yield {"empty handler": answered}
