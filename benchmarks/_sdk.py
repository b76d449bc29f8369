"""`AsyncClient` with many tasks on the fast listener, against an empty grpc.aio handler."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from typing import Final

from benchmarks._measure import Figure, compare, expect
from benchmarks._processes import on_core, ratelimit_server, two_cores
from benchmarks._workloads import BURST, CONFIG, LIMITER, baseline
from ratelimit_client import AsyncClient, AsyncRemoteKeyedLimiter

_TASKS: Final = 256
_KEYS_EACH: Final = 40


async def _work(limiter: AsyncRemoteKeyedLimiter, keys: list[str]) -> list[int]:
    """What each take left. A degraded one leaves 0."""
    return [(await limiter.take(key)).remaining for key in keys]


async def _calls_a_second(address: str, passes: int) -> float:
    stem = uuid.uuid4().hex[:8]
    keys = [[f"{stem}:{task}:{index}" for index in range(_KEYS_EACH)] * passes for task in range(_TASKS)]
    async with AsyncClient(address, timeout=10) as client:
        await (limiter := client.keyed(LIMITER)).check(stem)
        start = time.perf_counter()
        left = await asyncio.gather(*(_work(limiter, own) for own in keys))
        elapsed = time.perf_counter() - start
    counted = [BURST - 1 - index // _KEYS_EACH for index in range(_KEYS_EACH * passes)]
    expect("tasks whose takes were all counted", left.count(counted), _TASKS)
    return _TASKS * len(counted) / elapsed


def run(quick: bool) -> Iterator[Figure]:
    pairs, passes, calls = (1, 1, 1000) if quick else (9, 6, 4000)
    cores = two_cores()
    with (
        baseline(cores, calls) as empty,
        ratelimit_server(cores.server, CONFIG) as server,
        on_core(cores.load),
    ):
        figure = compare(
            f"AsyncClient, {_TASKS} tasks",
            lambda: asyncio.run(_calls_a_second(server.address, passes)),
            empty,
            pairs=pairs,
            target=None,
        )
    yield figure
