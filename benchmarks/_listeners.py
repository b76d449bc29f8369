"""The mixed load on both gRPC listeners, in memory and on Redis, against an empty grpc.aio handler.

There are 9 pairs of rounds. The server has one core, and keeps its metrics and top keys. The load generator
and Redis share another. The baseline runs on uvloop on the server's core, parses nothing and answers with an
empty message.
"""

from collections.abc import Iterator

from benchmarks._measure import Figure, compare
from benchmarks._mixed import mixed_speed_of, tokens
from benchmarks._processes import ratelimit_server, redis_server, two_cores
from benchmarks._workloads import baseline, config_with, expect_none_degraded


def run_mixed(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 1000) if quick else (9, 4000)
    cores = two_cores()
    with redis_server(cores.load) as redis, baseline(cores, calls) as empty, tokens() as listed:
        for transport, name, store in (
            ("fast", "memory", "memory"),
            ("fast", "Redis", redis),
            ("grpcio", "Redis", redis),
        ):
            config = config_with(tokens=listed, store=store, transport=transport)
            with ratelimit_server(cores.server, config) as server:
                subject = mixed_speed_of(
                    cores.load, server.address, calls * 2 if transport == "fast" else calls
                )
                yield compare(f"Envoy check, {transport}, {name}", subject, empty, pairs=pairs, target=None)
                expect_none_degraded(server)
