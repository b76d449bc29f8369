"""The CPU time of an Envoy check over many keys, in the server and in Redis. Sizing starts from it."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, Final

import redis

from benchmarks._measure import Figure, expect
from benchmarks._paced import delays_of
from benchmarks._processes import free_port, on_core, ratelimit_server, redis_server, two_cores
from benchmarks._workloads import CONFIG, ENVOY, expect_none_degraded, many_keys

_IN_FLIGHT: Final = 64
_AT_ONCE: Final = 1e9


def _microseconds_used(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1000


def _form_cluster(node: Any) -> None:
    node.execute_command("CLUSTER", "ADDSLOTS", *range(16_384))
    for _ in range(100):
        if (state := node.cluster("INFO")["cluster_state"]) == "ok":
            break
        time.sleep(0.1)
    expect("the Cluster's state", state, "ok")


def _costs(name: str, url: str, redis_pid: int, quick: bool) -> Iterator[Figure]:
    rounds, calls = (1, 2000) if quick else (7, 30_000)
    cores = two_cores()
    with ratelimit_server(cores.server, CONFIG, "--store", url, "--fast-listen", "127.0.0.1:0") as server:
        spent: dict[int, list[float]] = {server.pid: [], redis_pid: []}
        for _ in range(rounds):
            with many_keys(server.fast_address, ENVOY, calls) as requests, on_core(cores.load):
                before = {pid: _microseconds_used(pid) for pid in spent}
                delays_of(server.fast_address, ENVOY.path, requests, _AT_ONCE, _IN_FLIGHT)
                for pid, each in spent.items():
                    each.append((_microseconds_used(pid) - before[pid]) / calls)
        expect_none_degraded(server)
    for where, each in zip(("the server", "Redis"), spent.values(), strict=True):
        yield Figure(f"CPU a check, {name}, in {where}", f"{median(each):.0f} µs", "", met=None)


def run(quick: bool) -> Iterator[Figure]:
    clustered = "--cluster-enabled", "yes", "--cluster-port", str(free_port())
    for name, options in {"standalone": (), "Cluster": clustered}.items():
        with redis_server(two_cores().load, *options) as url, redis.Redis.from_url(url) as node:
            info: Any = node.info()
            if options:
                _form_cluster(node)
            store = url.replace("redis:", "redis+cluster:").removesuffix("/0") if options else url
            yield from _costs(name, store, info["process_id"], quick)
