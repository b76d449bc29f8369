"""Eight processes wait on one key through two replicas, and one process grants among many waiters.

The replicas share a Redis. The first second of each run is left out, while the burst is spent. A grant at
either edge can put the use of the limit a little over 100%. A waiter of high priority was next if nobody
else was granted during its wait, where a grant in the first 5 ms counts as already on its way.
"""

import asyncio
import multiprocessing
import random
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache
from http.client import HTTPConnection
from statistics import mean
from typing import Final, NamedTuple

from benchmarks._measure import Figure, compare, expect
from benchmarks._processes import free_port, ratelimit_server, redis_server, two_cores
from ratelimit import aio
from ratelimit_client import Client

_PROCESSES: Final = 8
_RATE: Final = 2000
_CONFIG: Final = f"limiters: {{paced: {{limit: {_RATE}/s, burst: 500}}, daily: {_PROCESSES}/day}}"
_WARM_UP: Final = 1.0
"""Seconds in which the burst is spent and the line forms."""
_ON_ITS_WAY: Final = 0.005
"""A grant that arrives this soon after a wait began was decided before that wait reached Redis."""
_PATIENCE: Final = 30
_FEW_WAITERS: Final = 1000


class _Load(NamedTuple):
    cost: int
    priority: int = 0
    longest_pause: float = 0


class _Grant(NamedTuple):
    process: int
    asked_at: float
    at: float


@cache
def _client(address: str) -> Client:
    return Client(address, timeout=_PATIENCE, fail="closed")


def _connect(addresses: Sequence[str]) -> None:
    for address in addresses:
        _client(address).keyed("daily").check("connect")


def _wait_in_a_loop(address: str, key: str, process: int, load: _Load, until: float) -> list[_Grant]:
    limiter, pauses, grants = _client(address).keyed("paced"), random.Random(process), []
    while (asked_at := time.monotonic()) < until:
        result = limiter.wait(key, load.cost, timeout=_PATIENCE, priority=load.priority)
        grants.append(_Grant(process, asked_at, time.monotonic()))
        expect("a wait was degraded", result.degraded, False)
        if load.longest_pause:
            time.sleep(pauses.uniform(0, load.longest_pause))
    return grants


def _wait_for_refund(address: str, key: str) -> float:
    # A timeout would end the wait at once, because no retry time foresees a refund.
    (timer := threading.Timer(_PATIENCE, (cancel := threading.Event()).set)).start()
    try:
        expect(
            "a wait was degraded", _client(address).keyed("daily").wait(key, cancel=cancel).degraded, False
        )
        return time.monotonic()
    finally:
        timer.cancel()


class _Fleet:
    """The replicas, and the processes that call them."""

    def __init__(self, stack: ExitStack) -> None:
        cores = two_cores()
        store = stack.enter_context(redis_server(cores.load))
        self._metrics, addresses = [], []
        for core in cores:
            self._metrics.append(metrics := f"127.0.0.1:{free_port()}")
            flags = "--store", store, "--http-listen", metrics
            config = f"store_timeout: {_PATIENCE}s\n{_CONFIG}"
            addresses.append(stack.enter_context(ratelimit_server(core, config, *flags)).address)
        self._addresses = addresses * (_PROCESSES // 2)
        self._client = stack.enter_context(Client(addresses[0], timeout=_PATIENCE, fail="closed"))
        context = multiprocessing.get_context("spawn")
        self._processes = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in self._addresses]
        for connected in [process.submit(_connect, addresses) for process in self._processes]:
            connected.result()

    def calls(self) -> int:
        """How many decisions the replicas have made."""
        total = 0
        for address in self._metrics:
            with closing(HTTPConnection(address, timeout=_PATIENCE)) as connection:
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()
            total += sum(int(float(n)) for n in re.findall(r"(?m)^ratelimit_decisions_total\S* (\S+)", page))
        return total

    def contend(self, loads: Sequence[_Load], seconds: float) -> tuple[list[_Grant], float]:
        """The grants of `seconds` after the warm-up, and the calls for each wait of the whole run."""
        key, calls, start = uuid.uuid4().hex, self.calls(), time.monotonic() + _WARM_UP
        running = [
            process.submit(_wait_in_a_loop, self._addresses[index], key, index, loads[index], start + seconds)
            for index, process in enumerate(self._processes)
        ]
        grants = [grant for future in running for grant in future.result()]
        calls = self.calls() - calls
        expect("every wait was counted as a call", calls >= len(grants), True)
        return [grant for grant in grants if start <= grant.at < start + seconds], calls / len(grants)

    def notice_refund(self, delay: float) -> float:
        """Seconds from a refund, made `delay` after all have been denied, until the last has its grant."""
        held = self._client.reserve([("daily", key := uuid.uuid4().hex, _PROCESSES)])
        expect("the whole limit was reserved", held.allowed, True)
        calls = self.calls()
        waits: list[Future[float]] = [
            process.submit(_wait_for_refund, address, key)
            for process, address in zip(self._processes, self._addresses, strict=True)
        ]
        while self.calls() < calls + _PROCESSES and not any(wait.done() for wait in waits):
            time.sleep(0.005)
        time.sleep(delay)
        refunded_at = time.monotonic()
        expect("the refund was made", held.cancel(), True)
        granted = [wait.result() for wait in waits]
        expect("a grant came before the refund", min(granted) < refunded_at, False)
        return max(granted) - refunded_at


def _share(name: str, share: float, least: float, baseline: str = "") -> Figure:
    return Figure(name, f"{share:.1%}", f">= {least:.0%}", share >= least, baseline)


def _contention(fleet: _Fleet, name: str, costs: Sequence[int], seconds: float) -> Iterator[Figure]:
    grants, calls = fleet.contend(list(map(_Load, costs)), seconds)
    if costs[0] > costs[1]:
        turns = Counter(grant.process for grant in grants)
        usual = mean(turns[process] for process in range(1, _PROCESSES))
        yield _share(f"{name}, turns of the large", turns[0] / usual, 0.8, f"{usual:.0f} turns, the others")
    used = sum(costs[grant.process] for grant in grants)
    yield _share(f"{name}, use of the limit", used / (_RATE * seconds), 0.95)
    yield Figure(f"{name}, calls for each wait", f"{calls:.1f}", "<= 5", calls <= 5)


def _priority(fleet: _Fleet, seconds: float) -> Figure:
    grants, _ = fleet.contend([_Load(100, 10, 0.1), *[_Load(100)] * (_PROCESSES - 1)], seconds)
    was_next = [
        not any(urgent.asked_at + _ON_ITS_WAY < other.at < urgent.at for other in grants)
        for urgent in grants
        if urgent.process == 0
    ]
    return _share("high priority is next", mean(was_next or [0]), 0.95, f"of {len(was_next)} waits")


async def _grants_a_second(waiters: int, grants: int) -> float:
    """Each task that is granted makes room for one more and joins the line again, so its length stays."""
    limiter, done = aio.TokenBucket(1, 1, per=86_400), asyncio.Event()
    served: list[int] = []
    times: list[float] = []

    async def work(index: int) -> None:
        while not done.is_set():
            await limiter.wait()
            served.append(index)
            times.append(time.perf_counter())
            if len(served) > grants:
                done.set()
            else:
                await limiter.reset()

    await limiter.take()
    first, *tasks = (asyncio.create_task(work(index)) for index in range(-1, waiters))
    await asyncio.sleep(0)
    await limiter.reset()
    first.cancel()  # It would sleep on, while the one behind it asks at once.
    await done.wait()
    for task in reversed(tasks):
        task.cancel()
    await asyncio.gather(first, *tasks, return_exceptions=True)
    expect("grants out of order", sum(index != turn % waiters for turn, index in enumerate(served)), 0)
    return grants / (times[-1] - times[0])


def run(quick: bool) -> Iterator[Figure]:
    seconds, delays = (2, [0.0]) if quick else (8, [0.0, 0.3, 0.6])
    with ExitStack() as stack:
        fleet = _Fleet(stack)
        yield from _contention(fleet, "mixed costs", [250, *[20] * (_PROCESSES - 1)], seconds)
        yield from _contention(fleet, "equal costs", [50] * _PROCESSES, seconds / 2)
        slowest = max(map(fleet.notice_refund, delays))
        yield Figure("a refund is noticed", f"{slowest:.2f} s", "<= 1 s", slowest <= 1)
        yield _priority(fleet, seconds)
    pairs, grants = (1, 1000) if quick else (3, 4000)
    yield compare(
        "grants among 30,000 waiters",
        lambda: asyncio.run(_grants_a_second(30_000, grants)),
        {f"{_FEW_WAITERS:,} waiters": lambda: asyncio.run(_grants_a_second(_FEW_WAITERS, grants))},
        pairs=pairs,
        target=0.8,
    )
