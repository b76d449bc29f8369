"""The SQL stores: a lone take and four processes on one SQLite file, and 64 callers on Postgres.

Each take is on one of 1,024 keys of a token bucket, and the counters must then show every call. Postgres runs
on loopback, and syncs each commit to disk.
"""

import asyncio
import multiprocessing
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from benchmarks._limiters import LIMIT, PERIOD, keyed_limiter
from benchmarks._measure import Figure, compare, expect
from ratelimit import MemoryStore, aio
from ratelimit.sql import PostgresStore, SQLiteStore

_KEYS: Final = 1024
_LONGEST_WAIT: Final = 0.05


def _fresh_keys() -> list[str]:
    stem = uuid.uuid4().hex[:8]
    return [f"{stem}:{index}" for index in range(_KEYS)]


def _takes(store: SQLiteStore | MemoryStore, passes: int) -> tuple[float, float]:
    """Return the calls a second, and the longest call."""
    limiter, keys, longest = keyed_limiter("token_bucket", store), _fresh_keys(), 0.0
    for key in keys:
        limiter.take(key)
    start = last = time.perf_counter()
    for key in keys * passes:
        limiter.take(key)
        longest = max(longest, -last + (last := time.perf_counter()))
    expect("units left", {limiter.check(key).remaining for key in keys}, {LIMIT - 1 - passes})
    return _KEYS * passes / (last - start), longest


def run_sqlite(quick: bool) -> Iterator[Figure]:
    pairs, passes = (1, 1) if quick else (5, 6)
    waits: list[float] = []
    with (
        TemporaryDirectory() as directory,
        closing(SQLiteStore(Path(directory, "limits.db"))) as store,
        ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool,
    ):

        def alone() -> float:
            return _takes(store, passes)[0]

        def four() -> float:
            rates, longest = zip(*pool.map(_takes, [store] * 4, [passes] * 4), strict=True)
            waits.extend(longest)
            return float(4 * min(rates))

        memory = {"memory": lambda: _takes(MemoryStore(), passes)[0]}
        yield compare("take, SQLite", alone, memory, pairs=pairs, target=0.05)
        yield compare("take, SQLite, 4 processes", four, {"1 process": alone}, pairs=pairs, target=0.5)
    wait, most = max(waits), _LONGEST_WAIT
    yield Figure(
        "longest take, SQLite, 4 processes", f"{wait * 1000:.0f} ms", f"<= {most * 1000:g} ms", wait <= most
    )


async def _calls_a_second(url: str, callers: int, calls: int) -> float:
    store = PostgresStore(url, timeout=5)
    limiter, keys = aio.KeyedTokenBucket(LIMIT, LIMIT, per=PERIOD, store=store, name="api"), _fresh_keys()
    await limiter.check(keys[0])
    passes = max(calls // _KEYS, 1)

    async def work(own: list[str]) -> list[int]:
        return [(await limiter.take(key)).remaining for key in own * passes][-len(own) :]

    start = time.perf_counter()
    left = await asyncio.gather(*(work(keys[first:calls:callers]) for first in range(callers)))
    elapsed = time.perf_counter() - start
    await store.aclose()
    expect("units left", {one for own in left for one in own}, {LIMIT - passes})
    return calls / elapsed


def run_postgres(quick: bool) -> Iterator[Figure]:
    def on(url: str, callers: int, calls: int) -> float:
        return asyncio.run(_calls_a_second(url, callers, calls))

    with import_module("tests.support.postgres").PostgresServer(fsync="on") as server:
        many, lone = (
            partial(on, server.url, 64, 8 * _KEYS),
            {"1 caller": partial(on, server.url, 1, _KEYS // 2)},
        )
        yield compare("take, Postgres, 64 callers", many, lone, pairs=1 if quick else 7, target=10)
