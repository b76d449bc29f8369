"""What a route's limit means when nothing is chosen: exact in every window, and its app's own."""

import random
import sys
import time
from collections import deque
from types import ModuleType

import django.http
import django.test
import django.urls
import fastapi
import flask
import pytest
from fastapi.testclient import TestClient

from ratelimit import KeyedFixedWindow, KeyedSlidingWindowCounter, MemoryStore
from ratelimit.integrations import django as for_django
from ratelimit.integrations import fastapi as for_fastapi
from ratelimit.integrations.flask import RouteLimits
from tests.support.backends import redis_store
from tests.support.sites import django_project


@pytest.fixture(params=["memory", "redis"])
def store(request, clock):
    if request.param == "memory":
        yield MemoryStore(clock=clock)
    else:
        yield (store := redis_store(request.getfixturevalue("redis_server").url, clock))
        store.close()


def login(limit, app_name="shop", **options):
    app = flask.Flask(app_name)
    app.get("/login")(RouteLimits(app, **options).limit(limit)(lambda: "ok"))
    return lambda: app.test_client().get("/login")


def test_a_caller_within_the_limit_is_never_denied(store, clock):
    get = login("1/minute", store=store)
    for _ in range(100):
        assert get().status_code == 200
        clock.advance(61)


@pytest.mark.parametrize("seed", range(3))
def test_a_call_is_admitted_exactly_if_the_last_window_has_room(store, clock, seed):
    get, chance, recent = login("5/minute", store=store), random.Random(seed), deque()
    for _ in range(150):
        clock.advance(chance.choice([0, 1, 7, 20, 59, 60]))
        while recent and recent[0] <= clock.now() - 60:
            recent.popleft()
        assert (get().status_code == 200) == (len(recent) < 5)
        recent += [clock.now()] * (len(recent) < 5)


def test_a_daily_limit_asks_for_a_day_at_most(store):
    get = login("1/day", store=store)
    assert [get().headers.get("Retry-After") for _ in range(2)] == [None, "86400"]


@pytest.mark.parametrize("seed", range(3))
def test_a_very_large_limit_rounds_by_a_thousandth_and_never_admits_too_much(store, clock, seed):
    limits, chance, taken = RouteLimits(store=store), random.Random(seed), []
    for _ in range(1500):
        clock.advance(chance.choice([0.01, 0.3, 2.5]))
        n, now = chance.randint(1, 40), clock.now()
        surely, possibly = (sum(units for at, units in taken if at > now - span) for span in (1000, 1001))
        result = limits.take("20000 per 1000 seconds", "ann", n)
        assert 20_000 - possibly <= result.remaining + n * result.allowed <= 20_000 - surely
        taken += [(now, n)] * result.allowed
    assert len(taken) < 1500


def test_a_very_large_limit_keeps_a_short_log_and_can_give_back(redis_server, prefix, clock):
    app, store = flask.Flask("shop"), redis_store(redis_server.url, clock, prefix=prefix)

    @app.get("/<int:status>")
    @RouteLimits(app, store=store).limit("20000/hour", count_if=lambda response: response.status_code == 200)
    def view(status):
        clock.advance(0.1)
        if status == 404:
            app.test_client().get("/200")
        return "", status

    left = [app.test_client().get(path).headers["X-RateLimit-Remaining"] for path in ["/404", "/200"] * 50]
    assert left[-1] == "19900"
    assert [redis_server.client.llen(log) for log in redis_server.keys(f"{prefix}*:sl:")] == [1 + 5]
    store.close()


@pytest.mark.parametrize(
    "limit",
    [
        lambda store: "2/minute",
        lambda store: "2/minute;2/hour",
        lambda store: KeyedSlidingWindowCounter(2, 60, store=store, name="counter"),
        lambda store: KeyedFixedWindow(2, 60, store=store, name="window"),
    ],
    ids=["text", "two", "counter", "window"],
)
@pytest.mark.parametrize("header", ["Retry-After", "X-RateLimit-Reset", "RateLimit"])
def test_every_reset_header_of_a_denial_names_a_time_that_works(store, clock, limit, header):
    get = login(limit(store), store=store, headers="both")
    clock.advance(10)
    *_, before, denial = get(), get(), time.time(), get()
    assert denial.status_code == 429
    told = denial.headers[header]
    if header == "RateLimit":
        clock.advance(min(int(item.rpartition(";w=")[2]) for item in told.split(",")))
    else:
        clock.advance(int(told) - before * (header == "X-RateLimit-Reset"))
    assert get().status_code == 200


def test_an_admitted_call_is_told_when_its_limit_is_whole_again():
    before, told, after = time.time(), login("5/hour")().headers["X-RateLimit-Reset"], time.time()
    assert before + 3600 <= int(told) <= after + 3601


def test_flask_apps_count_apart_and_replicas_together(store):
    apps = [login("1/day", name, store=store) for name in ("shop", "blog", "shop")]
    apps += [login("1/day", "shop", store=store, name=name) for name in ("other", "blog")]
    assert [get().status_code for get in apps] == [200, 200, 429, 200, 429]


FASTAPI_APP = """
app = fastapi.FastAPI(**options)
app.get("/login")(RouteLimits(app, store=store).limit("1/day")(lambda: "ok"))
"""


def test_fastapi_apps_count_apart_by_their_package_or_title(clock):
    store = MemoryStore(clock=clock)

    def status(module, **options):
        names = {
            "fastapi": fastapi,
            "RouteLimits": for_fastapi.RouteLimits,
            "store": store,
            "options": options,
        }
        exec(FASTAPI_APP, module := {"__name__": module, **names})
        return TestClient(module["app"]).get("/login").status_code

    assert [status("shop.main"), status("blog.main"), status("shop.main", title="Admin")] == [200] * 3
    assert status("shop.moved") == 429


def test_django_projects_count_apart_by_their_root_urlconf(store, monkeypatch):
    def status(urlconf, **setting):
        monkeypatch.setitem(sys.modules, urlconf, urls := ModuleType(urlconf))
        with django_project(ROOT_URLCONF=urlconf, RATELIMIT={"STORE": store, **setting}):
            view = for_django.RouteLimits().limit("1/day")(lambda request: django.http.HttpResponse())
            urls.urlpatterns = [django.urls.path("login", view)]
            return django.test.Client().get("/login").status_code

    assert [status("shop_urls"), status("blog_urls"), status("shop_urls")] == [200, 200, 429]
    assert [status("shop_urls", NAME="other"), status("blog_urls", NAME="other")] == [200, 429]
