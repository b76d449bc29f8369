"""The CPU time of an Envoy check over many keys, in the server and in Redis. Sizing starts from it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, Final

import redis

from benchmarks._measure import Figure, Round, expect
from benchmarks._paced import AT_ONCE, IN_FLIGHT, delays_of
from benchmarks._processes import free_port, on_core, ratelimit_server, redis_server, two_cores
from benchmarks._workloads import CONFIG, ENVOY, expect_none_degraded, many_keys

_MOST_ON_CLUSTER: Final = 1.2


def _microseconds_used(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1000


def _form_cluster(node: Any) -> None:
    node.execute_command("CLUSTER", "ADDSLOTS", *range(16_384))
    for _ in range(100):
        if (state := node.cluster("INFO")["cluster_state"]) == "ok":
            break
        time.sleep(0.1)
    expect("the Cluster's state", state, "ok")


@contextmanager
def _rounds(name: str, calls: int, spent: dict[str, list[float]]) -> Iterator[Round]:
    """Each round returns the server's time for a check, and adds both programs' to `spent`."""
    cores, clustered = two_cores(), name == "Cluster"
    options = ("--cluster-enabled", "yes", "--cluster-port", str(free_port())) if clustered else ()
    with redis_server(cores.load, *options) as url, redis.Redis.from_url(url) as node:
        info: Any = node.info()
        if clustered:
            _form_cluster(node)
        store = url.replace("redis:", "redis+cluster:").removesuffix("/0") if clustered else url
        with ratelimit_server(cores.server, CONFIG, "--store", store, "--transport", "fast") as server:
            pids = {f"{name}, in Redis": info["process_id"], f"{name}, in the server": server.pid}

            def microseconds_a_check() -> float:
                with many_keys(server.address, ENVOY, calls) as requests, on_core(cores.load):
                    before = {pid: _microseconds_used(pid) for pid in pids.values()}
                    delays_of(server.address, ENVOY.path, requests, AT_ONCE, IN_FLIGHT)
                    for where, pid in pids.items():
                        spent[where].append((_microseconds_used(pid) - before[pid]) / calls)
                return spent[f"{name}, in the server"][-1]

            yield microseconds_a_check
            expect_none_degraded(server)


def run(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 2000) if quick else (7, 20_000)
    spent: defaultdict[str, list[float]] = defaultdict(list)
    with _rounds("standalone", calls, spent) as standalone, _rounds("Cluster", calls, spent) as cluster:
        ratios = [cluster() / standalone() for _ in range(pairs)]
    for where, each in sorted(spent.items()):
        yield Figure(f"CPU a check, {where}", f"{median(each):.0f} µs", "", met=None)
    ratio = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    met = median(ratios) <= _MOST_ON_CLUSTER
    yield Figure("server CPU on Cluster", "", f"<= {_MOST_ON_CLUSTER}x", met, "standalone", ratio)
