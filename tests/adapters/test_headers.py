"""The `headers=` option, on routes and on both middlewares."""

from contextlib import ExitStack

import http_sfv
import pytest

import ratelimit
from ratelimit import aio
from ratelimit.middleware import ASGIMiddleware, WSGIMiddleware
from tests.support.sites import DjangoSite, FastAPISite, FlaskSite, still_store

X = {"x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset"}
IETF = {"ratelimit", "ratelimit-policy"}


@pytest.fixture(params=[FastAPISite, FlaskSite, DjangoSite])
def site(request, loop):
    with ExitStack() as cleanup:
        yield request.param(loop, cleanup)


def behind_middleware(site, count, name="api", **options):
    library, middleware = (aio, ASGIMiddleware) if site.is_asgi else (ratelimit, WSGIMiddleware)
    limiter = library.KeyedFixedWindow(count, 60, name=name, store=still_store())
    site.app = middleware(site.app, limiter, **options)


def field(response, name):
    parsed = http_sfv.List()
    parsed.parse(response.headers[name].encode())
    assert all(type(item.value) is str for item in parsed)
    return [(item.value, dict(item.params)) for item in parsed]


def names(response):
    return {name for name in response.headers if "ratelimit" in name or name == "retry-after"}


@pytest.mark.parametrize("on_route", [True, False])
@pytest.mark.parametrize(("style", "expected"), [("x", X), ("ietf", IETF), ("both", X | IETF), (None, set())])
def test_the_style_chooses_the_headers_and_a_denial_always_says_when_to_retry(
    site, on_route, style, expected
):
    limits = site.start(headers=style)
    site.route("/", limits.limit("1/minute") if on_route else limits.exempt)
    if not on_route:
        behind_middleware(site, 1, headers=style)
    assert [names(site.send()), names(site.send())] == [expected, expected | {"retry-after"}]


def test_the_fields_list_every_limit_on_the_request(site):
    limit = site.start(headers="ietf", algorithm="sliding_window").limit
    site.route("/", limit("1/minute;1000000000000/day"))
    behind_middleware(site, 9, headers="ietf")
    allowed, denied = site.send(), site.send()
    policies = field(allowed, "ratelimit-policy")
    assert [parameters for _, parameters in policies] == [
        {"q": 9, "w": 60},
        {"q": 1, "w": 60},
        {"q": 10**12, "w": 86_400},
    ]
    left = field(denied, "ratelimit")
    assert [name for name, _ in left] == [name for name, _ in policies]
    assert [parameters["r"] for _, parameters in left] == [7, 0, 10**12 - 1]
    wait = int(denied.headers["retry-after"])
    assert left[1] == ("1/minute", {"r": 0, "a": 0, "t": wait, "w": wait})


@pytest.mark.parametrize("name", ['a "b", c;d\\', "ключ\r\n", None])
def test_any_name_makes_a_valid_field_and_no_two_are_alike(site, name):
    limit = site.start(headers="ietf").limit
    site.route("/", limit("2/day"), limit("2/day"))
    behind_middleware(site, 9, name, headers="ietf")
    assert len(dict(field(site.send(), "ratelimit"))) == 3


def test_an_unlimited_tier_is_no_policy(site):
    client = ratelimit.EmbeddedClient(
        {"limiters": {"api": {"limit": "2/day", "tiers": {"top": "unlimited"}}}}
    )
    limit = site.start(headers="ietf").limit
    unlimited = limit(client.keyed("api"), tier="top")
    site.route("/", unlimited)
    site.route("/both", unlimited, limit("2/day"))
    assert names(site.send()) == set()
    assert field(site.send("/both"), "ratelimit-policy") == [("2/day", {"q": 2, "w": 86_400})]
