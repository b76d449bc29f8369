"""A gateway's question at /auth/NAME, against an empty ASGI handler on the same HTTP server."""

import http.client
from collections.abc import Iterator
from contextlib import closing
from typing import Final

from benchmarks._h2load import get
from benchmarks._measure import Figure, Round, compare, expect
from benchmarks._processes import empty_asgi_server, free_port, ratelimit_server, two_cores

_LIMIT: Final = 1_000_000
_CONFIG: Final = f"""
limiters:
  login: 5/minute
  api: {{algorithm: sliding_window_counter, limit: {_LIMIT}/year}}
sites:
  shop:
    rules:
      - {{limiter: login, path: /login, methods: [POST]}}
      - {{limiter: api, path: /api}}
"""
_PATH: Final = "/auth/shop"
_VISIT: Final = {"X-Forwarded-Method": "GET", "X-Forwarded-Uri": "/api/a?b=c", "X-Forwarded-For": "192.0.2.1"}


def run(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 2000) if quick else (9, 10_000)
    cores, address = two_cores(), f"127.0.0.1:{free_port()}"

    def asking(server: str) -> Round:
        return lambda: get(cores.load, server, _PATH, _VISIT, calls).calls_a_second

    with (
        ratelimit_server(cores.server, _CONFIG, "--http-listen", address),
        empty_asgi_server(cores.server) as empty,
        closing(http.client.HTTPConnection(address, timeout=30)) as connection,
    ):
        baselines = {"empty ASGI": asking(empty)}
        figure = compare("/auth/NAME, memory", asking(address), baselines, pairs=pairs, target=0.6)
        connection.request("GET", _PATH, headers=_VISIT)
        left = connection.getresponse().headers["X-RateLimit-Remaining"]
        expect("units left", left, str(_LIMIT - pairs * calls - 1))
    yield figure
