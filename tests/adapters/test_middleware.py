"""The rules that ASGI and WSGI share, on both, and then what only ASGI has."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import httpx
import pytest
from prometheus_client import CollectorRegistry

import ratelimit
from ratelimit import MemoryStore, aio
from ratelimit.metrics import instrument
from ratelimit.middleware import ASGIMiddleware, WSGIMiddleware, by_header
from ratelimit_client import AsyncClient, Client
from tests.support.backends import asleep, in_thread
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import START
from tests.support.server import InProcessServer
from tests.support.web import FromNow, call_asgi, quota

HOUR = 3600


def wsgi_app(environ, start_response):
    own = [("X-RateLimit-Limit", "77")] if environ["PATH_INFO"] == "/own" else []
    start_response("200 OK", own)
    return [b"ok"]


async def asgi_app(scope, receive, send):
    own = [(b"x-ratelimit-limit", b"77")] if scope["path"] == "/own" else []
    await send({"type": "http.response.start", "status": 200, "headers": own})
    await send({"type": "http.response.body", "body": b"ok"})


def scope_of(path="/", method="GET", headers=(), root=""):
    lines = [(name.encode(), value.encode("latin-1")) for name, value in dict(headers).items()]
    return {"type": "http", "method": method, "path": root + path, "root_path": root, "headers": lines}


class Site:
    """Calls a middleware with no HTTP client between, since one would tidy up paths and headers."""

    def __init__(self, kind, clock, loop):
        self.is_asgi, self.clock, self.loop = kind == "asgi", clock, loop
        self.library = aio if self.is_asgi else ratelimit

    def limiter(self, limit, seconds=HOUR, algorithm="KeyedSlidingWindow"):
        return getattr(self.library, algorithm)(limit, seconds, store=MemoryStore(clock=self.clock))

    def protect(self, limiter, **options):
        middleware, app = (ASGIMiddleware, asgi_app) if self.is_asgi else (WSGIMiddleware, wsgi_app)
        self.app = middleware(app, limiter, **options)

    def get(self, path="/", method="GET", headers=(), root=""):
        if self.is_asgi:
            start, body = self.loop.call(call_asgi, self.app, scope_of(path, method, headers, root))
            return httpx.Response(start["status"], headers=start["headers"], content=body["body"])
        environ = {
            "REQUEST_METHOD": method,
            "SCRIPT_NAME": root,
            "PATH_INFO": path.encode().decode("latin-1"),
        }
        environ |= {f"HTTP_{name.upper().replace('-', '_')}": text for name, text in dict(headers).items()}
        starts = []
        body = b"".join(chunks := self.app(environ, lambda *start: starts.append(start)))
        getattr(chunks, "close", lambda: None)()
        ((status, lines, *_),) = starts
        return httpx.Response(int(status[:3]), headers=lines, content=body)

    def statuses(self, *paths, **options):
        return [self.get(path, **options).status_code for path in paths]


@pytest.fixture(params=["asgi", "wsgi"])
def site(request, clock, loop):
    return Site(request.param, clock, loop)


def priced(request):
    return int(request.path[1:])


def test_a_window_reports_its_limit_what_is_left_and_its_end(site):
    site.protect(site.limiter(2, 60, "KeyedFixedWindow"))
    end, retry_at = str(int(START) // 60 * 60 + 60), FromNow(60)
    responses = [site.get() for _ in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert [quota(response)[:3] for response in responses] == [
        ("2", "1", end),
        ("2", "0", end),
        ("2", "0", retry_at),
    ]
    assert responses[2].text == "Too Many Requests\n"
    assert site.get(method="HEAD").content == b""


@pytest.mark.parametrize(("seconds", "header"), [(0.2, "1"), (2.0, "2"), (2.001, "3")])
def test_retry_after_is_rounded_up(site, seconds, header):
    site.protect(site.limiter(1, seconds))
    assert [quota(site.get())[3] for _ in range(2)] == [None, header]


def test_a_bucket_has_a_reset_only_on_a_denial_and_it_is_when_the_request_fits(site):
    site.protect(site.library.KeyedTokenBucket(1, 1, per=HOUR, store=MemoryStore(clock=site.clock)))
    assert quota(site.get()) == ("1", "0", None, None)
    before, denied, after = time.time(), site.get(), time.time()
    assert before + HOUR <= int(quota(denied)[2]) <= after + HOUR + 1


@pytest.mark.parametrize("wait", [0, 5])
def test_a_cost_of_zero_is_free_and_an_impossible_one_is_denied_with_no_advice(site, wait):
    site.protect(site.limiter(10), cost=priced, wait=wait)
    for path in ("/11", "/-1"):
        denied = site.get(path)
        assert (denied.status_code, quota(denied)) == (429, ("10", None, None, None))
    assert site.statuses("/7", "/3", "/1", "/0") == [200, 200, 429, 200]


def test_a_skipped_request_is_neither_charged_nor_labelled(site):
    site.protect(site.limiter(1), skip=lambda request: request.method == "OPTIONS")
    assert quota(site.get(method="OPTIONS")) == (None,) * 4
    assert site.statuses("/", "/") == [200, 429]
    assert site.statuses("/", method="OPTIONS") == [200]


def test_the_apps_own_headers_stand_alone(site):
    site.protect(site.limiter(5))
    assert quota(site.get("/own")) == ("77", None, None, None)


def test_a_custom_denial_keeps_the_headers_that_it_does_not_set(site):
    def denial(request, result):
        return 503, {"content-type": "application/json"}, f'["{request.path}", {result.limit}]'

    site.protect(site.limiter(1), denial=denial)
    _, denied = site.get(), site.get("/é")
    assert (denied.status_code, denied.json()) == (503, ["/é", 1])
    assert (denied.headers["content-type"], denied.headers["retry-after"]) == ("application/json", "3600")
    assert int(denied.headers["content-length"]) == len(denied.content)


def test_a_denials_header_values_become_text(site):
    site.protect(site.limiter(1), denial=lambda *_: (429, {"Retry-After": 3, "X-Why": b"quota"}, b""))
    _, denied = site.get(), site.get()
    assert (denied.headers["retry-after"], denied.headers["x-why"]) == ("3", "quota")


def test_a_denials_body_of_another_type_is_an_error_and_not_half_a_response(site):
    site.protect(site.limiter(1), denial=lambda *_: (429, {}, {"error": "slow down"}))
    site.get()
    with pytest.raises(TypeError, match="body must be text or bytes, not dict"):
        site.get()


def test_a_header_may_have_an_underscore_in_its_name(site):
    site.protect(site.limiter(1), key=by_header("api_key"))
    assert [site.get(headers={"api_key": value}).status_code for value in "aba"] == [200, 200, 429]


def test_the_other_spelling_of_a_header_counts_only_where_the_app_reads_it(site):
    site.protect(site.limiter(1), key=by_header("api-key"))
    site.get()
    assert site.get(headers={"api_key": "a"}).status_code == (429 if site.is_asgi else 200)


def test_any_key_has_a_budget_of_its_own(site):
    keys = ["", "a", "a" * 100_000, "a" * 100_001, "\ud800", "\x00\r\n", b"\xff", 7, UUID(int=7)]
    site.protect(site.limiter(1), key=lambda request: [*keys, None][priced(request)])
    for index in range(len(keys)):
        assert site.statuses(f"/{index}", f"/{index}") == [200, 429]
    assert site.statuses(f"/{len(keys)}") == [429], "None shares the empty key"


@pytest.mark.parametrize("key", [lambda request: request, lambda request: 1 / 0], ids=["no text", "raises"])
def test_a_key_function_that_fails_gives_neither_an_error_nor_a_fresh_budget(site, key, caplog):
    site.protect(site.limiter(1), key=key)
    assert site.statuses("/", "/") == [200, 429]
    assert len(caplog.records) == 1


def test_any_header_value_has_a_budget_of_its_own(site):
    site.protect(site.limiter(1), key=by_header("X-API-Key"))
    for value in ("", "unix", "k" * 70_000, "\xff\xfe", "\x1fa\x1e", "a,b"):
        assert site.statuses("/", "/", headers={"X-API-Key": value}) == [200, 429]


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/", "30"),
        ("/apiary", "30"),
        ("/api", "20"),
        ("/api/login/x", "10"),
        ("//api//login", "10"),
        ("/api/./login/", "10"),
        ("/health/../api/login", "10"),
        ("/api/../health", "20"),
        ("//health", "30"),
        ("/health/live", None),
    ],
)
def test_a_path_gets_its_longest_prefix_and_no_spelling_escapes(site, path, limit):
    paths = {"/api/login/": site.limiter(10), "/api": site.limiter(20), "/health": None}
    site.protect(site.limiter(30), paths=paths)
    assert quota(site.get(path))[0] == quota(site.get(path, root="/mount"))[0] == limit


def test_without_a_default_only_the_named_paths_are_limited(site):
    site.protect(None, paths={"/login": site.limiter(1)})
    assert site.statuses("/login", "/login", "/", "/") == [200, 429, 200, 200]


def test_a_request_waits_for_room(site):
    site.protect(site.limiter(1, 60), wait=90)
    site.get()
    with ThreadPoolExecutor() as threads:
        held = threads.submit(site.get)
        asleep(1)
        site.clock.advance(60)
        assert (held.result().status_code, quota(held.result())[1]) == (200, "0")


def test_a_wait_that_cannot_end_in_time_is_denied_after_one_question(site):
    registry = CollectorRegistry()
    site.protect(instrument(site.limiter(1), "api", registry), wait=90)
    _, retry_at, denied = site.get(), FromNow(HOUR), site.get()
    assert (denied.status_code, quota(denied)) == (429, ("1", "0", retry_at, "3600"))
    labels = {"limiter": "api", "method": "take", "result": "denied"}
    assert registry.get_sample_value("ratelimit_limiter_calls_total", labels) == 1


def test_those_who_time_out_in_a_line_each_get_a_whole_denial(site):
    site.protect(site.limiter(1, 0.02), wait=0.05)
    site.get()
    with ThreadPoolExecutor(4) as threads:
        responses = list(threads.map(site.get, "////"))
    assert {(one.status_code, *quota(one)[:2], quota(one)[3]) for one in responses} == {(429, "1", "0", "1")}


def test_a_mistake_is_refused_at_construction(site):
    other = ratelimit if site.is_asgi else aio
    good = site.limiter(1)
    for limiter, options, complaint in [
        (other.KeyedFixedWindow(1, 1), {}, "needs an async limiter" if site.is_asgi else "needs a sync"),
        (good, {"paths": {"/a": other.KeyedFixedWindow(1, 1)}}, "sync limiter"),
        (site.library.FixedWindow(1, 1), {}, "needs a keyed limiter"),
        ("100/minute", {}, "needs a limiter with `take`"),
        (None, {}, "needs a limiter"),
        (good, {"tier": lambda request: "pro"}, "built in code have no tiers"),
        (good, {"key": "X-API-Key"}, "key must be a function"),
        (good, {"key": by_header}, "called with its arguments"),
        (good, {"paths": {"api": good}}, "plain prefix"),
        (good, {"paths": {"/api/*": good}}, "plain prefix"),
        (good, {"paths": {"/a": good, "/a/": None}}, "given twice"),
        (good, {"wait": -1}, "must not be negative"),
        (good, {"wait": True}, "must be seconds"),
    ]:
        with pytest.raises(ValueError, match=f"^ratelimit: .*{complaint}"):
            site.protect(limiter, **options)


def test_an_async_function_is_awaited_by_asgi_and_refused_by_wsgi(site):
    async def skip(request):
        return request.path == "/free"

    if site.is_asgi:
        site.protect(site.limiter(1), skip=skip)
        assert site.statuses("/", "/", "/free") == [200, 429, 200]
    else:
        with pytest.raises(ValueError, match="skip must not be async"):
            site.protect(site.limiter(1), skip=skip)


class TestWaitingInAsgi:
    @pytest.fixture
    async def held(self, clock):
        """A request that waits for an app that echoes, and whose body is half sent."""

        async def echo(scope, receive, send):
            self.entered.set()
            for _ in range(2):
                await send({"type": "http.response.body", "body": (await receive())["body"]})

        self.limiter = aio.KeyedSlidingWindow(1, 60, store=MemoryStore(clock=clock))
        await self.limiter.take("unix")
        self.incoming, self.entered = asyncio.Queue(), asyncio.Event()
        self.incoming.put_nowait({"type": "http.request", "body": b"first", "more_body": True})
        app = ASGIMiddleware(echo, self.limiter, wait=90)
        task = asyncio.create_task(call_asgi(app, scope_of(), self.incoming))
        await asyncio.to_thread(asleep, 1)
        await asyncio.to_thread(eventually, self.incoming.empty)
        return [task]

    async def test_the_app_gets_the_whole_body(self, held, clock):
        clock.advance(60)
        await self.entered.wait()
        self.incoming.put_nowait({"type": "http.request", "body": b"second"})
        assert [message["body"] for message in await held[0]] == [b"first", b"second"]

    async def test_a_client_that_leaves_is_not_charged_or_served(self, held, clock):
        self.incoming.put_nowait({"type": "http.disconnect"})
        assert await held[0] == []
        await asyncio.to_thread(asleep, 0)
        clock.advance(60)
        assert await self.limiter.allow("unix")


PREFLIGHT = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize("wait", [0, 5])
def test_preflights_have_a_budget_of_their_own(site, wait):
    site.protect(site.limiter(2), wait=wait)
    for status in (200, 200, 429):
        assert site.get(method="OPTIONS", headers=PREFLIGHT).status_code == status
        assert site.get(method="POST", headers={"Origin": PREFLIGHT["Origin"]}).status_code == status


def test_each_caller_has_its_own_budget_for_preflights_whatever_its_key(site):
    site.protect(site.limiter(1), key=lambda request: request.path[1] * 1024)
    assert site.statuses("/a", "/b", "/a", method="OPTIONS", headers=PREFLIGHT) == [200, 200, 429]


@pytest.mark.parametrize(
    ("method", "headers"),
    [("POST", PREFLIGHT), ("OPTIONS", {}), *(("OPTIONS", [line]) for line in PREFLIGHT.items())],
)
def test_what_is_not_quite_a_preflight_spends_the_usual_budget(site, method, headers):
    site.protect(site.limiter(1))
    assert [site.get(method=method, headers=headers).status_code, site.get().status_code] == [200, 429]


@pytest.mark.parametrize("limits", [(100, 3), (3, 100), (100, 3, 50), (50, 100, 3)])
def test_stacked_middlewares_report_the_tightest_limit(site, limits):
    innermost, *others = map(site.limiter, limits)
    site.protect(innermost)
    for limiter in others:
        site.app = type(site.app)(site.app, limiter)
    responses = [site.get() for _ in range(4)]
    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert [quota(response)[:2] for response in responses] == [("3", left) for left in "2100"]


def test_of_stacked_limits_with_equal_room_the_last_to_reset_shows_and_the_apps_headers_still_stand(site):
    site.protect(site.limiter(2, 1, "KeyedFixedWindow"))
    site.app = type(site.app)(site.app, site.limiter(2, 60, "KeyedFixedWindow"))
    assert quota(site.get()) == ("2", "1", str(int(START) // 60 * 60 + 60), None)
    assert quota(site.get("/own")) == ("77", None, None, None)


@pytest.mark.parametrize("counted", [False, True], ids=["plain", "instrumented"])
def test_a_waiter_stays_behind_another_workers_waiter_of_priority_100(site, counted):
    with InProcessServer(MemoryStore(clock=site.clock)) as server, Client(server.address) as other:
        server.define("api", ("token_bucket", 2, 60))
        # Another spelling of the address gives this client a line of its own, as in another process.
        client = (AsyncClient if site.is_asgi else Client)(f"ipv4:{server.address}", timeout=PATIENCE)
        limiter = (
            instrument(client.keyed("api"), "api", CollectorRegistry()) if counted else client.keyed("api")
        )
        site.protect(limiter, wait=0.05)
        assert other.keyed("api").take("unix")
        urgent = in_thread(other.keyed("api").wait, "unix", 2, priority=100)
        eventually(lambda: any("denied" in str(name) and n for name, n in server.samples().items()))
        assert site.get().status_code == 429
        site.clock.advance(30)
        assert urgent.result(PATIENCE)
        site.loop.call(client.close)


def test_a_slot_is_held_until_the_response_ends_or_the_app_fails(site):
    config, store = {"limiters": {"slots": {"algorithm": "concurrency", "limit": 1}}}, MemoryStore()
    watcher, used = ratelimit.EmbeddedClient(config, store=store), []

    def body(path):
        used.append(watcher.inspect("slots", "unix").used)
        return {"/": b"ok"}[path]

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        return map(body, "/") if environ["PATH_INFO"] == "/" else body("/fails")

    async def asgi(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body(scope["path"])})

    site.protect(site.library.EmbeddedClient(config, store=store).keyed("slots"))
    site.app.app = asgi if site.is_asgi else wsgi
    assert site.statuses("/") == [200]
    with pytest.raises(KeyError):
        site.get("/fails")
    assert (site.statuses("/"), used) == ([200], [1, 1, 1])


def test_the_ietf_header_lists_each_limit_of_a_group(site):
    window = site.library.KeyedSlidingWindow
    site.protect(site.library.KeyedMulti(window(5, 60, name="a"), window(9, HOUR, name="b")), headers="ietf")
    assert site.get().headers["RateLimit-Policy"] == '"a";q=5;w=60, "b";q=9;w=3600'


def test_a_limiter_of_the_users_own_can_be_waited_for(site):
    answers = [ratelimit.Result(False, 1, retry_after=0.001), ratelimit.Result(True, 1)]

    class Own:
        def take(self, key, n=1):
            return answers.pop(0)

    class AsyncOwn:
        async def take(self, key, n=1):
            return answers.pop(0)

    site.protect(AsyncOwn() if site.is_asgi else Own(), wait=PATIENCE)
    assert (site.get().status_code, answers) == (200, [])
