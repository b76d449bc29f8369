"""A limit's functions see the user who signed in, and a request that fails to sign in counts too."""

import contextlib
import functools
from typing import Annotated

import flask
import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from flask.views import MethodView

import ratelimit
from tests.support.sites import FastAPISite, FlaskSite, still_store


def sign_in(request: Request, user: Annotated[str, Header()]):
    if user == "wrong":
        raise HTTPException(401)
    request.state.user = user


def login_required(view):
    @functools.wraps(view)
    def wrapper():
        if flask.request.headers.get("user", "wrong") == "wrong":
            flask.abort(401)
        flask.g.user = flask.request.headers["user"]
        return view()

    return wrapper


def on_fastapi(site, limit, *, depends=False):
    def view(_: Annotated[None, Depends(sign_in)]):
        site.in_view()

    site.app.get("/", dependencies=[Depends(limit)] * depends)(view if depends else limit(view))


def on_flask(site, limit):
    site.route("/", login_required, limit)


def on_restful(site, limit):
    class Resource(MethodView):
        method_decorators = (limit, login_required)

        def get(self):
            site.in_view()
            return ""

        def dispatch_request(self):
            return functools.reduce(lambda view, wrap: wrap(view), self.method_decorators, self.get)()

    site.app.add_url_rule("/", view_func=Resource.as_view("resource"))


def user_of(request):
    return request.state.user if isinstance(request, Request) else flask.g.user


@pytest.fixture(params=[on_fastapi, functools.partial(on_fastapi, depends=True), on_flask, on_restful])
def site(request, loop):
    site = (FlaskSite if request.param in (on_flask, on_restful) else FastAPISite)(loop, None)
    site.start()
    site.protect = lambda *limit, **options: request.param(site, site.limits.limit(*limit, **options))
    site.statuses = lambda *users: [site.send(headers={"user": user}).status_code for user in users]
    return site


def test_each_user_has_a_budget_and_failures_count_by_address(site):
    site.protect("1/day", key=user_of)
    served = []
    site.in_view = lambda: served.append(1)
    assert site.statuses("a", "b", "a", "wrong", "wrong", "c") == [200, 200, 429, 401, 429, 200]
    assert len(served) == 3
    assert "retry-after" in site.send(headers={"user": "wrong"}).headers


def test_a_cost_sees_the_user(site):
    site.protect("4/day", cost=lambda request: len(user_of(request)))
    assert site.send().status_code in (401, 422)
    assert site.statuses("ab", "ab", "wrong", "a") == [200, 429, 401, 429]


def test_a_tier_sees_the_user(site):
    limiters = {"api": {"limit": "1/day", "tiers": {"pro": "2/day"}}}
    api = ratelimit.EmbeddedClient({"limiters": limiters}, store=still_store()).keyed("api")
    site.protect(api, key=user_of, tier=user_of)
    assert site.statuses("pro", "pro", "pro", "wrong", "wrong") == [200, 200, 429, 401, 429]


def test_a_limit_by_address_stops_even_a_right_guess(site):
    site.protect("1/day", count_if=lambda response: response.status_code == 401)
    assert site.statuses("a", "wrong", "a") == [200, 401, 429]


def test_a_denial_by_user_gives_back_the_charge_by_address(loop):
    for site, protect in ((FastAPISite(loop, None), on_fastapi), (FlaskSite(loop, None), on_flask)):
        limit = site.start().limit
        protect(site, lambda view, limit=limit: limit("2/day")(limit("1/day", key=user_of)(view)))
        assert [site.admitted(headers={"user": user}) for user in "abc"] == [1, 1, 0]


def test_functions_that_need_no_user_deny_before_the_sign_in(site):
    seen = []
    site.protect("1/day", key=lambda request: seen.append(request) or "everyone")
    assert site.statuses("wrong", "a") == [401, 429]
    assert len(seen) == 2
    if isinstance(site, FastAPISite):
        assert not hasattr(seen[1].state, "user")
    else:
        signed_in = []
        site.app.teardown_request_funcs[None].append(lambda _: signed_in.append("user" in flask.g))
        assert (site.statuses("a"), signed_in) == ([429], [False])


def test_a_limit_function_that_needs_the_user_leaves_a_failed_sign_in_its_answer(site):
    site.protect(lambda request: {"a": "1/day"}[user_of(request)])
    assert site.send().status_code in (401, 422)
    assert site.statuses("wrong", "a", "a") == [401, 200, 429]


def test_a_mistake_in_a_function_keeps_the_view_from_running(loop):
    site, served = FastAPISite(loop, None), []
    site.in_view = lambda: served.append(1)
    on_fastapi(site, site.start().limit("9/day", cost=lambda request: request.state.cots))
    with contextlib.suppress(AttributeError):
        assert site.send(headers={"user": "a"}).status_code == 500
    assert not served


@pytest.mark.parametrize("mounted", [False, True])
def test_a_limit_holds_after_its_router_gains_a_route(loop, mounted):
    site, router, served = FastAPISite(loop, None), APIRouter(), []
    limit = site.start().limit("1/day", key=user_of)
    router.get("/a", dependencies=[Depends(sign_in)])(limit(lambda: served.append(1)))
    (app := FastAPI() if mounted else site.app).include_router(router)
    if mounted:
        site.app.mount("", app)
    assert site.admitted("/a", headers={"user": "a"}) == 1
    router.get("/b")(lambda: None)
    assert (site.send("/a", headers={"user": "a"}).status_code, served) == (429, [1])


def test_a_function_reads_a_large_upload_on_a_route_with_a_dependency(loop):
    async def size(request):
        return len(await request.body()) // 2**20

    async def chunks():
        for _ in range(32):
            yield b"x" * 2**16

    async def read(request: Request):
        return len(await request.body())

    def view(length: Annotated[int, Depends(read)]):
        return length

    site, headers = FastAPISite(loop, None), {"content-type": "multipart/form-data; boundary=b", "user": "a"}
    limit = site.start().limit("3/day", cost=size)
    site.app.post("/", dependencies=[Depends(sign_in)])(limit(view))
    sent = [site.send("/", "POST", content=chunks(), headers=headers) for _ in range(2)]
    assert [one.json() for one in sent] == [2**21, {"detail": "Too Many Requests"}]


@pytest.mark.parametrize("arguments", [(), (Request({"type": "http"}),)])
def test_calling_a_limit_by_hand_is_an_error(loop, arguments):
    with pytest.raises(TypeError, match="in Depends"):
        FastAPISite(loop, None).start().limit("1/day")(*arguments)
