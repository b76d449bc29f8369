"""A limit's functions see the user who signed in, and a request that fails to sign in counts too."""

import functools
from typing import Annotated

import flask
import pytest
from fastapi import Depends, Header, HTTPException, Request

import ratelimit
from tests.support.sites import FastAPISite, FlaskSite, still_store


def on_fastapi(site, limit, *, depends=False):
    def sign_in(request: Request, user: Annotated[str, Header()]):
        if user == "wrong":
            raise HTTPException(401)
        request.state.user = user

    def view(_: Annotated[None, Depends(sign_in)]):
        site.in_view()

    site.app.get("/", dependencies=[Depends(limit)] * depends)(view if depends else limit(view))


def on_flask(site, limit):
    def login_required(view):
        @functools.wraps(view)
        def wrapper():
            if flask.request.headers.get("user", "wrong") == "wrong":
                flask.abort(401)
            flask.g.user = flask.request.headers["user"]
            return view()

        return wrapper

    site.route("/", login_required, limit)


def user_of(request):
    return request.state.user if isinstance(request, Request) else flask.g.user


@pytest.fixture(params=[on_fastapi, functools.partial(on_fastapi, depends=True), on_flask])
def site(request, loop):
    site = (FlaskSite if request.param is on_flask else FastAPISite)(loop, None)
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
