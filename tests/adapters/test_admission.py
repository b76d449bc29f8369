"""Slots are held only while work runs, however it waits or is cancelled."""

import asyncio
import threading

import anyio
import fastapi
import httpx
import pytest
import redis

import ratelimit
from ratelimit import EmbeddedClient, KeyedTokenBucket, MemoryStore, Result, aio, limited
from ratelimit.integrations.fastapi import RouteLimits
from ratelimit.middleware import WSGIMiddleware
from ratelimit.redis import RedisStore
from tests.support.backends import asleep, eventually

SLOTS = {"limiters": {name: {"algorithm": "concurrency", "limit": 1} for name in "ab"}}


def site(*limiters, view=None, **options):
    """Gives an async function that sends a request to a route with these limits."""

    async def ok():
        return "ok"

    app, view = fastapi.FastAPI(), view or ok
    limits = RouteLimits(app, key=lambda _: "k", store="memory")
    for limiter in limiters:
        view = limits.limit(limiter, **options)(view)
    app.get("/")(view)

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.get("http://shop.test/")).status_code

    return get


def test_a_cancel_scope_frees_the_slots_of_every_store(redis_server, prefix, loop):
    store = RedisStore(redis_server.url, prefix=prefix)
    clients, scopes = {name: aio.EmbeddedClient(SLOTS, store=store) for name in "ab"}, []

    async def view():
        scopes[0].cancel()
        await asyncio.Event().wait()

    async def request():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await site(*(client.keyed(name) for name, client in clients.items()), view=view)()

    loop.call(request)
    eventually(lambda: not any(loop.call(one.inspect, name, "k").used for name, one in clients.items()))
    loop.call(store.aclose)


def test_a_request_that_is_cancelled_while_a_thread_reserves_frees_its_slot(redis_server, prefix, loop):
    with redis.Redis.from_url(redis_server.url) as connection:
        client = EmbeddedClient(SLOTS, store=RedisStore(connection, prefix=prefix))
        began, may_go_on, reserved = (threading.Event() for _ in range(3))
        reserve = client._engine.reserve

        async def slowly(*arguments):
            began.set()
            may_go_on.wait(10)
            grant = await reserve(*arguments)
            reserved.set()
            return grant

        async def cancel():
            request = asyncio.create_task(site(client.keyed("a"))())
            await asyncio.to_thread(began.wait, 10)
            request.cancel()
            await asyncio.wait([request])

        client._engine.reserve = slowly
        loop.call(cancel)
        may_go_on.set()
        assert reserved.wait(10)
        eventually(lambda: client.inspect("a", "k").used == 0)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("awaited", ["rate", "slot"])
def test_a_request_that_waits_for_one_limit_holds_no_slot_of_another(clock, loop, order, awaited):
    free = aio.EmbeddedClient(SLOTS, store=MemoryStore(clock=clock))
    config = SLOTS if awaited == "slot" else {"limiters": {"b": "1/second"}}
    busy = aio.EmbeddedClient(config, store=MemoryStore(clock=clock))
    assert loop.call(busy.reserve, [("b", "k")], ttl=1)

    async def view():
        used.extend([(await free.inspect("a", "k")).used, (await busy.inspect("b", "k")).used])

    async def request():
        get = site(*[free.keyed("a"), busy.keyed("b")][::order], view=view, wait=30)
        waiting = asyncio.create_task(get())
        await asyncio.to_thread(asleep, 1)
        used.append((await free.inspect("a", "k")).used)
        clock.advance(2)
        return await waiting

    used = []
    assert (loop.call(request), used) == (200, [0, 1, 1])
    assert loop.call(free.inspect, "a", "k").used == 0


def test_a_sync_call_that_holds_a_slot_starts_no_thread_of_its_own():
    threads = limited(EmbeddedClient(SLOTS).limiter("a"))(lambda: set(threading.enumerate()))
    before = threads()
    assert threads() <= before


def test_a_denial_function_gets_a_plain_result():
    results = []

    def denial(_, result):
        results.append(result)
        return 429, {}, ""

    app = WSGIMiddleware(lambda *_: [], KeyedTokenBucket(1, 1, name="api"), cost=lambda _: 2, denial=denial)
    app({"REQUEST_METHOD": "GET", "PATH_INFO": "/"}, lambda *_: None)
    assert [(type(one), one.denied_by) for one in results] == [(Result, ("api",))]


def test_a_key_function_that_takes_no_request_is_an_error():
    app = WSGIMiddleware(lambda *_: [], KeyedTokenBucket(1, 1), key=lambda: "k")
    with pytest.raises(TypeError, match="argument"):
        app({"REQUEST_METHOD": "GET", "PATH_INFO": "/"}, lambda *_: None)


@pytest.mark.parametrize("library", [ratelimit, aio])
def test_a_fake_client_need_define_nothing(library, loop):
    class Fake(library.RateLimitClient):
        pass

    assert loop.call(Fake().close) is None
