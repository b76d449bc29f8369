"""Bytes a key in the memory store, the key's own text included, by the growth of a fresh process."""

import mmap
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Final

from benchmarks._limiters import LIMIT, keyed_limiter
from benchmarks._measure import Figure, expect
from ratelimit import MemoryStore

_TARGET: Final = 350
_ALGORITHMS: Final = "token_bucket", "leaky_bucket", "fixed_window", "sliding_window_counter"


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _bytes_a_key(algorithm: str, keys: int) -> float:
    before = _resident_bytes()
    store = MemoryStore(max_keys=keys)
    limiter = keyed_limiter(algorithm, store)
    charged = sum(limiter.take(f"user:{index}").remaining == LIMIT - 1 for index in range(keys))
    growth = _resident_bytes() - before
    expect(f"keys charged and keys held by {algorithm}", (charged, len(store)), (keys, keys))
    return growth / keys


def run(quick: bool) -> Iterator[Figure]:
    keys = 50_000 if quick else 1_000_000
    for algorithm in _ALGORITHMS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            size = fresh.submit(_bytes_a_key, algorithm, keys).result()
        yield Figure(f"bytes a key, {algorithm}", f"{size:.0f}", f"<= {_TARGET}", size <= _TARGET)
