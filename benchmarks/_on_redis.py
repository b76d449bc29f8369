"""The async library on Redis, against `limits.aio` on the same algorithm and its fastest back end.

Tasks on uvloop take from 1,024 keys. The process has one core and Redis another. Each round starts on an
empty Redis, and afterwards every key's counter must show every call, for the peer too.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Final, Literal, NamedTuple

import limits
import redis
import uvloop

from benchmarks._limiters import LIMIT, PERIOD
from benchmarks._measure import Figure, Round, compare, expect
from benchmarks._processes import on_core, redis_server, two_cores
from ratelimit import aio
from ratelimit.redis import RedisStore

_KEYS: Final = [f"user:{index}" for index in range(1024)]
_BACK_ENDS: Final = "coredis", "redispy", "valkey"

# Our class, and what `limits` calls the algorithm. It has no bucket.
_ALGORITHMS: Final[dict[str, tuple[Callable[..., aio.KeyedResultLimiter], str]]] = {
    "fixed_window": (aio.KeyedFixedWindow, "fixed-window"),
    "sliding_window": (aio.KeyedSlidingWindow, "moving-window"),
    "sliding_window_counter": (aio.KeyedSlidingWindowCounter, "sliding-window-counter"),
}


class _Workload(NamedTuple):
    name: str
    callers: int
    passes: int
    target: float


_WORKLOADS: Final = _Workload("64 callers", 64, 8, 4), _Workload("1 caller", 1, 2, 1)


class _Contender(NamedTuple):
    take: Callable[[str], Awaitable[object]]
    remaining: Callable[[str], Awaitable[int]]


_Opener = Callable[[str], AbstractAsyncContextManager[_Contender]]


@asynccontextmanager
async def _ours(build: Callable[..., aio.KeyedResultLimiter], url: str) -> AsyncIterator[_Contender]:
    failures: list[Exception] = []
    store = RedisStore(url, on_error=failures.append)
    limiter = build(LIMIT, PERIOD, store=store, name="api")

    async def remaining(key: str) -> int:
        return (await limiter.check(key)).remaining

    yield _Contender(limiter.take, remaining)
    await store.aclose()
    # A call that timed out is degraded yet may be charged, so the counters alone would not show it.
    expect("failures of the store", failures, [])


@asynccontextmanager
async def _limits(
    strategy: str, back_end: Literal["coredis", "redispy", "valkey"], url: str
) -> AsyncIterator[_Contender]:
    storage = limits.aio.storage.RedisStorage(f"async+{url}", implementation=back_end)
    limiter = limits.aio.strategies.STRATEGIES[strategy](storage)  # type: ignore[abstract]
    item = limits.RateLimitItemPerDay(LIMIT, PERIOD.days)

    async def remaining(key: str) -> int:
        return (await limiter.get_window_stats(item, key)).remaining

    yield _Contender(partial(limiter.hit, item), remaining)
    bridge: Any = storage.bridge
    # The storage has no way to close, and only coredis disconnects without being awaited.
    if closing := bridge.get_connection().connection_pool.disconnect():
        await closing


async def _call_each(take: Callable[[str], Awaitable[object]], keys: Sequence[str], callers: int) -> None:
    waiting = iter(keys)

    async def caller() -> None:
        for key in waiting:
            await take(key)

    await asyncio.gather(*(caller() for _ in range(callers)))


def _round(opener: _Opener, url: str, callers: int, passes: int) -> Round:
    async def calls_a_second() -> float:
        async with opener(url) as (take, remaining):
            await _call_each(take, _KEYS, callers)
            keys = _KEYS * passes
            gc.collect()
            start = time.perf_counter()
            await _call_each(take, keys, callers)
            elapsed = time.perf_counter() - start
            expect("units used by each key", {LIMIT - await remaining(key) for key in _KEYS}, {1 + passes})
        return len(keys) / elapsed

    def on_empty_redis() -> float:
        with redis.Redis.from_url(url) as client:
            client.flushdb()
        return uvloop.run(calls_a_second())

    return on_empty_redis


def run(quick: bool) -> Iterator[Figure]:
    cores = two_cores()
    with redis_server(cores.load) as url, on_core(cores.server):
        for name, callers, passes, target in _WORKLOADS:
            timed = partial(_round, url=url, callers=callers, passes=1 if quick else passes)
            for algorithm, (build, strategy) in _ALGORITHMS.items():
                yield compare(
                    f"Redis, {name}, {algorithm}",
                    timed(partial(_ours, build)),
                    {f"limits, {each}": timed(partial(_limits, strategy, each)) for each in _BACK_ENDS},
                    pairs=1 if quick else 7,
                    target=target,
                )
