"""Both gRPC listeners, in memory and on Redis, against an empty grpc.aio handler."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from statistics import median
from typing import Final

from benchmarks._measure import Figure, Round, compare
from benchmarks._mixed import mixed_speed_of, tokens
from benchmarks._processes import Running, ratelimit_server, redis_server, two_cores
from benchmarks._workloads import (
    ENVOY,
    TAKE,
    Workload,
    baseline,
    config_with,
    expect_none_degraded,
    p99_at,
    speed_of,
)

_QUARTER_OF_ENVOYS_TIMEOUT: Final = 0.005


def _server(store: str, **settings: object) -> AbstractContextManager[Running]:
    flags = "--store", store, "--fast-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"
    return ratelimit_server(two_cores().server, config_with(**settings), *flags)


def run_default(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 1000) if quick else (9, 5000)
    cores = two_cores()
    with redis_server(cores.load) as redis, baseline(cores, calls) as empty:
        for name, store in {"memory": "memory", "Redis": redis}.items():
            with _server(store) as server:
                subject = speed_of(cores.load, server.address, TAKE, calls)
                figure = compare(f"grpcio Take, {name}", subject, empty, pairs=pairs, target=0.75)
                expect_none_degraded(server)
                yield figure


def run_fast(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 1000) if quick else (9, 4000)
    cores = two_cores()
    with redis_server(cores.load) as redis, baseline(cores, calls) as empty:
        for name, store, target in ("memory", "memory", 10), ("Redis", redis, 7):
            with _server(store) as server:
                for work in TAKE, ENVOY:
                    subject = speed_of(cores.load, server.fast_address, work, target * calls)
                    goal = 13 if (name, work) == ("memory", ENVOY) else target
                    speed = compare(f"fast {work.name}, {name}", subject, empty, pairs=pairs, target=goal)
                    delay = _at_half_rate(speed, cores.load, server.fast_address, work, 1 if quick else 3)
                    expect_none_degraded(server)
                    yield from (speed, delay)


def _at_half_rate(top: Figure, core: int, address: str, work: Workload, rounds: int) -> Figure:
    rate = top.number / 2
    p99 = median(p99_at(core, address, work, rate, seconds=rounds) for _ in range(rounds))
    limit = _QUARTER_OF_ENVOYS_TIMEOUT
    return Figure(
        f"{top.name}, p99", f"{p99 * 1000:.1f} ms", f"< {limit * 1000:g} ms", p99 < limit, f"at {rate:,.0f}/s"
    )


def run_mixed(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 1000) if quick else (9, 4000)
    cores = two_cores()
    with redis_server(cores.load) as redis, baseline(cores, calls) as empty, tokens() as listed:
        for name, store in {"memory": "memory", "Redis": redis}.items():
            with _server(store, tokens=listed) as server:
                subject = mixed_speed_of(cores.load, server.fast_address, 2 * calls)
                yield compare(f"fast Envoy check, {name}, mixed", subject, empty, pairs=pairs, target=None)
                expect_none_degraded(server)


def run_top(quick: bool) -> Iterator[Figure]:
    """What recording the top keys costs."""
    pairs, calls = (1, 2000) if quick else (75, 6000)
    core = two_cores().load

    def measure(name: str, load: Callable[[str], Round], **settings: object) -> Figure:
        with _server("memory", **settings) as on, _server("memory", top_keys=False, **settings) as off:
            without = {"top keys off": load(off.fast_address)}
            return compare(f"with top keys, {name}", load(on.fast_address), without, pairs=pairs, target=0.95)

    yield measure("one key", lambda address: speed_of(core, address, ENVOY, calls))
    with tokens() as listed:
        yield measure("mixed", lambda address: mixed_speed_of(core, address, calls // 4), tokens=listed)
