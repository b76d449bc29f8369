"""The middleware on real FastAPI, Flask and Django apps, with local and remote limiters."""

import asyncio
from contextlib import ExitStack, asynccontextmanager

import django.http
import django.urls
import fastapi
import flask
import httpx
import pytest
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse

import ratelimit
from ratelimit import ManualClock, MemoryStore, aio
from ratelimit.middleware import ASGIMiddleware, WSGIMiddleware, by_forwarded, by_header
from ratelimit_client import AsyncClient, Client
from tests.support.network import refusing_address
from tests.support.rules import START
from tests.support.server import InProcessServer, settings_of
from tests.support.sites import django_project
from tests.support.web import FromNow, call_asgi, quota

CHUNKS = [b"one ", b"two"]
LIMITERS = {"api": {"algorithm": "fixed_window", "limit": "2/hour", "tiers": {"pro": {"limit": "9/hour"}}}}


async def chunks():
    for chunk in CHUNKS:
        yield chunk


def django_view(request):
    return django.http.StreamingHttpResponse(chunks() if hasattr(request, "scope") else CHUNKS)


urlpatterns = [django.urls.path("", django_view)]


def on_fastapi(limiter, **options):
    app = fastapi.FastAPI()
    app.get("/")(lambda: StreamingResponse(chunks()))
    app.add_middleware(ASGIMiddleware, limiter=limiter, **options)
    return app


def on_flask(limiter, **options):
    app = flask.Flask(__name__)
    app.get("/")(lambda: iter(CHUNKS))
    app.wsgi_app = WSGIMiddleware(app.wsgi_app, limiter, **options)
    return app


def on_django_wsgi(limiter, **options):
    return WSGIMiddleware(get_wsgi_application(), limiter, **options)


def on_django_asgi(limiter, **options):
    return ASGIMiddleware(get_asgi_application(), limiter, **options)


class Service:
    def __init__(self, build, loop, cleanup):
        self.build, self.loop, self.cleanup = build, loop, cleanup
        self.is_asgi = build in (on_fastapi, on_django_asgi)

    def local(self):
        library = aio if self.is_asgi else ratelimit
        return library.KeyedFixedWindow(2, 3600, store=MemoryStore(clock=ManualClock(START)))

    def remote(self, address, **options):
        client = (AsyncClient if self.is_asgi else Client)(address, timeout=20, **options)
        self.cleanup.callback(self.loop.call, client.close)
        return client.keyed("api")

    def protect(self, limiter, **options):
        self.app = self.build(limiter, **options)

    def get(self, peer="192.0.2.1", headers=()):
        request = httpx.Request("GET", "http://testserver/", headers=headers)
        if self.is_asgi:
            transport = httpx.ASGITransport(self.app, client=(peer, 1))
            return self.loop.call(httpx.AsyncClient(transport=transport).send, request)
        return httpx.Client(transport=httpx.WSGITransport(self.app, remote_addr=peer)).send(request)


@pytest.fixture(scope="module")
def server():
    with InProcessServer(MemoryStore(clock=ManualClock(START))) as running:
        running.serve(settings_of(LIMITERS).limiters)
        yield running


@pytest.fixture(params=[on_fastapi, on_flask, on_django_wsgi, on_django_asgi])
def service(request, loop, server):
    with Client(server.address, timeout=20) as client:
        client.keyed("api").reset_all()
    with django_project(ROOT_URLCONF=__name__), ExitStack() as cleanup:
        yield Service(request.param, loop, cleanup)


@pytest.mark.parametrize("wait", [0, 5])
@pytest.mark.parametrize("where", ["local", "remote"])
def test_an_app_streams_until_its_limit_and_then_answers_429(service, server, where, wait):
    service.protect(service.local() if where == "local" else service.remote(server.address), wait=wait)
    retry_at = FromNow(3600)
    responses = [service.get(), service.get(), service.get(), service.get("192.0.2.2")]
    end = str(int(START) + 3600)
    assert [(response.status_code, response.text, *quota(response)) for response in responses] == [
        (200, "one two", "2", "1", end, None),
        (200, "one two", "2", "0", end, None),
        (429, "Too Many Requests\n", "2", "0", retry_at, "3600"),
        (200, "one two", "2", "1", end, None),
    ]


def test_forwarded_for_counts_only_from_a_trusted_proxy(service):
    service.protect(service.local(), key=by_forwarded("10.0.0.0/8"))
    for peer, left in (("192.0.2.1", ["1", "0"]), ("10.0.0.1", ["1", "1"])):
        claims = ({"X-Forwarded-For": f"198.51.100.{host}"} for host in (1, 2))
        assert [quota(service.get(peer, claim))[1] for claim in claims] == left


def test_a_tier_reaches_the_server_and_a_huge_key_is_no_error(service, server):
    limiter = service.remote(server.address)
    service.protect(limiter, key=by_header("X-Key"), tier=lambda request: request.header("X-Plan"))
    plans = ({"X-Key": "k" * 9000, "X-Plan": plan} for plan in ("pro", ""))
    assert [quota(service.get(headers=plan))[:2] for plan in plans] == [("9", "8"), ("2", "0")]


@pytest.mark.parametrize("wait", [0, 5])
@pytest.mark.parametrize(("fail", "status", "retry_after"), [("open", 200, None), ("closed", 429, "1")])
def test_while_the_limiter_is_down_its_policy_answers_and_no_quota_is_claimed(
    service, fail, status, retry_after, wait
):
    with refusing_address() as address:
        service.protect(service.remote(address, fail=fail, on_error=lambda _: None), wait=wait)
        response = service.get()
    assert (response.status_code, quota(response)) == (status, (None, None, None, retry_after))


async def test_a_streamed_response_has_one_start_and_keeps_its_chunks():
    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
    start, *bodies = await call_asgi(on_fastapi(aio.KeyedFixedWindow(2, 60)), scope)
    assert (start["type"], dict(start["headers"])[b"x-ratelimit-limit"]) == ("http.response.start", b"2")
    assert [body["body"] for body in bodies] == [*CHUNKS, b""]


async def test_websocket_and_lifespan_events_pass_through_an_exhausted_limit():
    @asynccontextmanager
    async def lifespan(app):
        yield

    limiter = aio.KeyedSlidingWindow(1, 3600)
    await limiter.take("unix")
    app = fastapi.FastAPI(lifespan=lifespan)
    app.add_middleware(ASGIMiddleware, limiter=limiter)

    @app.websocket("/")
    async def greet(socket: fastapi.WebSocket):
        await socket.accept()

    for kind, events, replies in (
        ("lifespan", ["startup", "shutdown"], ["startup.complete", "shutdown.complete"]),
        ("websocket", ["connect"], ["accept"]),
    ):
        incoming = asyncio.Queue()
        for event in events:
            incoming.put_nowait({"type": f"{kind}.{event}"})
        sent = await call_asgi(app, {"type": kind, "path": "/", "query_string": b"", "headers": []}, incoming)
        assert [message["type"] for message in sent] == [f"{kind}.{reply}" for reply in replies]


@pytest.mark.parametrize("cors_is_outermost", [True, False])
def test_two_cross_origin_posts_fit_a_limit_of_two_and_only_an_outer_cors_lets_a_page_read_the_429(
    loop, cors_is_outermost
):
    app, origin = fastapi.FastAPI(), {"Origin": "https://app.example"}
    app.post("/")(lambda: "ok")
    layers = [
        (ASGIMiddleware, {"limiter": aio.KeyedSlidingWindow(2, 3600)}),
        (CORSMiddleware, {"allow_origins": [origin["Origin"]], "allow_methods": ["*"]}),
    ]
    for middleware, options in layers if cors_is_outermost else reversed(layers):
        app.add_middleware(middleware, **options)

    async def browse():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://api") as browser:
            for _ in range(2):
                preflight = await browser.options(
                    "/", headers=origin | {"Access-Control-Request-Method": "POST"}
                )
                assert (preflight.status_code, (await browser.post("/", headers=origin)).status_code) == (
                    200,
                    200,
                )
            return await browser.post("/", headers=origin)

    denied = loop.call(browse)
    assert (denied.status_code, "access-control-allow-origin" in denied.headers) == (429, cors_is_outermost)
