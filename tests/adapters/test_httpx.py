"""The httpx transports, sync and async, against a real HTTP server on loopback."""

import asyncio
import gc
import gzip
import inspect
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import ratelimit
from ratelimit import EmbeddedClient, ExceedsLimitError, ManualClock, MemoryStore, WaitTimeoutError, aio
from ratelimit.integrations.httpx import AsyncRateLimitTransport, RateLimitTransport
from ratelimit_client import AsyncClient, Client
from tests.support.backends import asleep
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.server import InProcessServer, settings_of

HOST = "127.0.0.1"
LIMITERS = {
    "rpm": "10/hour",
    "tpm": {"limit": "1000/hour", "tiers": {"pro": "5000/hour"}},
    "inflight": {"algorithm": "concurrency", "limit": 2},
}
BUDGET = tuple(LIMITERS)


class Provider(BaseHTTPRequestHandler):
    """The query gives the status and the headers of the reply, and the path what goes wrong with it."""

    def do_GET(self):
        url = httpx.URL(self.path)
        headers, body = dict(url.params), json.dumps({"used": 40}).encode()
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(url.path)
        if url.path == "/silent":
            self.server.go_on.wait(PATIENCE)
        if url.path in ("/silent", "/hang-up"):
            return
        if url.path == "/gzip":
            body, headers["content-encoding"] = gzip.compress(body), "gzip"
        self.send_response_only(int(headers.pop("status", 200)))
        for header in {**headers, "content-length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:5])
        if url.path == "/slow":
            self.server.go_on.wait(PATIENCE)
        if url.path != "/cut":
            self.wfile.write(body[5:])

    def do_POST(self):
        self.do_GET()

    def do_CONNECT(self):
        self.send_response_only(403)
        self.end_headers()


@pytest.fixture
def provider():
    with ThreadingHTTPServer((HOST, 0), Provider) as server:
        server.seen, server.go_on, server.url = [], threading.Event(), f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.go_on.set()
        server.shutdown()


class Caller:
    """A user of one transport. `other` is another worker on the same store."""

    def __init__(self, is_async, limits, other, loop, url):
        self.is_async, self.limits, self.other, self.loop, self.url = is_async, limits, other, loop, url
        self.http = None

    def run(self, function, *args, **kwargs):
        if inspect.iscoroutinefunction(function):
            return self.loop.call(function, *args, **kwargs)
        return function(*args, **kwargs)

    def connect(self, *names, limiter=None, **options):
        cover, client = (
            (AsyncRateLimitTransport, httpx.AsyncClient)
            if self.is_async
            else (RateLimitTransport, httpx.Client)
        )
        transport = cover(limiter or self.limits.keyed(*names), **{"wait": 0} | options)
        self.http = client(transport=transport, base_url=self.url, timeout=PATIENCE)

    def get(self, path="/", **reply):
        return self.run(self.http.get, path, params={k.replace("_", "-"): v for k, v in reply.items()})

    def stream(self, path="/"):
        return self.run(self.http.send, self.http.build_request("GET", path), stream=True)

    def read(self, response):
        return self.run(response.aread if self.is_async else response.read)

    def close(self, thing):
        self.run(thing.aclose if self.is_async else thing.close)

    def used(self, key=HOST):
        return tuple(self.other.inspect(name, key).used for name in BUDGET)

    def blocked_for(self):
        return self.other.inspect("rpm", HOST).blocked_for


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def caller(is_async, clock, loop, provider):
    config, store = {"limiters": LIMITERS}, MemoryStore(clock=clock)
    limits = (aio.EmbeddedClient if is_async else EmbeddedClient)(config, store=store)
    caller = Caller(is_async, limits, EmbeddedClient(config, store=store), loop, provider.url)
    yield caller
    if caller.http:
        caller.close(caller.http)


@pytest.fixture
def on_redis(is_async, redis_server, prefix, loop, provider):
    config = {"limiters": LIMITERS, "store": redis_server.url, "store_prefix": prefix, "store_timeout": "20s"}
    with EmbeddedClient(config) as other:
        limits = (aio.EmbeddedClient if is_async else EmbeddedClient)(config)
        caller = Caller(is_async, limits, other, loop, provider.url)
        yield caller
        caller.close(caller.http)
        caller.run(limits.close)


@pytest.fixture
def remote(is_async, clock, loop, provider):
    with (
        InProcessServer(MemoryStore(clock=clock)) as server,
        Client(server.address, timeout=PATIENCE) as other,
    ):
        server.serve(settings_of(LIMITERS).limiters)
        limits = (AsyncClient if is_async else Client)(server.address, timeout=PATIENCE)
        caller = Caller(is_async, limits, other, loop, provider.url)
        caller.server = server
        yield caller
        caller.close(caller.http)
        caller.run(limits.close)


only_async = pytest.mark.parametrize("is_async", [True])


def usage(response):
    return {"tpm": response.json()["used"]}


def test_a_request_without_room_is_neither_sent_nor_charged(caller, provider):
    caller.connect("rpm", cost=6)
    assert caller.get().json() == {"used": 40}
    with pytest.raises(WaitTimeoutError):
        caller.get()
    assert (provider.seen, caller.used()) == (["/"], (6, 0, 0))


def test_a_cost_that_can_never_fit_is_refused(caller):
    caller.connect(*BUDGET, cost={"tpm": 1001}, wait=60)
    with pytest.raises(ExceedsLimitError):
        caller.get()
    assert caller.used() == (0, 0, 0)


def test_key_and_cost_can_be_functions_and_a_cost_of_0_is_free(caller):
    caller.connect(
        "rpm", key=lambda request: request.url.path, cost=lambda request: len(request.url.path) - 1
    )
    caller.get("/abc")
    caller.get("/")
    assert (caller.used("/abc"), caller.used("/")) == ((3, 0, 0), (0, 0, 0))


def test_a_redirect_is_charged_and_its_body_can_be_read_for_a_cost(caller):
    caller.connect("rpm", cost=lambda request: len(request.content))
    caller.run(caller.http.post, "/?status=307&location=/there", content=b"abc", follow_redirects=True)
    assert caller.used() == (6, 0, 0)


@pytest.mark.parametrize("group", [False, True])
def test_the_librarys_limiters_serve_too(caller, clock, group):
    library = aio if caller.is_async else ratelimit
    store = MemoryStore(clock=clock)
    limiter = library.KeyedTokenBucket(1, 5, per=3600, store=store)
    if group:
        limiter = library.KeyedMulti(limiter, library.KeyedFixedWindow(9, 3600, store=store))
    caller.connect(limiter=limiter, cost=2, remaining_header=None if group else "left")
    caller.get(left=1)
    assert caller.run(limiter.check, HOST).remaining == (3 if group else 1)
    caller.get(status=429, retry_after=7) if group else caller.run(limiter.block, HOST, 7)
    assert caller.run(limiter.check, HOST).reason == "blocked"


def test_a_higher_priority_is_sent_first(caller, provider):
    caller.connect(
        "inflight", cost=2, priority=lambda request: int(request.url.path == "/urgent"), wait=PATIENCE
    )
    first = caller.stream()
    with ThreadPoolExecutor() as threads:
        for count, path in enumerate(["/batch", "/urgent"], 1):
            threads.submit(caller.get, path)
            asleep(count)
        caller.close(first)
    assert provider.seen == ["/", "/urgent", "/batch"]


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        ({"retry_after": "30"}, 30),
        ({"retry_after": "30", "status": 503}, 30),
        ({"retry_after": "1.5"}, 1.5),
        ({"retry_after": "9" * 5000}, 300),
        ({"retry_after": "Sun, 06 Nov 1994 08:49:37 GMT", "date": "Sun, 06 Nov 1994 08:49:00 GMT"}, 37),
        ({"retry_after": "Sunday, 06-Nov-94 08:49:37 GMT", "date": "Sun Nov  6 08:49:00 1994"}, 37),
        ({"retry_after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        ({"retry_after": "30", "status": 200}, 0),
        ({"retry_after": "30", "status": 500}, 0),
        ({}, 0),
        *(({"retry_after": bad}, 0) for bad in ("0", "", "-5", "nan", "inf", "1e3", "²", "5, 6", "soon")),
        ({"retry_after": "Sun, 06 Nov 99999999999999999999 08:49:37 GMT"}, 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_retry_after_blocks_the_key_and_nothing_is_sent_again(caller, provider, caplog, reply, seconds):
    caller.connect("rpm")
    response = caller.get(**(reply := {"status": 429} | reply))
    assert (response.status_code, response.json()) == (reply["status"], {"used": 40})
    assert (caller.blocked_for(), provider.seen, caplog.messages) == (seconds, ["/"], [])


def test_a_date_counts_from_our_clock_if_the_response_has_no_date(caller):
    caller.connect("rpm", max_block=9000)
    caller.get(status=429, retry_after=formatdate(time.time() + 1000, usegmt=True), date="today")
    assert 1000 - PATIENCE < caller.blocked_for() <= 1000


def test_a_block_holds_requests_back_until_it_ends(caller, clock):
    caller.connect(*BUDGET, max_block=5)
    caller.get(status=429, retry_after=30)
    with pytest.raises(WaitTimeoutError):
        caller.get()
    clock.advance(5)
    assert caller.get().status_code == 200


@pytest.mark.parametrize("names", [("rpm",), BUDGET])
def test_a_429_blocks_the_key_for_another_worker_on_redis(on_redis, provider, names):
    on_redis.connect(*names)
    assert on_redis.get(status=429, retry_after=200).status_code == 429
    transport = RateLimitTransport(on_redis.other.keyed(*names))
    with httpx.Client(transport=transport) as http, pytest.raises(WaitTimeoutError):
        http.get(provider.url)
    assert provider.seen == ["/"]
    assert 200 - PATIENCE < on_redis.blocked_for() <= 200


@only_async
@pytest.mark.parametrize("closing", ["aclose", "__aexit__"])
def test_a_cancelled_request_has_blocked_and_freed_its_slot_once_the_client_closes(on_redis, loop, closing):
    def cancel_until_done(task):
        if task.cancel():
            task.get_loop().call_soon(cancel_until_done, task)

    def busy(request):
        cancel_until_done(asyncio.current_task())
        return httpx.Response(429, headers={"retry-after": "200"})

    async def request_then_close():
        await asyncio.wait([task := asyncio.create_task(on_redis.http.get("/"))])
        await getattr(on_redis.http, closing)()
        # The loop stands still during these calls, so nothing can finish late.
        blocked = [on_redis.other.inspect(name, HOST).blocked_for > 0 for name in BUDGET]
        return task.cancelled(), blocked, on_redis.used()[2]

    on_redis.connect(*BUDGET, transport=httpx.MockTransport(busy))
    assert loop.call(request_then_close) == (True, [True] * 3, 0)


def test_a_cost_of_0_is_neither_blocked_nor_settled(caller):
    caller.connect(*BUDGET, cost={"tpm": 0}, settle=usage)
    caller.get(status=429, retry_after=30)
    caller.close(caller.http)
    caller.connect(*BUDGET, cost=0, settle=usage)
    assert (caller.get().status_code, caller.used()) == (200, (1, 0, 0))


@pytest.mark.parametrize(("left", "used"), [("3", 7), ("0", 10), ("500", 1), ("-1", 1), ("3.5", 1), ("x", 1)])
def test_a_reported_balance_only_ever_lowers_ours(caller, caplog, left, used):
    caller.connect("rpm", remaining_header="Left")
    caller.get(left=left)
    assert (caller.used(), caplog.messages) == ((used, 0, 0), [])


def test_a_refund_does_not_undo_the_reported_balance(caller):
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=usage, remaining_header={"tpm": "left"})
    caller.get(left=100)
    assert caller.used() == (1, 900, 0)


def test_a_tier_applies_to_the_limits_that_have_it(caller, caplog):
    caller.connect(
        *BUDGET, cost={"tpm": 2000}, tier="pro", remaining_header={"rpm": "calls", "tpm": "tokens"}
    )
    caller.get(calls=4, tokens=2500)
    assert (caller.used()[0], caller.other.inspect("tpm", HOST, tier="pro").remaining) == (6, 2500)
    assert not caplog.messages


@pytest.mark.parametrize("path", ["/", "/gzip"])
def test_an_estimate_is_settled_from_the_body(caller, path):
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=usage)
    assert caller.get(path).json() == {"used": 40}
    assert caller.used() == (1, 40, 0)


def test_a_stream_is_not_held_back_and_keeps_its_slot_until_it_ends(caller, provider):
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=usage)
    response = caller.stream("/slow")
    assert caller.used() == (1, 300, 1)
    provider.go_on.set()
    assert caller.read(response) == b'{"used": 40}'
    assert caller.used() == (1, 40, 0)


def test_an_unread_response_is_settled_once_with_an_empty_body(caller):
    bodies = []
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=lambda response: bodies.append(response.content))
    caller.close(response := caller.stream())
    caller.close(response.stream)
    assert (bodies, caller.used()) == ([b""], (1, 300, 0))


def test_a_response_that_was_read_already_is_settled(caller):
    mock = httpx.MockTransport(lambda _: httpx.Response(200, json={"used": 7}))
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=usage, transport=mock)
    assert (caller.get().json(), caller.used()) == ({"used": 7}, (1, 7, 0))


def test_a_slot_is_renewed_while_the_body_is_open(caller, clock):
    caller.connect("inflight", ttl=0.03)
    renewals, renew = [], caller.limits._engine.renew

    async def counted(*args):
        renewals.append(expires := await renew(*args))
        return expires

    caller.limits._engine.renew = counted
    response = caller.stream()
    for _ in range(3):
        clock.advance(0.02)
        eventually(lambda enough=len(renewals) + 2: len(renewals) >= enough)  # noqa: B008
    assert caller.used() == (0, 0, 1)
    caller.close(response)
    assert caller.used() == (0, 0, 0)


def test_a_dropped_response_frees_its_slot(caller):
    caller.connect(*BUDGET, ttl=0.03)
    caller.stream()
    eventually(lambda: (gc.collect(), caller.used())[1] == (1, 1, 0), pause=0.02)


@pytest.mark.parametrize("path", ["/hang-up", "/cut"])
def test_a_failed_request_keeps_its_estimate_and_frees_its_slot(caller, path):
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=usage)
    with pytest.raises(httpx.RemoteProtocolError):
        caller.read(caller.stream(path))
    assert caller.used() == (1, 300, 0)


def test_a_request_that_could_not_connect_is_given_back(caller):
    caller.connect(*BUDGET, cost={"tpm": 300})
    with pytest.raises(httpx.ConnectError):
        caller.get(f"http://{HOST}:{free_port()}")
    assert caller.used() == (0, 0, 0)


def test_a_plain_take_is_given_back_too_and_a_users_trace_still_hears(caller):
    events = []

    async def trace_async(event, details):
        events.append(event)

    trace = trace_async if caller.is_async else lambda event, details: events.append(event)
    caller.connect("rpm")
    with pytest.raises(httpx.ConnectError):
        caller.run(caller.http.get, f"http://{HOST}:{free_port()}", extensions={"trace": trace})
    assert caller.used() == (0, 0, 0)
    assert events == ["connection.connect_tcp.started", "connection.connect_tcp.failed"]


class Wrapper(httpx.AsyncBaseTransport):
    def __init__(self, inner):
        self.handle_async_request, self.aclose = inner.handle_async_request, inner.aclose


@only_async
@pytest.mark.parametrize("wrap", [lambda inner: inner, Wrapper], ids=["standard", "wrapped"])
@pytest.mark.parametrize("names", [("tpm",), ("rpm", "tpm")])
def test_of_cancelled_requests_only_those_that_were_sent_stay_charged(remote, provider, loop, names, wrap):
    pool = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=2))
    remote.connect(*names, cost={"tpm": 5}, wait=PATIENCE, transport=wrap(pool))

    async def cancel_in_the_pool():
        tasks = [asyncio.create_task(remote.http.get("/silent")) for _ in range(8)]
        await asyncio.to_thread(eventually, lambda: len(provider.seen) == 2 and remote.used()[1] == 40)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    loop.call(cancel_in_the_pool)
    eventually(lambda: remote.used()[1] == 10)
    assert len(provider.seen) == 2


@only_async
def test_a_request_that_is_cancelled_while_it_connects_is_given_back(caller, loop):
    async def trace(event, details):
        if event == "connection.connect_tcp.started":
            asyncio.current_task().cancel()

    async def cancelled():
        await asyncio.wait([task := asyncio.create_task(caller.http.get("/", extensions={"trace": trace}))])
        return task.cancelled()

    caller.connect("rpm")
    assert loop.call(cancelled)
    assert caller.used() == (0, 0, 0)


def test_a_request_that_fails_in_a_transport_that_tells_nothing_stays_charged(caller):
    caller.connect("rpm", transport=httpx.MockTransport(lambda request: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        caller.get()
    assert caller.used() == (1, 0, 0)


@pytest.mark.parametrize("outer", ["named", "reserved", "in code", "in two stores"])
def test_stacked_transports_give_the_outer_limit_back_when_the_inner_refuses(caller, provider, outer):
    library = aio if caller.is_async else ratelimit
    bucket, window = library.KeyedTokenBucket(1, 10, per=3600), library.KeyedSlidingWindow(10, 3600)
    limiter = {
        "named": caller.limits.keyed("rpm"),
        "reserved": caller.limits.keyed("rpm", "tpm"),
        "in code": bucket,
        "in two stores": library.KeyedMulti(bucket, window),
    }[outer]
    cover = AsyncRateLimitTransport if caller.is_async else RateLimitTransport
    caller.connect(limiter=limiter, transport=cover(library.KeyedTokenBucket(1, 1, per=3600), wait=0))
    caller.get()
    for _ in range(3):
        with pytest.raises(WaitTimeoutError):
            caller.get()
    assert (caller.run(limiter.check, HOST).remaining, provider.seen) == (9, ["/"])


def test_a_group_in_two_stores_is_charged_all_or_nothing(caller):
    library = aio if caller.is_async else ratelimit
    wide, narrow = (library.KeyedTokenBucket(1, burst, per=3600) for burst in (10, 1))
    caller.connect(limiter=library.KeyedMulti(wide, narrow))
    caller.get()
    with pytest.raises(WaitTimeoutError):
        caller.get()
    assert caller.run(wide.check, HOST).remaining == 9


def test_a_request_whose_tunnel_was_refused_is_given_back(caller, provider):
    wrapped = (httpx.AsyncHTTPTransport if caller.is_async else httpx.HTTPTransport)(proxy=provider.url)
    caller.connect(*BUDGET, cost={"tpm": 300}, transport=wrapped)
    with pytest.raises(httpx.ProxyError):
        caller.get(provider.url.replace("http", "https"))
    assert caller.used() == (0, 0, 0)


@only_async
def test_a_cancelled_read_frees_its_slot(caller, loop):
    caller.connect(*BUDGET)
    response = caller.stream("/slow")
    with pytest.raises(TimeoutError):
        loop.call(asyncio.wait_for, response.aread(), 0.01)
    assert caller.used() == (1, 1, 0)


@pytest.mark.parametrize("is_async", [False])
def test_an_interrupted_read_frees_its_slot(caller):
    def body():
        yield b"{"
        raise KeyboardInterrupt

    caller.connect(*BUDGET, transport=httpx.MockTransport(lambda _: httpx.Response(200, content=body())))
    response = caller.stream()
    with pytest.raises(KeyboardInterrupt):
        response.read()
    assert caller.used() == (1, 1, 0)


@only_async
@pytest.mark.parametrize("path", ["/silent", "/slow"])
def test_a_cancelled_request_frees_its_slot(remote, provider, loop, path):
    remote.connect(*BUDGET, cost={"tpm": 300})

    async def cancel_again_and_again():
        task = asyncio.create_task(remote.http.get(path))
        await asyncio.to_thread(eventually, lambda: provider.seen)
        while task.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0)
        return task.cancelled()

    assert loop.call(cancel_again_and_again)
    eventually(lambda: remote.used() == (1, 300, 0))


@pytest.mark.parametrize("settle", [lambda _: 1 / 0, lambda _: {"typo": 1}, lambda _: {"tpm": -1}, str])
def test_a_bad_settle_function_costs_no_response_and_is_logged_once(caller, caplog, settle):
    caller.connect(*BUDGET, cost={"tpm": 300}, settle=settle)
    assert [caller.get().json() for _ in range(2)] == [{"used": 40}] * 2
    assert caller.used() == (2, 600, 0)
    assert caplog.messages == ["could not get the real costs from the settle function"]


def test_a_server_that_goes_away_costs_no_response(remote, caplog):
    def stop_then_send(request):
        remote.server.stop()
        return httpx.Response(429, headers={"retry-after": "5", "left": "0"}, json={"used": 7})

    remote.connect(
        *BUDGET, settle=usage, remaining_header={"rpm": "left"}, transport=httpx.MockTransport(stop_then_send)
    )
    assert remote.get().json() == {"used": 7}
    assert {"could not block a key after Retry-After", "could not lower a balance to left"} <= {
        *caplog.messages
    }


def test_a_budget_works_through_a_server(remote):
    remote.connect(*BUDGET, cost={"tpm": 300}, settle=usage, remaining_header={"rpm": "left"})
    remote.get(left=5)
    assert remote.used() == (5, 40, 0)
    remote.get(status=429, retry_after=30)
    assert remote.blocked_for() == 30


def test_concurrent_requests_stay_within_the_slots(remote, provider):
    remote.connect("inflight", wait=PATIENCE)
    with ThreadPoolExecutor(6) as threads:
        responses = threads.map(remote.get, ["/slow"] * 6)
        eventually(lambda: len(provider.seen) >= 2)
        assert (remote.used(), len(provider.seen)) == ((0, 0, 2), 2)
        provider.go_on.set()
        assert [response.status_code for response in responses] == [200] * 6
    assert remote.used() == (0, 0, 0)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"cost": {"typo": 1}}, "names 'typo', but the limits are rpm, tpm, inflight"),
        ({"cost": -1}, "0 or more"),
        ({"priority": "high"}, "priority must be"),
        ({"wait": None}, "wait must be seconds"),
        ({"max_block": -1}, "max_block must not be negative"),
        ({"ttl": 0}, "ttl must be positive"),
        ({"settle": asyncio.sleep}, "must not be async"),
        ({"remaining_header": "left"}, "must map a limit's name"),
        ({"remaining_header": {"rpm": 5}}, "a header's name"),
        ({"transport": httpx.HTTPTransport}, "needs a transport"),
        ({"limiter": aio.KeyedTokenBucket(1, 1)}, "needs a sync limiter"),
        ({"limiter": ratelimit.TokenBucket(1, 1)}, "needs a keyed limiter"),
        ({"limiter": ratelimit.KeyedTokenBucket(1, 1), "tier": "pro"}, "tier needs a limiter from a client"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(options, problem):
    limits = EmbeddedClient({"limiters": LIMITERS}, clock=ManualClock(0))
    with pytest.raises(ValueError, match=problem):
        RateLimitTransport(**{"limiter": limits.keyed(*BUDGET)} | options)


def test_importing_loads_no_http_package():
    code = "import sys, ratelimit.integrations.httpx; print({'httpx', 'httpx2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_limiter_of_the_library_is_settled_too(caller, clock):
    library = aio if caller.is_async else ratelimit
    limiter = library.KeyedSlidingWindow(100, 3600, store=MemoryStore(clock=clock), name="tpm")
    caller.connect(limiter=limiter, cost=5, settle=usage)
    caller.get()
    assert caller.run(limiter.check, HOST).remaining == 60


def test_requests_whose_key_function_raises_share_a_budget(caller):
    caller.connect("rpm", key=lambda request: request.headers["account"], cost=6)
    assert caller.get().status_code == 200
    with pytest.raises(WaitTimeoutError):
        caller.get()


@pytest.mark.parametrize("cost", [1, {"rpm": 0}])
def test_a_groups_tier_lowers_each_limit_without_an_error_on_the_server(remote, cost):
    remote.connect("rpm", "tpm", cost=cost, tier="pro", remaining_header={"rpm": "requests", "tpm": "tokens"})
    remote.get(requests=3, tokens=2000)
    assert remote.other.keyed("rpm").check(HOST).remaining == 3
    assert remote.other.keyed("tpm").check(HOST, tier="pro").remaining == 2000
    assert not [sample for sample in remote.server.samples() if "call_errors" in str(sample)]
