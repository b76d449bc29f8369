"""What answers while Redis cannot, and what must never be taken for an outage."""

import asyncio
import threading
import time

import pytest

import ratelimit
from ratelimit import Result, StoreError
from ratelimit_client import Client
from tests.support.backends import MODES, in_thread
from tests.support.documented import RECOVERY
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, Rule
from tests.support.server import ServerProcess
from tests.support.stores import exact_again

HUNDRED = Rule("token_bucket", 100, 366 * 86_400)
URLS = {
    "standalone": "redis://{}",
    "sentinel": "redis+sentinel://{}/limits",
    "cluster": "redis+cluster://{}",
}
each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture
def down():
    with refusing_address() as address:
        yield address


@pytest.fixture(params=["redis_server", "redis_cluster"])
def healthy(request):
    return request.getfixturevalue(request.param).url


def at_once(stores, limiter, mode, count):
    """`count` takes of one key, from tasks of one turn of the loop or from threads let go together."""
    if mode == "async":
        return stores.loop.call(lambda: asyncio.gather(*(limiter.limiter.take("key") for _ in range(count))))
    go = threading.Event()
    calls = [in_thread(lambda: go.wait() and limiter.take("key")) for _ in range(count)]
    go.set()
    return [call.result(PATIENCE) for call in calls]


@each_mode
@pytest.mark.parametrize("topology", URLS)
@pytest.mark.parametrize(("fail", "admitted"), [("open", 120), ("closed", 0), ("local", 25)])
def test_the_policy_answers_every_call_of_a_burst(stores, down, topology, mode, fail, admitted):
    store = stores.open(URLS[topology].format(down))
    limiter = stores.limiter(store, mode, HUNDRED, fail=fail, local_share=0.25)
    answers = at_once(stores, limiter, mode, 120)
    assert sum(map(bool, answers)) == admitted
    assert all(answer.degraded for answer in answers)
    assert all(answer.retry_after > 0 for answer in answers if not answer)
    assert {type(error) for error in stores.errors} == {StoreError}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("share", "admitted"), [(1, 10), (0.5, 5), (0.01, 1)])
def test_failing_local_keeps_a_share_of_the_rule_for_each_key(stores, down, algorithm, share, admitted):
    rule = Rule(algorithm, 10, 366 * 86_400)
    limiter = stores.limiter(stores.open(f"redis://{down}"), "sync", rule, fail="local", local_share=share)
    for key in "ab":
        assert sum(limiter.allow(key) for _ in range(12)) == admitted


def test_each_limiter_of_a_group_answers_by_its_own_policy(stores, down):
    store = stores.open(f"redis://{down}")
    opened, closed, local = (
        stores.limiter(store, "sync", name=fail, fail=fail).limiter for fail in ("open", "closed", "local")
    )
    refused = ratelimit.take_all([(local, "key", 4), (closed, "key", 1)])
    admitted = ratelimit.take_all([(local, "key", 3), (opened, "key", 1)])
    assert (refused.allowed, refused.degraded) == (False, True)
    assert (admitted.allowed, admitted.degraded) == (True, True)
    assert local.check("key").remaining == 7


@each_mode
def test_what_was_admitted_locally_is_not_charged_to_redis_later(stores, mode):
    server = RedisServer()
    limiter = stores.limiter(stores.open(server.url), mode, fail="local")
    assert limiter.take("key", 10) == Result(True, 10, 0, degraded=True)
    with server:
        assert exact_again(limiter, "key") == Result(True, 10, 10)


@each_mode
@pytest.mark.parametrize("topology", URLS)
def test_only_the_first_calls_wait_for_a_silent_redis(stores, redis_server, topology, mode):
    with Proxy(redis_server) as proxy:
        proxy.go_silent()
        url = URLS[topology].format(proxy.url.removeprefix("redis://"))
        limiter = stores.limiter(stores.open(url, timeout=0.1), mode)
        assert all(answer.degraded for answer in at_once(stores, limiter, mode, 100))
        assert all(limiter.take("key").degraded for _ in range(100))
        assert 0 < proxy.requests < 100, "calls waited out a timeout, one after another"


@each_mode
def test_however_long_an_outage_lasts_redis_is_tried_within_the_promised_time(stores, mode, monkeypatch):
    pauses, sleep = [], time.sleep

    def skip_the_stores_pauses(seconds):
        if threading.current_thread().name == "ratelimit":
            pauses.append(seconds)
            seconds = 0.001
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", skip_the_stores_pauses)
    server = RedisServer()
    limiter = stores.limiter(stores.open(server.url), mode)
    assert limiter.take("key").degraded
    eventually(lambda: len(pauses) > 100, "many tries")
    with server:
        assert exact_again(limiter, "key") == Result(True, 10, 10)
    assert max(pauses) < RECOVERY / 2, "the other half is for the try itself"


@pytest.mark.parametrize("refusal", [("--min-replicas-to-write", "1"), ("--maxmemory", "1")], ids=str)
def test_a_redis_that_refuses_writes_gets_the_policy(stores, refusal):
    with RedisServer(*refusal) as server:
        limiter = stores.limiter(stores.open(server.url), "sync", fail="closed")
        assert limiter.take("key") == Result(False, 10, retry_after=1, degraded=True)


def test_the_server_starts_without_redis_and_is_exact_once_it_arrives():
    redis = RedisServer()
    with (
        ServerProcess("--store", redis.url, "--limit", "api=10/day") as server,
        Client(server.address, timeout=PATIENCE, fail="closed") as client,
    ):
        api = client.keyed("api")
        assert api.take("key") == Result(True, 10, degraded=True)
        with redis:
            exact_again(api, "key")
            assert [api.allow("key", n) for n in (10, 1)] == [True, False]


@each_mode
def test_500_calls_at_once_get_exactly_the_limit(stores, healthy, mode):
    limiter = stores.limiter(stores.open(healthy), mode, HUNDRED)
    answers = at_once(stores, limiter, mode, 500)
    assert stores.errors == []
    assert sorted(answer.remaining for answer in answers if answer) == list(range(100))


def test_a_blocked_event_loop_is_no_outage(stores, redis_server):
    with Proxy(redis_server) as proxy, stores.loop.clock_held():
        limiter = stores.limiter(stores.open(proxy.url, timeout=0.25), "async")
        exact_again(limiter, "key")
        proxy.go_silent()

        async def take_while_blocked():
            sent = proxy.requests
            call = asyncio.ensure_future(limiter.limiter.take("key"))
            while proxy.requests == sent:  # noqa: ASYNC110
                await asyncio.sleep(0)
            proxy.resume()
            stores.loop.advance(0.35)
            return await call

        assert stores.loop.call(take_while_blocked) == Result(True, 10, 9)


def test_a_queue_that_outlasts_the_timeout_is_no_outage(stores, redis_server):
    limiter = stores.limiter(stores.open(redis_server.url, timeout=0.25), "async", HUNDRED).limiter

    async def slow_caller():
        answer = await limiter.take("key")
        time.sleep(0.0002)  # noqa: ASYNC251
        stores.loop.advance(0.0002)
        return answer

    # Only the callers move the clock, so a slow machine cannot make Redis late.
    with stores.loop.clock_held():
        answers = stores.loop.call(lambda: asyncio.gather(*(slow_caller() for _ in range(2000))))
    assert stores.errors == []
    assert sum(map(bool, answers)) == 100
