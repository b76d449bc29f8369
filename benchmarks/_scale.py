"""A million live keys against ten thousand: the time of a decision, the longest pause, and a snapshot."""

import gc
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Final

from benchmarks._limiters import LIMIT, PERIOD, keyed_limiter
from benchmarks._measure import Figure, Round, compare, expect
from ratelimit import EmbeddedClient, ManualClock, MemoryStore

_FEW: Final = 10_000
_LONGEST_PAUSE: Final = 0.02


def _round(algorithm: str, size: int, calls: int) -> Round:
    """Takes from keys in random order. Each key's text is new, as a server's is."""
    limiter, picker = keyed_limiter(algorithm, MemoryStore(max_keys=1_000_000)), random.Random(size)
    used = [1] * size
    expect("keys charged", sum(limiter.take(f"user:{index}").allowed for index in range(size)), size)

    def calls_a_second() -> float:
        picked = picker.choices(range(size), k=calls)
        keys, take = [f"user:{index}" for index in picked], limiter.take
        start = time.perf_counter()
        for key in keys:
            take(key)
        elapsed = time.perf_counter() - start
        for index in picked:
            used[index] += 1
        expect(
            "keys miscounted",
            sum(limiter.check(f"user:{i}").remaining != LIMIT - used[i] for i in picked[:5000]),
            0,
        )
        return calls / elapsed

    return calls_a_second


def _longest(action: Callable[[int], object], arguments: Iterable[int]) -> float:
    longest = 0.0
    for argument in arguments:
        start = time.perf_counter()
        action(argument)
        longest = max(longest, time.perf_counter() - start)
    return longest


def _pauses(algorithm: str, size: int) -> dict[str, float]:
    gc.freeze()  # As the server does once it has started.
    store = MemoryStore(max_keys=size, clock=(clock := ManualClock()))
    limiter = keyed_limiter(algorithm, store)
    pauses = {"growth": _longest(lambda index: limiter.take(f"user:{index}"), range(size + size // 2))}
    expect("keys held", len(store), size)
    pauses["collection"] = _longest(gc.collect, [2] * 3)
    clock.advance(3 * PERIOD)
    pauses["expiry"] = _longest(lambda _: limiter.check("user:0"), range(10_000))
    expect("keys held once all have recovered", len(store), 0)
    return pauses


def _paced(indexes: Iterable[int]) -> Iterator[int]:
    """Yield 10,000 a second, and keep the interpreter busy meanwhile, as a server does."""
    due = time.perf_counter()
    for index in indexes:
        due += 0.0001
        while time.perf_counter() < due:
            pass
        yield index


def _snapshot_figures(algorithm: str, quick: bool) -> list[Figure]:
    """A million keys are loaded, and then changed at the rate of a busy server while they are written."""
    size = 50_000 if quick else 1_000_000
    limit = {"algorithm": algorithm, "limit": f"{LIMIT}/{PERIOD.days}d"}
    config = {"limiters": {"api": limit}, "top_keys": False}
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "snapshot")
        with EmbeddedClient(config, snapshot=file) as client:
            take = client.keyed("api").take
            expect("keys charged", sum(take(f"user:{index}").allowed for index in range(size)), size)
        start = time.perf_counter()
        with EmbeddedClient(config, snapshot=file) as client:
            loading, take = time.perf_counter() - start, client.keyed("api").take
            gc.freeze()
            indexes = _paced(random.Random(0).sample(range(size), size // 10))
            # The writer can take the interpreter between two calls too, so the gaps are what counts.
            times = [time.perf_counter() for index in indexes if take(f"user:{index}")]
            pause = max(later - earlier for earlier, later in pairwise(times))
            expect("units left to a key", client.keyed("api").check("user:0").remaining < LIMIT, True)
    return [
        _pause_figure(f"longest pause with a snapshot, {algorithm}", pause),
        Figure(f"snapshot load, {algorithm}", f"{loading:.2f} s", "", None),
    ]


def _pause_figure(name: str, pause: float, cause: str = "") -> Figure:
    return Figure(
        name, f"{pause * 1000:.1f} ms", f"<= {_LONGEST_PAUSE * 1000:g} ms", pause <= _LONGEST_PAUSE, cause
    )


def _figures(algorithm: str, quick: bool) -> list[Figure]:
    size, pairs, calls = (50_000, 1, 10_000) if quick else (1_000_000, 9, 200_000)
    cause, pause = max(_pauses(algorithm, size).items(), key=lambda item: item[1])
    many, few = _round(algorithm, size, calls), _round(algorithm, _FEW, calls)
    return [
        compare(f"{size:,} keys, {algorithm}", many, {f"{_FEW:,} keys": few}, pairs=pairs, target=0.5),
        _pause_figure(f"longest pause, {algorithm}", pause, cause),
    ]


def _in_fresh_process(
    figures: Callable[[str, bool], list[Figure]], algorithm: str, quick: bool
) -> list[Figure]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(figures, algorithm, quick).result()


def run(quick: bool) -> Iterator[Figure]:
    for algorithm in "token_bucket", "sliding_window":
        yield from _in_fresh_process(_figures, algorithm, quick)


def run_snapshot(quick: bool) -> Iterator[Figure]:
    yield from _in_fresh_process(_snapshot_figures, "token_bucket", quick)
