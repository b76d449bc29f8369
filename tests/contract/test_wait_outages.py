"""A line of waiters keeps its limit's pace in an outage, and a wait that is cancelled is never charged."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry

from ratelimit import InvalidRequestError, MemoryStore, Result, StoreError, WaitTimeoutError, aio, limited
from ratelimit._engine import GroupCall
from ratelimit.metrics import instrument
from ratelimit.middleware import ASGIMiddleware
from ratelimit_client import AsyncClient
from tests.support.backends import redis_store
from tests.support.internals import ASYNCIO, LOOK, backend_of, wait, waiting
from tests.support.loop import run_skipping_time
from tests.support.polling import PATIENCE
from tests.support.proxy import Proxy
from tests.support.server import InProcessServer, settings_of

ROUTES = ["library", "embedded", "remote"]


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def cancel_all(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Site:
    """A bucket behind a proxy, which can pause Redis or the server."""

    def __init__(self, api, client, proxy, decider):
        self.api, self.client, self.proxy, self.decider = api, client, proxy, decider


@pytest.fixture
def open_site(redis_server, clock):
    @asynccontextmanager
    async def opened(route, per=600, fail="open", timeout=0.5):
        """The bucket holds 10, and its clock stands still."""
        limiters = {
            "api": {"algorithm": "token_bucket", "limit": f"10/{per}s", "fail": fail},
            "slots": {"algorithm": "concurrency", "limit": 1},
        }
        if route == "remote":
            with InProcessServer(MemoryStore(clock=clock)) as server:
                server.serve(settings_of(limiters).limiters)
                server.port = int(server.address.rpartition(":")[2])
                with Proxy(server) as proxy:
                    async with AsyncClient(proxy.url.removeprefix("redis://"), timeout=timeout) as client:
                        yield Site(client.keyed("api"), client, proxy, server.dispatcher)
            return
        with Proxy(redis_server) as proxy:
            store = redis_store(proxy.url, clock, timeout=timeout)
            client = aio.EmbeddedClient({"limiters": limiters}, store=store)
            own = aio.KeyedTokenBucket(10, 10, per=per, store=store, name="api", fail=fail)
            try:
                yield Site(
                    own if route == "library" else client.keyed("api"), client, proxy, backend_of(store)
                )
            finally:
                await store.aclose()

    return opened


@pytest.fixture
def answers(monkeypatch):
    """The mode of each call that a waiter made, and whether its answer was degraded."""
    seen, decide = [], GroupCall.decide

    async def noted(call, mode, ticket=None):
        answer = await decide(call, mode, ticket)
        seen.append((mode.name, answer.degraded))
        return answer

    monkeypatch.setattr(GroupCall, "decide", noted)
    return seen


async def line_up(site, count):
    while (await site.api.check("key")).degraded:  # noqa: ASYNC110 - the first call has to connect.
        await asyncio.sleep(0.01)
    assert await site.api.take("key", 10) == Result(True, 10, 0)
    waiters = [asyncio.create_task(site.api.wait("key")) for _ in range(count)]
    await until(lambda: waiting() == count)
    return waiters


@pytest.mark.parametrize("fail", ["open", "local"])
@pytest.mark.parametrize("route", ROUTES)
async def test_a_pause_lets_none_of_500_waiters_go_and_the_line_goes_on_after_it(
    open_site, answers, clock, route, fail
):
    async with open_site(route, fail=fail) as site:
        waiters = await line_up(site, 500)
        site.proxy.go_silent()
        await until(lambda: ("TAKE", True) in answers)
        waiters.append(asyncio.create_task(site.api.wait("key")))
        await until(lambda: ("LOOK", True) in answers or any(waiter.done() for waiter in waiters))
        assert not any(waiter.done() for waiter in waiters)
        assert answers.count(("TAKE", True)) == 1
        site.proxy.resume()
        await until(lambda: answers[-1] == ("TAKE", False))
        clock.advance(120)
        assert not any(answer.degraded for answer in await asyncio.gather(*waiters[:2]))
        assert not any(waiter.done() for waiter in waiters[2:])
        await cancel_all(waiters)


@pytest.mark.parametrize("route", ROUTES)
async def test_in_a_long_outage_a_line_moves_in_order_at_its_limits_pace(open_site, answers, route):
    async with open_site(route, per=1) as site:
        waiters, gone = await line_up(site, 15), []
        for waiter in waiters:
            waiter.add_done_callback(lambda waiter: gone.append((waiter, time.monotonic())))
        paused = time.monotonic()
        site.proxy.go_silent()
        assert all(answer.degraded for answer in await asyncio.gather(*waiters))
    assert [waiter for waiter, _ in gone] == waiters
    assert all(at >= paused + 0.1 * index for index, (_, at) in enumerate(gone))
    assert answers.count(("TAKE", True)) == 15


@pytest.mark.parametrize("route", ROUTES)
async def test_a_line_that_fails_closed_raises(open_site, route):
    async with open_site(route, fail="closed") as site:
        waiters = await line_up(site, 2)
        site.proxy.go_silent()
        for error in await asyncio.gather(*waiters, return_exceptions=True):
            assert isinstance(error, StoreError)


async def together(waits, **options):
    return await asyncio.gather(*waits, **options)


def scripted(*answers, then):
    script = itertools.chain(answers, itertools.repeat(then))

    async def ask(mode, ticket):
        return then if mode is LOOK else next(script)

    return ask


def test_the_slowest_limit_of_a_group_sets_the_pace_by_each_waiters_own_cost():
    ask = scripted(Result(False, 9, retry_after=0.01), then=Result(True, 9, degraded=True))
    calls, tokens = object(), object()
    waits = [
        wait(ASYNCIO, [(calls, 1), (tokens, 1)], ask, lambda: [0.001, 1.0], 1),
        wait(ASYNCIO, [(tokens, 1), (calls, 5000)], ask, lambda: [1.0, 0.001], 2),
    ]
    first, second = run_skipping_time(together(waits, return_exceptions=True))
    assert first.degraded
    assert isinstance(second, WaitTimeoutError)


def test_where_calls_are_slower_than_the_pace_several_are_under_way():
    answer, flying, most = (
        scripted(Result(False, 9, retry_after=0.01), then=Result(True, 9, degraded=True)),
        0,
        0,
    )

    async def ask(mode, ticket):
        nonlocal flying, most
        most = max(most, flying := flying + 1)
        await asyncio.sleep(0.1)
        flying -= 1
        return await answer(mode, ticket)

    run_skipping_time(together(wait(ASYNCIO, [(ask, 1)], ask, lambda: [0.01], None) for _ in range(20)))
    assert most >= 10


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})


async def request(middleware):
    """Returns the status."""
    sent = asyncio.Queue()
    scope = {"type": "http", "method": "GET", "path": "/", "headers": []}
    await middleware(scope, asyncio.Event().wait, sent.put)
    return sent.get_nowait()["status"]


def middleware_on(limiter, wait=PATIENCE):
    return ASGIMiddleware(app, limiter, key=lambda request: "key", wait=wait)


async def test_requests_whose_wait_ends_in_an_outage_are_not_let_through_together(open_site):
    async with open_site("library", per=5) as site:
        middleware = middleware_on(site.api, wait=2)
        await line_up(site, 0)
        began = time.monotonic()
        requests = [asyncio.create_task(request(middleware)) for _ in range(50)]
        await until(lambda: waiting() == 50)
        site.proxy.go_silent()
        served = (await asyncio.gather(*requests)).count(200)
        # The limit gains two units a second, so a slow machine only loosens this.
        assert served <= 1 + 2 * (time.monotonic() - began)


WAITS = {
    "wait": lambda site: site.api.wait("key"),
    "wait_all": lambda site: site.client.wait_all([("api", "key"), ("api", "other")]),
    "reserve": lambda site: site.client.reserve([("api", "key")], wait=PATIENCE),
    "limited": lambda site: limited(site.api, key="key")(asyncio.sleep)(0),
    "middleware": lambda site: request(middleware_on(site.api)),
    "instrumented": lambda site: request(middleware_on(instrument(site.api, "api", CollectorRegistry()))),
}


@pytest.mark.parametrize("way", WAITS)
@pytest.mark.parametrize("route", ROUTES)
async def test_a_wait_that_is_cancelled_in_flight_is_given_back(open_site, monkeypatch, route, way):
    async with open_site(route, timeout=PATIENCE) as site:
        await site.client.keyed("api").check("key")
        decided, flowing = [], asyncio.Event()
        decide, loop = site.decider.decide, asyncio.get_running_loop()

        async def answer_late(*call):
            outcomes = await decide(*call)
            decided.append(call)
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(flowing.wait(), loop))
            return outcomes

        monkeypatch.setattr(site.decider, "decide", answer_late)
        task = asyncio.create_task(WAITS[way](site))
        await until(lambda: decided)
        await cancel_all([task])
        flowing.set()
        async with asyncio.timeout(PATIENCE):
            while (await site.api.check("key")).remaining < 10:  # noqa: ASYNC110
                await asyncio.sleep(0.005)

        await WAITS[way](site)
        assert (await site.api.check("key")).remaining == 9


@pytest.mark.parametrize("route", ROUTES)
async def test_a_wait_that_is_not_cancelled_asks_once_and_stays_charged(open_site, monkeypatch, clock, route):
    async with open_site(route, per=86_400, timeout=PATIENCE) as site:
        decide, calls = site.decider.decide, []
        monkeypatch.setattr(site.decider, "decide", lambda *call: calls.append(call) or decide(*call))
        assert await site.api.wait("key")
        clock.advance(600)
        assert (await site.api.check("key")).remaining == 9
        assert len(calls) == 2


@pytest.mark.parametrize("route", ["embedded", "remote"])
async def test_a_wait_on_a_concurrency_limit_is_refused_and_holds_no_slot(open_site, route):
    async with open_site(route, timeout=PATIENCE) as site:
        for _ in range(2):
            with pytest.raises(InvalidRequestError, match="reserve"):
                await site.client.keyed("slots").wait("key")
        assert await site.client.reserve([("slots", "key")])
