"""What is particular to `RouteLimits` on FastAPI and Starlette."""

import asyncio
import inspect
import socket
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

import httpx
import pytest
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response, WebSocket
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Route

from ratelimit.integrations.fastapi import RouteLimits
from tests.support.polling import PATIENCE, eventually
from tests.support.sites import FastAPISite, still_store, with_wraps, without_wraps
from tests.support.web import call_asgi


@pytest.fixture
def site(loop):
    return FastAPISite(loop, None)


def new_view():
    return lambda: "ok"


def router_with(*urls):
    router = APIRouter()
    for url in urls:
        router.get(url)(new_view())
    return router


async def events(app, kind, *names, **scope):
    incoming = asyncio.Queue()
    for name in names:
        incoming.put_nowait({"type": f"{kind}.{name}", "text": "hello", "code": 1000})
    return await call_asgi(app, {"type": kind, "query_string": b"", "headers": [], **scope}, incoming)


@pytest.mark.parametrize("deferred", [False, True])
def test_signature_dependencies_and_openapi_are_unchanged_but_for_the_429(site, deferred):
    def user():
        calls.append(1)
        return "ann"

    async def item(number: int, name: Annotated[str, Depends(user)], q: str = "") -> list[str]:
        """An item."""
        return [str(number), name, q]

    calls, plain, site.app = [], FastAPI(), FastAPI()
    plain.api_route("/{number}", methods=["GET"])(item)
    limits = RouteLimits(None if deferred else site.app, store=still_store())
    view = site.app.get("/{number}")(limits.limit("2/day")(item))
    if deferred:
        limits.init_app(site.app)
    assert inspect.signature(view) == inspect.signature(item)
    assert [site.send(f"/{number}?q=x").json() for number in range(3)] == [
        ["0", "ann", "x"],
        ["1", "ann", "x"],
        {"detail": "Too Many Requests"},
    ]
    schema = site.send("/openapi.json").json()
    assert schema["paths"]["/{number}"]["get"]["responses"].pop("429")
    assert (schema, len(calls)) == (plain.openapi(), 2)


def test_routers_nest_and_an_exemption_spares_only_what_is_inside_it(site):
    limits = site.start(default="1/day")
    outer, inner, spared, wrapper = router_with("/a"), router_with("/b"), router_with("/c"), APIRouter()
    only = router_with("/d")
    limits.exempt(wrapper)
    for router, limit in ((outer, "3/day"), (inner, "2/day"), (only, "4/day")):
        limits.limit(limit)(router)
    outer.get("/exempt")(limits.exempt(new_view()))
    outer.include_router(inner)
    outer.include_router(limits.exempt(spared))
    wrapper.include_router(only)
    site.app.get("/same-view")(spared.routes[0].endpoint)
    for router in (outer, wrapper):
        site.app.include_router(router)
    expected = {"/a": 3, "/b": 2, "/c": 6, "/d": 4, "/exempt": 6, "/same-view": 1}
    assert {url: site.admitted(url) for url in expected} == expected


def test_a_router_that_is_included_twice_has_one_budget_and_no_free_way_in(site):
    limits = site.start(default="2/day")
    shared, spared, internal = router_with("/a"), limits.exempt(router_with("/b")), limits.exempt(APIRouter())
    internal.include_router(shared)
    for prefix, router in (("/v1", shared), ("/internal", internal), ("/v1", spared), ("/v2", spared)):
        site.app.include_router(router, prefix=prefix)
    assert [site.admitted(url) for url in ("/v1/a", "/internal/a", "/v1/b", "/v2/b")] == [2, 0, 6, 6]


def test_without_init_app_a_limited_router_stops_the_start(site):
    app = FastAPI()
    app.include_router(RouteLimits().limit("1/day")(router_with("/a")))
    with pytest.raises(RuntimeError, match="init_app"):
        site.loop.call(events, app, "lifespan", "startup", "shutdown")


@pytest.mark.parametrize("how", ["plain", "in middleware", "with its own init_app"])
def test_a_mounted_app_is_limited_once(site, how):
    limits, mounted = site.start(), FastAPI()
    mounted.get("/a")(limits.limit("2/day", scope="a")(new_view()))
    if how == "with its own init_app":
        limits.init_app(mounted)
    site.app.mount("/sub", GZipMiddleware(mounted) if how == "in middleware" else mounted)
    assert site.admitted("/sub/a") == 2


def test_the_handlers_of_a_class_count_apart_and_share_its_limit(site):
    limits = RouteLimits(store=still_store())

    @limits.limit("5/day")
    class Items(HTTPEndpoint):
        get = limits.limit("2/day")(lambda self, request: Response())
        post = limits.limit("2/day")(lambda self, request: Response())
        delete = limits.exempt(lambda self, request: Response())

        def put(self, request):
            return Response()

    site.app = Starlette(routes=[Route("/", Items)])
    limits.init_app(site.app)
    assert [site.admitted("/", method) for method in ("GET", "HEAD", "POST", "PUT", "DELETE")] == [
        2,
        0,
        2,
        1,
        6,
    ]


def test_a_405_is_not_charged(site):
    limits = site.start()
    site.app.post("/")(limits.limit("1/day")(new_view()))
    assert (site.send().status_code, site.admitted("/", "POST")) == (405, 1)


def test_a_key_may_read_the_body_and_count_if_sees_a_raised_error(site):
    async def user(request):
        return (await request.json())["user"]

    limits = site.start()

    @site.app.post("/")
    @limits.limit("1/day", key=user, count_if=lambda response: response.status_code == 401)
    def login(form: dict[str, str]):
        raise HTTPException(int(form["status"]))

    attempts = [("ann", "404"), ("ann", "401"), ("ann", "401"), ("bob", "401")]
    sent = (site.send("/", "POST", json={"user": name, "status": status}) for name, status in attempts)
    assert [response.status_code for response in sent] == [404, 401, 429, 401]


def test_a_limit_works_above_the_route_and_under_a_decorator_with_wraps(site):
    limit = site.start().limit("1/day")
    limit(site.app.get("/above")(new_view()))
    site.route("/under", with_wraps, limit)
    assert (site.admitted("/above"), site.admitted("/under")) == (1, 1)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda limits, limit, route: route(without_wraps(limit(new_view()))),
        lambda limits, limit, route: limit(with_wraps(route(new_view()))),
        lambda limits, limit, route: limit(without_wraps(route(new_view()))),
        lambda limits, limit, route: route(limits.limit(lambda request: "ok")),
    ],
)
def test_a_limit_that_misses_its_route_stops_the_start(site, mistake):
    limit = site.start().limit("1/day")
    site.route("/right", limit)
    mistake(site.limits, limit, site.app.get("/"))
    with pytest.raises(ValueError, match=r"@limits\.limit"):
        site.loop.call(events, site.app, "lifespan", "startup", "shutdown")
    assert site.send().status_code == 500


@pytest.mark.parametrize("url", ["/view", "/included/a", "/mounted/a", "/class"])
def test_without_init_app_a_limited_route_fails(site, url):
    limit, site.app = RouteLimits().limit("1/day"), FastAPI()
    site.route("/view", limit)
    site.app.include_router(limit(router_with("/a")), prefix="/included")
    site.app.mount("/mounted", limit(router_with("/a")))
    site.app.add_route("/class", limit(type("Items", (HTTPEndpoint,), {"get": lambda *_: Response()})))
    with pytest.raises(RuntimeError, match="init_app"):
        site.loop.call(events, site.app, "http", "request", method="GET", path=url)


def test_a_route_that_is_added_at_the_start_gets_the_default(site):
    @asynccontextmanager
    async def lifespan(app):
        router.get("/late")(new_view())
        yield

    router, site.app = APIRouter(), FastAPI(lifespan=lifespan)
    RouteLimits(site.app, default="1/day", store=still_store())
    site.app.mount("/sub", router)
    site.loop.call(events, site.app, "lifespan", "startup", "shutdown")
    assert site.admitted("/sub/late") == 1


@pytest.mark.parametrize("included", [False, True])
@pytest.mark.parametrize("extensions", [{}, {"websocket.http.response": {}}])
async def test_websocket_connections_and_messages_are_limited(included, extensions):
    app = FastAPI()
    limits, router = RouteLimits(app, store=still_store()), APIRouter() if included else app

    @router.websocket("/")
    @limits.limit("1/day")
    async def chat(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text if await limits.take("2/day", "ann") else "slow down")

    if included:
        app.include_router(router)
    talk = "connect", "receive", "receive", "receive", "disconnect"

    connect = partial(events, app, "websocket", *talk, path="/", extensions=extensions)
    assert [message.get("text") for message in await connect()] == [None, "hello", "hello", "slow down"]
    refusal = (await connect())[0]
    has_status = extensions and hasattr(WebSocket, "send_denial_response")
    assert refusal.get("status", refusal.get("code")) == (429 if has_status else 1008)


def test_under_uvicorn_parallel_requests_are_limited_exactly(site):
    site.route("/", site.start().limit("5/day"))
    server = uvicorn.Server(uvicorn.Config(site.app, log_config=None, ws="none"))

    async def burst(port):
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            return await asyncio.gather(*(http.get(f"http://127.0.0.1:{port}/") for _ in range(20)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = site.loop.submit(server.serve, [listener])
        try:
            eventually(lambda: server.started)
            responses = site.loop.call(burst, listener.getsockname()[1])
        finally:
            server.should_exit = True
            serving.result(PATIENCE)
    answers = sorted((one.status_code, "retry-after" in one.headers) for one in responses)
    assert answers == [(200, False)] * 5 + [(429, True)] * 15


def test_a_view_on_two_paths_has_one_budget(site):
    view = site.start().limit("2/day")(new_view())
    site.app.get("/login")(site.app.get("/login/")(view))
    assert (site.admitted("/login"), site.admitted("/login/")) == (2, 0)


def test_a_limited_router_has_one_budget_under_two_prefixes(site):
    router = site.start().limit("2/day")(APIRouter())
    router.get("/a")(new_view())
    for prefix in ("/v1", "/v2"):
        site.app.include_router(router, prefix=prefix)
    assert (site.admitted("/v1/a"), site.admitted("/v2/a")) == (2, 0)


def test_a_dependency_limits_only_the_prefix_that_it_is_included_with(site):
    limits, router = site.start(default="1/day"), router_with("/a")
    site.app.include_router(router, prefix="/v1")
    site.app.include_router(router, prefix="/v2", dependencies=[Depends(limits.limit("3/day"))])
    assert (site.admitted("/v1/a"), site.admitted("/v2/a")) == (1, 3)


@pytest.mark.parametrize("kind", ["application/json", "multipart/mixed"])
def test_a_key_may_read_the_body_after_a_dependency_has(site, kind):
    async def body(request: Request):
        return await request.body()

    view = site.start().limit("1/day", key=body)(new_view())
    site.app.post("/", dependencies=[Depends(body)])(view)
    assert [site.admitted("/", "POST", content=name, headers={"content-type": kind}) for name in "ab"] == [
        1,
        1,
    ]
