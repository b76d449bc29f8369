"""Envoy checks as a real gateway sends them: many keys, three descriptors, a token and a changing timeout.

The descriptors are a user, that user's address, and one of 50 paths. After each round, the paths' counters
must show every call.
"""

import itertools
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final
from unittest import mock

from benchmarks._measure import Round, expect
from benchmarks._paced import AT_ONCE, IN_FLIGHT, delays_of
from benchmarks._processes import on_core
from benchmarks._workloads import ENVOY, envoy_reply, envoy_request

_TOKEN: Final = "a-token-for-the-benchmark-alone"
_USERS: Final = range(100_000)
_POPULARITY: Final = list(itertools.accumulate(1 / (1 + user) for user in _USERS))
"""Zipf's law: the busiest user makes 8% of the calls, and the busiest hundred 43%."""
_PATHS: Final = [f"/v1/resource{index}" for index in range(50)]
_TIMEOUTS: Final = [b"%du" % (5_000_000 - spent) for spent in range(997)]


@contextmanager
def tokens() -> Iterator[list[dict[str, str]]]:
    """Yields the setting `tokens`, for a server that is started in the block."""
    with mock.patch.dict(os.environ, BENCHMARK_TOKEN=_TOKEN):
        yield [{"env": "BENCHMARK_TOKEN", "role": "use"}]


def _request(user: int, path: str) -> bytes:
    address = f"10.{user >> 16}.{user >> 8 & 255}.{user & 255}"
    return envoy_request(user=f"user:{user}", remote_address=address, path=path).SerializeToString()


def _left_on_paths(address: str) -> int:
    """It charges each path one unit itself."""
    request = envoy_request(path=_PATHS[0])
    for path in _PATHS[1:]:
        request.MergeFrom(envoy_request(path=path))
    return sum(status.limit_remaining for status in envoy_reply(address, request, _TOKEN).statuses)


def mixed_speed_of(core: int, address: str, calls: int) -> Round:
    """Each round has new requests. Two servers get the same ones in the same order."""
    chance = random.Random(0)

    def calls_a_second() -> float:
        users = chance.choices(_USERS, cum_weights=_POPULARITY, k=calls)
        requests = list(map(_request, users, chance.choices(_PATHS, k=calls)))
        before = _left_on_paths(address)
        with on_core(core):
            delays = delays_of(address, ENVOY, requests, AT_ONCE, IN_FLIGHT, _TOKEN, _TIMEOUTS)
        expect(f"units charged by {address}", before - _left_on_paths(address) - len(_PATHS), calls)
        return calls / delays[-1]

    calls_a_second()  # To warm up.
    return calls_a_second
