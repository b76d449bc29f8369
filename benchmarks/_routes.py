"""What a limit on a route costs, against slowapi and Flask-Limiter. Apps are called with no web server.

The time that a limit adds is that of a request, less that of the same app without a limit. Each package has
its default algorithm and sends its headers. Each round must end with the limit just used up.
"""

import asyncio
import gc
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, Final, TypeAlias

import fastapi
import flask
import flask_limiter
import redis
import slowapi
import slowapi.util
import uvloop
from werkzeug.test import EnvironBuilder

from benchmarks._measure import Figure, compare, expect
from benchmarks._processes import on_core, redis_server, two_cores
from ratelimit.integrations import fastapi as our_fastapi
from ratelimit.integrations import flask as our_flask

_ADDRESSES: Final = [f"10.0.0.{index}" for index in range(64)]

Timer: TypeAlias = Callable[[Any, int], tuple[float, set[int]]]
"""Sends an app so many requests from each address. Returns the seconds taken, and the statuses seen."""
Builder: TypeAlias = Callable[[str, str], Any]
"""Makes an app whose route has a limit, given as text, in a store."""


def _fastapi_app(limited: Callable[[Any], Any], app: fastapi.FastAPI | None = None) -> fastapi.FastAPI:
    async def view(request: fastapi.Request) -> fastapi.Response:
        return fastapi.Response("hello")

    app = app or fastapi.FastAPI()
    app.get("/")(limited(view))
    return app


def _our_fastapi(limit: str, store: str) -> fastapi.FastAPI:
    app = fastapi.FastAPI()
    return _fastapi_app(our_fastapi.RouteLimits(app, store=store).limit(limit), app)


def _slowapi(limit: str, store: str) -> fastapi.FastAPI:
    uri = store.replace("memory", "memory://")
    limiter = slowapi.Limiter(slowapi.util.get_remote_address, storage_uri=uri, headers_enabled=True)
    app = _fastapi_app(limiter.limit(limit))
    app.state.limiter = limiter
    return app


def _flask_app(limited: Callable[[flask.Flask], Callable[[Any], Any]]) -> flask.Flask:
    app = flask.Flask(__name__)
    app.get("/")(limited(app)(lambda: "hello"))
    return app


def _our_flask(limit: str, store: str) -> flask.Flask:
    return _flask_app(lambda app: our_flask.RouteLimits(app, store=store).limit(limit))


def _flask_limiter(limit: str, store: str) -> flask.Flask:
    def limited(app: flask.Flask) -> Callable[[Any], Any]:
        key = flask_limiter.util.get_remote_address
        app.config.update(RATELIMIT_STORAGE_URI=f"{store}://", RATELIMIT_HEADERS_ENABLED=True)
        return flask_limiter.Limiter(key, app=app).limit(limit)

    return _flask_app(limited)


def _time_asgi(app: Any, each: int) -> tuple[float, set[int]]:
    statuses = set()
    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}

    async def send(message: dict[str, Any]) -> None:
        statuses.add(message.get("status", 200))

    async def caller(address: str, requests: int) -> None:
        for _ in range(requests):
            await app({**scope, "client": (address, 1)}, None, send)

    async def timed() -> float:
        await asyncio.gather(*(caller(address, 1) for address in _ADDRESSES))
        start = time.perf_counter()
        await asyncio.gather(*(caller(address, each) for address in _ADDRESSES))
        return time.perf_counter() - start

    return uvloop.run(timed()), statuses


def _time_wsgi(app: Any, each: int) -> tuple[float, set[int]]:
    statuses, environ, start = set(), EnvironBuilder().get_environ(), 0.0
    for requests in (1, each):
        start = time.perf_counter()
        for address in _ADDRESSES * requests:
            app({**environ, "REMOTE_ADDR": address}, lambda status, _: statuses.add(int(status[:3]))).close()
    return time.perf_counter() - start, statuses


def _seconds_each(timer: Timer, build: Builder, store: str, each: int) -> float:
    """The limit is one more than is sent, so that a further pass shows whether all were counted."""
    app = build(f"{each + 2}/year", store)
    gc.collect()
    elapsed, statuses = timer(app, each)
    expect("statuses within the limit", statuses, {200})
    expect("statuses across the limit", timer(app, 1)[1], {200, 429})
    return elapsed / (each * len(_ADDRESSES))


def _added(
    name: str, timer: Timer, plain: Any, ours: Builder, peer: tuple[str, Builder], pairs: int
) -> Figure:
    each, (peer_name, theirs) = 16, peer
    added: dict[Builder, list[float]] = {ours: [], theirs: []}
    for pair in range(pairs):
        for build in reversed(added) if pair % 2 else added:
            without = timer(plain, each)[0] / (each * len(_ADDRESSES))
            added[build].append((_seconds_each(timer, build, "memory", each) - without) * 1e6)
    ratios = [our / their for our, their in zip(added[ours], added[theirs], strict=True)]
    return Figure(
        f"time that a limit adds, {name}",
        value=f"{median(added[ours]):.0f} µs",
        baseline=f"{median(added[theirs]):.0f} µs, {peer_name}",
        ratio=f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        target="<= 0.5x",
        met=median(ratios) <= 0.5,
    )


def run(quick: bool) -> Iterator[Figure]:
    cores, pairs = two_cores(), 3 if quick else 15
    with redis_server(cores.load) as url, on_core(cores.server):
        plain_fastapi, plain_flask = _fastapi_app(lambda view: view), _flask_app(lambda _: lambda view: view)
        yield _added("FastAPI", _time_asgi, plain_fastapi, _our_fastapi, ("slowapi", _slowapi), pairs)
        yield _added("Flask", _time_wsgi, plain_flask, _our_flask, ("Flask-Limiter", _flask_limiter), pairs)

        def on_redis(build: Builder) -> float:
            with redis.Redis.from_url(url) as client:
                client.flushdb()
            return 1 / _seconds_each(_time_asgi, build, url, 16)

        peers = {"slowapi": lambda: on_redis(_slowapi)}
        yield compare(
            "FastAPI on Redis, 64 in flight", lambda: on_redis(_our_fastapi), peers, pairs=pairs, target=2
        )
