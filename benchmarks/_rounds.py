"""Rounds for the library and the SDK, in a process that may have loaded the release's packages.

So this module, and all that it imports, uses public names alone. The process prints where its library is
from, and then answers each line of input with the calls a second of one round.
"""

import asyncio
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Final

import ratelimit
from benchmarks import _in_process, _on_redis
from benchmarks._limiters import LIMIT, PERIOD
from benchmarks._measure import Round, expect
from ratelimit import aio
from ratelimit.redis import RedisStore
from ratelimit_client import AsyncClient, Client

_KEYS: Final = 256


def _fresh_keys() -> list[str]:
    return [f"user:{uuid.uuid4().hex[:8]}" for _ in range(_KEYS)]


def _one_by_one(limiter: ratelimit.KeyedResultLimiter, passes: int) -> float:
    keys = _fresh_keys()
    full = limiter.check(keys[0]).remaining
    start = time.perf_counter()
    left = [limiter.take(key).remaining for key in keys * passes]
    elapsed = time.perf_counter() - start
    expect("units left to each key", set(left[-_KEYS:]), {full - passes})
    return len(left) / elapsed


def _library(url: str, passes: int) -> float:
    with closing(RedisStore(url)) as store:
        limiter = ratelimit.KeyedTokenBucket(LIMIT, LIMIT, per=PERIOD, store=store, name="api")
        return _one_by_one(limiter, passes)


def _sdk(address: str, name: str, passes: int) -> float:
    with Client(address, timeout=10) as client:
        return _one_by_one(client.keyed(name), passes)


async def _async_sdk(address: str, name: str, passes: int) -> float:
    async def work(key: str) -> int:
        return [await limiter.take(key) for _ in range(passes)][-1].remaining

    keys = _fresh_keys()
    async with AsyncClient(address, timeout=10) as client:
        full = (await (limiter := client.keyed(name)).check(keys[0])).remaining
        start = time.perf_counter()
        left = await asyncio.gather(*map(work, keys))
        elapsed = time.perf_counter() - start
    expect("units left to each key", set(left), {full - passes})
    return _KEYS * passes / elapsed


def _async_bucket(limit: int, period: object, **options: object) -> aio.KeyedResultLimiter:
    build: Callable[..., aio.KeyedResultLimiter] = aio.KeyedTokenBucket
    return build(limit, limit, per=period, **options)


def _round(passes: int, arguments: list[str]) -> Round:
    match arguments:
        case ["in-process", algorithm]:
            return _in_process._round(_in_process._ours, algorithm, passes)
        case ["library", url]:
            return partial(_library, url, passes)
        case ["async-library", url]:
            return _on_redis._round(partial(_on_redis._ours, _async_bucket), url, 64, passes)
        case ["sdk", address, name]:
            return partial(_sdk, address, name, passes)
        case ["async-sdk", address, name]:
            return lambda: asyncio.run(_async_sdk(address, name, passes))
    raise ValueError(f"no round is described by {arguments}")


if __name__ == "__main__":
    chosen = _round(int(sys.argv[1]), sys.argv[2:])
    print(ratelimit.__file__, flush=True)
    for _ in sys.stdin:
        print(chosen(), flush=True)
