"""What `RouteLimits` does alike in FastAPI, Flask and Django."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import redis
import redis.asyncio
from prometheus_client import CollectorRegistry

import ratelimit
from ratelimit import aio
from ratelimit.metrics import instrument
from ratelimit.middleware import by_header
from ratelimit.redis import RedisStore
from ratelimit_client import AsyncClient, Client
from tests.support.backends import asleep, in_thread
from tests.support.loop import LoopThread
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy
from tests.support.rules import START
from tests.support.server import InProcessServer, settings_of
from tests.support.sites import OTHER_PEER, PEER, DjangoSite, FastAPISite, FlaskSite, still_store, with_wraps
from tests.support.web import FromNow, quota

LIMITERS = {
    "api": {"limit": "2/day", "tiers": {"pro": "4/day"}},
    "jobs": {"algorithm": "concurrency", "limit": 1},
}
SITES = {
    "fastapi": (FastAPISite, True),
    "flask": (FlaskSite, False),
    "django": (DjangoSite, False),
    "django-async": (DjangoSite, True),
    "fastapi-sync": (FastAPISite, False),
    "flask-async": (FlaskSite, True),
}
on_every_view = pytest.mark.parametrize("site", SITES, indirect=True)
on_the_loop = pytest.mark.parametrize("site", ["fastapi", "django-async"], indirect=True)
on_threads = pytest.mark.parametrize("site", ["flask", "django"], indirect=True)


@pytest.fixture(scope="module")
def loop():
    with LoopThread() as loop:
        yield loop


@pytest.fixture(params=list(SITES)[:4])
def site(request, loop):
    kind, async_views = SITES[request.param]
    with ExitStack() as cleanup:
        yield kind(loop, cleanup, async_views=async_views)


@pytest.fixture(scope="module")
def server():
    with InProcessServer(still_store()) as running:
        running.serve(settings_of(LIMITERS).limiters)
        yield running


@pytest.fixture
def on_redis(site, redis_server, prefix):
    def open_store(target=redis_server.url):
        store = RedisStore(target, prefix=prefix, timeout=PATIENCE)
        site.cleanup.callback(site.loop.call, store.aclose)
        return store

    return open_store


@pytest.fixture(params=[ratelimit.EmbeddedClient, aio.EmbeddedClient, Client, AsyncClient])
def client(request, site, server):
    if request.param in (Client, AsyncClient):
        client = site.loop.call(request.param, server.address, timeout=PATIENCE)
    else:
        client = request.param({"limiters": LIMITERS}, store=still_store())
    site.cleanup.callback(site.loop.call, client.close)
    site.loop.call(client.keyed("api").reset_all)
    return client


def embedded():
    return ratelimit.EmbeddedClient({"limiters": LIMITERS}, store=still_store())


def header(name, convert=str):
    return lambda request: convert(request.headers[name])


def failed(response):
    return response.status_code == 401


@on_every_view
def test_each_route_and_address_counts_apart(site):
    limit = site.start(algorithm="fixed_window").limit("2/hour")
    site.route("/", limit)
    site.route("/other", limit)
    site.route("/free")
    end, retry_at = str(START + 3600), FromNow(3600)
    assert [(one.status_code, *quota(one)) for one in (site.send(), site.send(), site.send())] == [
        (200, "2", "1", end, None),
        (200, "2", "0", end, None),
        (429, "2", "0", retry_at, "3600"),
    ]
    assert (site.admitted(peer=OTHER_PEER), site.admitted("/other"), site.admitted("/free")) == (2, 2, 6)


@pytest.mark.parametrize("form", ["one text", "stacked", "two stores", "a decorator between"])
def test_a_denial_by_one_limit_charges_no_other(site, clock, form):
    limit = site.start(store=ratelimit.MemoryStore(clock=clock), algorithm="sliding_window").limit
    if form == "a decorator between" and site.async_views:
        form = "stacked"
    decorators = {
        "one text": [limit("2/minute;5/day")],
        "stacked": [limit("2/minute"), limit("5/day")],
        "two stores": [limit("2/minute"), limit(ratelimit.KeyedSlidingWindow(5, 86_400))],
        "a decorator between": [limit("5/day"), with_wraps, limit("2/minute")],
    }
    site.route("/", *decorators[form])
    admitted = []
    for _ in range(4):
        admitted.append(site.admitted(tries=4))
        clock.advance(61)
    assert admitted == [2, 2, 1, 0]


def test_a_change_of_plan_keeps_the_usage(site):
    site.route("/", site.start().limit(lambda request: request.headers.get("X-Plan")))
    plans = ["2/day", "5/day", "3/day", "unlimited", "0/hour"]
    assert [site.admitted(headers={"X-Plan": plan}) for plan in plans] == [2, 3, 0, 6, 0]
    assert site.admitted() == 6


@on_every_view
def test_any_clients_limiter_works_with_tiers_and_is_reset(site, client):
    limits = site.start()
    site.route("/", limits.limit(client.keyed("api"), tier=lambda request: request.headers.get("X-Plan")))
    assert (site.admitted(tries=3), site.admitted(tries=3, headers={"X-Plan": "pro"})) == (2, 2)
    limits.reset()
    assert site.admitted(tries=3) == 2


def test_a_concurrency_limiter_is_held_while_the_view_runs(site, client):
    site.route("/", site.start().limit(client.keyed("jobs")))
    entered, leave = threading.Event(), threading.Event()
    site.in_view = lambda: (entered.set(), leave.wait(PATIENCE))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(site.send)
        assert entered.wait(PATIENCE)
        second = site.send()
        leave.set()
    assert [one.status_code for one in (first.result(), second, site.send())] == [200, 429, 200]


@pytest.mark.parametrize(
    ("build", "for_another"),
    [
        (ratelimit.KeyedSlidingWindow, 2),
        (aio.KeyedSlidingWindow, 2),
        (ratelimit.SlidingWindow, 0),
        (lambda *rule: instrument(ratelimit.KeyedSlidingWindow(*rule), "api", CollectorRegistry()), 2),
    ],
)
def test_a_library_limiter_works(site, build, for_another):
    site.route("/", site.start().limit(build(2, 86_400)))
    assert (site.admitted(), site.admitted(peer=OTHER_PEER)) == (2, for_another)


@on_the_loop
@pytest.mark.parametrize(
    "kind", ["text", "text on a sync client", "sync limiter", "limiter on a sync client"]
)
def test_the_loop_runs_on_while_redis_is_slow(site, on_redis, redis_server, kind):
    proxy = site.cleanup.enter_context(Proxy(redis_server))
    store = on_redis(redis.Redis.from_url(proxy.url) if "client" in kind else proxy.url)
    limit = "1/day" if "text" in kind else ratelimit.KeyedSlidingWindow(1, 86_400, store=store, name="api")
    site.route("/", site.start(store=store, algorithm="sliding_window").limit(limit))
    proxy.go_silent()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(site.send)
        eventually(lambda: proxy.requests)
        try:
            site.loop.submit(asyncio.sleep, 0).result(PATIENCE / 4)
        finally:
            proxy.resume()
    assert (quota(slow.result())[:2], site.send().status_code) == (("1", "0"), 429)


@on_threads
def test_what_only_async_code_can_use_is_refused_on_a_sync_view(site, redis_server):
    async def key(request):
        return "a"

    store = RedisStore(redis.asyncio.Redis.from_url(redis_server.url))
    limit = site.start().limit
    for build in (
        lambda: limit("1/day", key=key),
        lambda: limit(aio.KeyedSlidingWindow(1, 60, store=store, name="api")),
        lambda: limit(SimpleNamespace(take=key)),
        lambda: site.start(store=store).limit("1/day"),
    ):
        with pytest.raises(ValueError, match="async"):
            site.route("/", build())


@on_the_loop
def test_functions_may_be_async(site):
    def giving(value):
        return lambda _: asyncio.sleep(0, value)

    async def key(request):
        return "everyone"

    site.route("/", site.start().limit(giving("4/day"), key=key, cost=giving(2), count_if=giving(True)))
    assert (site.admitted(), site.admitted(peer=OTHER_PEER)) == (2, 0)


def test_cost_methods_scope_and_skip(site):
    limit = site.start().limit
    site.route("/cost", limit("5/day", cost=header("X-Cost", int)))
    site.route("/post", limit("1/day", methods=["post"]))
    site.route("/get", limit("1/day", methods=["GET"]))
    site.route("/skip", limit("1/day", skip=lambda request: "X-Staff" in request.headers))
    for url in ("/a", "/b"):
        site.route(url, limit("2/day", scope="shared"))
    assert [site.admitted("/cost", headers={"X-Cost": n}) for n in ("9", "-1", "2", "1", "0")] == [
        0,
        0,
        2,
        1,
        6,
    ]
    assert (site.admitted("/post"), site.admitted("/post", "POST")) == (6, 1)
    assert (site.admitted("/get", "HEAD"), site.admitted("/get")) == (1, 0)
    assert (site.admitted("/skip", headers={"X-Staff": "1"}), site.admitted("/skip")) == (6, 1)
    assert (site.admitted("/a"), site.admitted("/b")) == (2, 0)


def test_the_default_is_for_routes_without_a_limit_or_an_exemption(site):
    limits = site.start(default="2/day")
    routes = {"/a": [], "/b": [], "/own": [limits.limit("3/day")], "/exempt": [limits.exempt]}
    for url, decorators in routes.items():
        site.route(url, *decorators)
    assert [site.admitted(url) for url in routes] == [2, 2, 3, 6]
    assert {site.send("/nowhere").status_code for _ in range(3)} == {404}


@pytest.mark.parametrize("site", ["fastapi", "flask", "django"], indirect=True)
def test_a_mistake_is_refused_where_it_is_written(site):
    limit, api = site.start().limit, embedded().keyed("api")
    for given, options, message in [
        ("5/fortnight", {}, "fortnight"),
        ("", {}, "limit"),
        (5, {}, "text, a limiter or a function"),
        (lambda: "5/day", {}, "one argument"),
        ("5/day", {"key": "ip"}, "key must be a function"),
        ("5/day", {"key": by_header}, "called with its arguments"),
        ("5/day", {"methods": ["PSOT"]}, "PSOT"),
        ("5/day", {"cost": -1}, "negative"),
        ("5/day", {"algorithm": "magic"}, "magic"),
        ("5/day", {"tier": "pro"}, "tier needs"),
        (api, {"tier": "por"}, "no tier"),
        (embedded().keyed("apj"), {}, "apj"),
    ]:
        with pytest.raises((ValueError, ratelimit.RateLimitError), match=message):
            limit(given, **options)
    for options in ({"default": "many"}, {"headers": "X"}, {"fail": "shut"}, {"defualt": "1/day"}):
        with pytest.raises((ValueError, TypeError), match=r"many|headers|fail|defualt"):
            site.start(**options)


@pytest.mark.parametrize("where", ["memory", "redis", "remote"])
def test_of_ten_parallel_wrong_guesses_exactly_three_reach_the_view(site, on_redis, server, where):
    limit = "3/day"
    if where == "remote":
        limit = site.cleanup.enter_context(Client(server.address, timeout=PATIENCE)).keyed("api")
        limit.reset_all()
    room = 2 if where == "remote" else 3
    limits = site.start(store=on_redis() if where == "redis" else still_store(), algorithm="sliding_window")
    site.route("/", limits.limit(limit, count_if=failed))
    assert [quota(site.send())[1] for _ in range(4)] == [str(room)] * 4

    inside, leave = [], threading.Event()
    site.in_view = lambda: (inside.append(1), leave.wait(PATIENCE))
    with ThreadPoolExecutor(10) as pool:
        guesses = [pool.submit(site.send, "/?status=401") for _ in range(10)]
        eventually(lambda: sum(guess.done() for guess in guesses) + len(inside) == 10)
        leave.set()
    answers = sorted((guess.result().status_code, quota(guess.result())[3]) for guess in guesses)
    assert answers == [(401, None)] * room + [(429, "1")] * (10 - room)
    assert int(quota(site.send())[3]) > 40_000


def test_a_request_counts_if_count_if_fails(site):
    site.route("/", site.start().limit("2/day", count_if=lambda response: 1 / 0))
    assert site.admitted() == 2


def test_a_request_that_fails_at_a_later_limit_is_not_charged_to_an_earlier_one(site):
    limit = site.start().limit
    site.route("/", limit(embedded().keyed("api"), tier=header("X-Plan")), limit("2/day"))
    assert {site.send(headers={"X-Plan": "unknown"}).status_code for _ in range(3)} == {500}
    assert site.admitted(headers={"X-Plan": "pro"}) == 2


def test_a_denial_is_customised_in_the_frameworks_way_and_keeps_its_headers(site):
    site.route("/", site.start(algorithm="sliding_window").limit("1/minute"))
    site.on_denial(lambda error: f"{error.result.denied_by} {error.result.retry_after:.0f}")
    _, denied = site.send(), site.send()
    assert (denied.status_code, denied.text, quota(denied)[3]) == (503, "('1/minute',) 60", "60")


def test_one_switch_turns_every_limit_off(site):
    limits = site.start(default="1/day")
    site.route("/", limits.limit("1/day"))
    site.route("/default")
    limits.enabled = False
    assert (
        site.admitted(),
        site.admitted("/default"),
        site.loop.call(limits.take, "0/day", "a").allowed,
    ) == (
        6,
        6,
        True,
    )
    limits.enabled = True
    assert (site.admitted(), site.admitted("/default")) == (1, 1)


@pytest.mark.parametrize("where", ["memory", "redis"])
def test_reset_forgets_all_that_it_has_used_and_nothing_else(site, on_redis, where):
    store = on_redis() if where == "redis" else still_store()
    chosen, taken, other = (ratelimit.KeyedSlidingWindow(1, 3600, store=store, name=name) for name in "abc")
    limits = site.start(store=store, default="1/day", algorithm="sliding_window")
    site.route("/default")
    site.route("/text", limits.limit("1/day", count_if=lambda _: True))
    site.route("/chosen", limits.limit(lambda _: chosen))
    assert other.take(PEER)
    for _ in range(2):
        assert [site.admitted(url, tries=2) for url in ("/default", "/text", "/chosen")] == [1, 1, 1]
        for limit in (taken, "1/day"):
            assert [site.loop.call(limits.take, limit, "a").allowed for _ in range(2)] == [True, False]
        limits.reset()
    assert not other.take(PEER)


def test_no_key_gives_an_error_or_escapes_the_limit(site, on_redis):
    limit = site.start(store=on_redis(), algorithm="sliding_window").limit
    missing = [header("X-Absent"), *(lambda _, key=key: key for key in (None, "", 1.5)), lambda _: object()]
    odd = ["k" * 100_000, "ключ", "\ud800", "a\r\n{b}*\0", b"\xff", 0]
    for index, key in enumerate([*missing, *(lambda _, key=key: key for key in odd)]):
        site.route(f"/{index}", limit("1/day", key=key))
    counts = [
        (site.admitted(f"/{index}", tries=2), site.admitted(f"/{index}", tries=1, peer=OTHER_PEER))
        for index in range(len(missing + odd))
    ]
    assert counts == [(1, 1)] * len(missing) + [(1, 0)] * len(odd)


@pytest.mark.parametrize("key", [by_header("X-Key"), header("X-Key")])
def test_a_key_that_spells_an_address_does_not_spend_its_budget(site, key):
    site.route("/", site.start().limit("1/day", key=key))
    assert [site.admitted(headers=sent) for sent in ({"X-Key": PEER}, {"X-Key": "b"}, {})] == [1, 1, 1]


@pytest.mark.parametrize("count_if", [None, lambda _: True])
@pytest.mark.parametrize(("fail", "admitted"), [("open", 3), ("closed", 0), ("local", 2)])
def test_while_redis_is_down_the_policy_answers(site, fail, admitted, count_if):
    address = site.cleanup.enter_context(refusing_address())
    limits = site.start(store=f"redis://{address}/0", fail=fail, algorithm="sliding_window")
    site.route("/", limits.limit("2/day", count_if=count_if))
    assert (site.admitted(tries=3), quota(site.send())[0]) == (admitted, None)


def test_importing_the_package_loads_no_framework():
    code = "import sys, ratelimit.middleware, ratelimit.integrations; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"fastapi", "starlette", "flask", "werkzeug", "django", "rest_framework"} & set(loaded.split())


def test_a_request_waits_for_room(site, clock):
    site.route("/", site.start(store=ratelimit.MemoryStore(clock=clock)).limit("1/minute", wait=90))
    site.send()
    held = in_thread(site.send)
    asleep(1)
    clock.advance(60)
    assert held.result(PATIENCE).status_code == 200


def test_a_request_that_cannot_fit_within_its_wait_is_denied(site):
    site.route("/", site.start().limit("1/day", wait=90))
    assert site.admitted(tries=2) == 1


def test_a_servers_limit_on_concurrency_causes_no_error_there(site):
    def errors():
        return sum(n for name, n in server.samples().items() if "call_errors" in str(name))

    with (
        InProcessServer(ratelimit.MemoryStore()) as server,
        Client(server.address, timeout=PATIENCE) as client,
    ):
        server.serve(settings_of({"slots": {"algorithm": "concurrency", "limit": 1}}).limiters)
        site.route("/", site.start().limit(client.keyed("slots")))
        assert (site.admitted(tries=10), errors()) == (10, 0)
        with pytest.raises(ratelimit.InvalidRequestError):
            client.keyed("slots").take("ann")
        assert errors() == 1


def test_a_route_follows_a_reload_that_makes_its_limit_one_on_concurrency(site):
    with (
        InProcessServer(ratelimit.MemoryStore()) as server,
        Client(server.address, timeout=PATIENCE) as client,
    ):
        site.route("/", site.start().limit(client.keyed("api")))
        for limit in ("9/day", {"algorithm": "concurrency", "limit": 1}):
            server.serve(settings_of({"api": limit}).limiters)
            assert site.admitted(tries=3) == 3
