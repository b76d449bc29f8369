"""What is particular to Redis: failures, expiry, its clock, and clients that users bring."""

import asyncio
import logging
import time

import pytest
import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

import ratelimit
import ratelimit.aio
from ratelimit import (
    ExceedsLimitError,
    InvalidNError,
    RateLimitError,
    ResetAllUnsupportedError,
    Result,
    StoreError,
)
from tests.support.backends import MODES, MODULES, Driver, in_thread, redis_store
from tests.support.network import refusing_address, silent_address
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, Rule, unique_name

DAILY = Rule("token_bucket", 10, 86_400)
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.fixture
def errors():
    return []


@pytest.fixture(params=MODES)
def connect(request, loop, errors):
    """`connect(url)` is a keyed limiter on a new store that reports to `errors`."""
    stores = []

    def build(url, rule=DAILY, fail="open", **options):
        stores.append(redis_store(url, **{"on_error": errors.append, **options}))
        limiter = rule.build(MODULES[request.param], store=stores[-1], name="api", fail=fail)
        return Driver(limiter, loop if request.param == "async" else None)

    yield build
    for store in stores:
        loop.call(store.aclose)
        store.close()


@pytest.fixture
def down():
    with refusing_address() as address:
        yield f"redis://{address}"


def once_healthy(limiter):
    eventually(lambda: not limiter.check("key").degraded, "Redis to be asked again")
    return limiter


def test_failing_open_allows_and_reports_the_error(connect, down, errors):
    limiter = connect(down)
    opened = Result(True, 10, degraded=True)
    assert limiter.take("key") == limiter.check("key") == limiter.wait("key") == opened
    assert limiter.allow("key") is True
    assert errors
    assert all(isinstance(error, StoreError) for error in errors)


def test_a_limiter_fails_open_unless_told_otherwise(down):
    assert DAILY.build(ratelimit, store=redis_store(down), name="api").take("key").allowed


def test_failing_closed_denies_for_a_second_and_wait_raises(connect, down, errors):
    limiter = connect(down, fail="closed")
    closed = Result(False, 10, retry_after=1.0, degraded=True)
    assert limiter.take("key") == limiter.check("key") == closed
    assert limiter.allow("key") is False
    assert isinstance(limiter.start("wait", "key").exception(PATIENCE), StoreError)
    assert errors


@pytest.mark.parametrize("fail", ["open", "closed"])
def test_an_impossible_n_is_denied_whatever_the_policy(connect, down, fail):
    limiter = connect(down, fail=fail)
    for n, error in (0, InvalidNError), (11, ExceedsLimitError):
        assert limiter.take("key", n) == limiter.check("key", n) == Result(False, 10)
        with pytest.raises(error):
            limiter.wait("key", n)


@pytest.mark.parametrize("call", [("reset", "key"), ("reset_all",)], ids=lambda call: call[0])
def test_a_reset_that_redis_fails_goes_to_on_error(connect, down, errors, call):
    getattr(connect(down), call[0])(*call[1:])
    (error,) = errors
    assert isinstance(error, StoreError)
    assert not isinstance(error, ResetAllUnsupportedError)


def test_a_handler_that_raises_does_not_break_the_decision(connect, down):
    def broken(error):
        raise RuntimeError("a fault in the handler")

    assert connect(down, on_error=broken).take("key") == Result(True, 10, degraded=True)


def test_by_default_failures_are_logged_without_a_flood_or_the_password(redis_server, caplog):
    caplog.set_level(logging.INFO)
    store = redis_store(redis_server.url.replace("//", "//nobody:not-the-password@"))
    limiter = DAILY.build(ratelimit, store=store, name="api")
    for _ in range(200):
        assert limiter.take("key").degraded
        limiter.reset("key")
    logged = [record for record in caplog.records if record.name.startswith("ratelimit")]
    assert 1 <= len(logged) <= 5
    assert logged[0].levelno >= logging.WARNING
    assert "not-the-password" not in caplog.text


def test_a_redis_that_never_answers_gets_the_policy(connect, errors):
    with silent_address() as address:
        limiter = connect(f"redis://{address}", fail="closed", timeout=0.05)
        assert limiter.take("key") == Result(False, 10, retry_after=1.0, degraded=True)
    assert errors


def test_answers_are_right_again_after_a_late_start_a_script_flush_and_a_restart(connect):
    server = RedisServer()
    limiter = connect(server.url)
    assert limiter.take("key").degraded
    with server:
        assert once_healthy(limiter).take("key") == Result(True, 10, 9)
        server.client.script_flush()
        assert limiter.take("key") == Result(True, 10, 8)
        server.restart()
        assert once_healthy(limiter).take("key") == Result(True, 10, 9)


def test_without_scan_reset_all_deletes_nothing_and_says_so(connect, redis_server, errors):
    user = unique_name()
    redis_server.client.execute_command("ACL SETUSER", user, "on", ">pw", "~*", "+@all", "-scan")
    limiter = connect(redis_server.url.replace("//", f"//{user}:pw@"))
    assert limiter.take("key", 4).remaining == 6
    with pytest.raises(ResetAllUnsupportedError):
        limiter.reset_all()
    assert [type(error) for error in errors] == [ResetAllUnsupportedError]
    assert limiter.check("key") == Result(True, 10, 6)
    limiter.reset("key")
    assert limiter.check("key") == Result(True, 10, 10)


def test_reset_all_reaches_every_page_of_keys_and_no_other_prefix(connect, redis_server, prefix):
    neighbours = [connect(redis_server.url, prefix=prefix + end) for end in ("x", "*:api", "")]
    limiter = connect(redis_server.url, prefix=prefix + "*")
    assert all(neighbour.take("key") for neighbour in neighbours)
    spared = redis_server.keys(prefix)
    assert all(limiter.allow(f"user:{index}") for index in range(1200))
    limiter.reset_all()
    assert redis_server.keys(prefix) == spared
    assert len(spared) == 3


@each_algorithm
def test_a_check_stores_nothing_and_a_denial_rewrites_nothing(algorithm, redis_server, prefix, clock):
    store = redis_store(redis_server.url, clock, prefix=prefix)
    limiter = Rule(algorithm, 5, 60).build(ratelimit, store=store, name="api")
    assert limiter.check("key") == limiter.check("key", 5)
    assert redis_server.keys(prefix) == []
    assert limiter.take("key", 4).remaining == 1
    (key,) = redis_server.keys(prefix)
    stored = redis_server.client.dump(key)
    clock.advance(1)
    assert not limiter.take("key", 5)
    assert redis_server.client.dump(key) == stored


@each_algorithm
@pytest.mark.parametrize("period", [600, 366 * 86_400])
def test_a_key_expires_when_it_has_recovered_and_no_sooner(algorithm, period, redis_server, prefix):
    store = redis_store(redis_server.url, prefix=prefix)
    limiter = Rule(algorithm, 100, period).build(ratelimit, store=store, name="api")
    before = redis_time(redis_server)
    result = limiter.take("key", 30)
    after = redis_time(redis_server)

    if result.reset_at is not None:
        earliest = latest = result.reset_at + (algorithm == "sliding_window_counter") * period
    else:
        recovery = period if algorithm == "sliding_window" else 0.3 * period
        earliest, latest = before + recovery, after + recovery
    (key,) = redis_server.keys(prefix)
    assert key.startswith(prefix.encode())
    # Redis drops a key only after the millisecond of its expiry has passed.
    gone_at = (redis_server.client.pexpiretime(key) + 1) / 1000
    assert earliest <= gone_at <= latest + (after - before) + 1


def redis_time(server):
    seconds, microseconds = server.client.time()
    return seconds + microseconds / 1e6


def test_the_log_keeps_one_entry_for_a_call_whatever_its_cost(redis_server, prefix):
    store = redis_store(redis_server.url, prefix=prefix)
    log = ratelimit.SlidingWindow(1_000_000, 600, store=store, name="api")
    assert log.take(100_000) == Result(True, 1_000_000, 900_000)
    (key,) = redis_server.keys(prefix)
    assert redis_server.client.memory_usage(key) < 500


def test_decisions_are_made_on_the_clock_of_redis(redis_server, monkeypatch):
    limiter = ratelimit.FixedWindow(1, 60, store=redis_store(redis_server.url), name="api")
    before = redis_time(redis_server)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e9)
        patch.setattr(time, "time_ns", lambda: 10**18)
        reset_at = limiter.take().reset_at
    assert before < reset_at <= redis_time(redis_server) + 60


@each_algorithm
def test_a_decision_is_one_script_call(connect, algorithm, redis_server):
    limiter = connect(redis_server.url, Rule(algorithm, 2, 366 * 86_400))
    assert limiter.take("key")
    before = redis_server.script_calls()
    assert [limiter.allow("key"), limiter.allow("key"), limiter.check("key").allowed] == [True, False, False]
    assert redis_server.script_calls() - before == 3


@each_algorithm
async def test_500_calls_at_once_get_exactly_the_limit_in_few_script_calls(algorithm, redis_server, clock):
    store = redis_store(redis_server.url, clock)
    limiter = Rule(algorithm, 100, 60).build(ratelimit.aio, store=store, name="api")
    before = redis_server.script_calls()
    results = await asyncio.gather(*(limiter.take("key") for _ in range(500)))
    await store.aclose()
    assert sorted(result.remaining for result in results if result) == list(range(100))
    assert not any(result.degraded for result in results)
    assert redis_server.script_calls() - before <= 50


def test_more_threads_than_a_pool_has_connections_get_exactly_the_limit(redis_server, clock):
    store = redis_store(redis_server.url, clock)
    limiter = Rule("token_bucket", 100, 60).build(ratelimit, store=store, name="api")
    # The pause keeps every call in flight while the others start.
    redis_server.client.client_pause(200)
    calls = [in_thread(limiter.take, "key") for _ in range(150)]
    results = [call.result(PATIENCE) for call in calls]
    store.close()
    assert sum(map(bool, results)) == 100
    assert not any(result.degraded for result in results)


async def test_a_cancelled_call_spares_the_calls_that_travel_with_it(redis_server):
    store = redis_store(redis_server.url)
    limiter = DAILY.build(ratelimit.aio, store=store, name="api")
    calls = [asyncio.create_task(limiter.take(key)) for key in "abc"]
    await asyncio.sleep(0)
    calls[0].cancel()
    assert await asyncio.gather(*calls[1:]) == [Result(True, 10, 9)] * 2
    await store.aclose()


async def test_a_key_that_holds_something_else_spares_the_other_keys(redis_server, prefix, errors):
    store = redis_store(redis_server.url, prefix=prefix, on_error=errors.append)
    limiter = Rule("sliding_window", 10, 600).build(ratelimit.aio, store=store, name="api")
    assert await limiter.take("spoiled")
    (key,) = redis_server.keys(prefix)
    redis_server.client.delete(key)
    redis_server.client.sadd(key, "not a counter")
    spoiled, sound = await asyncio.gather(limiter.take("spoiled"), limiter.take("sound"))
    assert (spoiled.degraded, sound) == (True, Result(True, 10, 9))
    assert await limiter.take("sound") == Result(True, 10, 8)
    assert len(errors) == 1
    await store.aclose()


def test_one_store_serves_threads_and_one_event_loop_after_another(redis_server):
    store = redis_store(redis_server.url)
    blocking, awaitable = (DAILY.build(MODULES[mode], store=store, name="api") for mode in MODES)

    async def take():
        try:
            return await awaitable.take("key")
        finally:
            await store.aclose()

    results = [blocking.take("key"), asyncio.run(take()), asyncio.run(take()), blocking.take("key")]
    assert results == [Result(True, 10, remaining) for remaining in (9, 8, 7, 6)]


def test_two_stores_with_one_prefix_share_a_limit(connect, redis_server, prefix):
    assert connect(redis_server.url, prefix=prefix).take("key", 4)
    assert connect(redis_server.url, prefix=prefix).check("key").remaining == 6


CLIENT_OPTIONS = [{}, {"decode_responses": True}, {"protocol": 2}]


def own_client(mode, server, **options):
    kind, retry = (redis, Retry) if mode == "sync" else (redis.asyncio, redis.asyncio.retry.Retry)
    return kind.Redis(host="127.0.0.1", port=server.port, retry=retry(NoBackoff(), 0), **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", CLIENT_OPTIONS, ids=str)
def test_a_users_own_client_does_everything_that_a_url_does(mode, options, redis_server, loop, clock):
    client = own_client(mode, redis_server, **options)
    store = redis_store(client, clock)
    for algorithm in ALGORITHMS:
        built = Rule(algorithm, 10, 60).build(MODULES[mode], store=store, name=algorithm)
        limiter = Driver(built, loop if mode == "async" else None).on("clé")
        assert [limiter.take(n).remaining for n in (7, 4, 3)] == [3, 3, 0]
        loop.call(built.reset_all)
        assert limiter.take(6).remaining == 4
        limiter.reset()
        assert limiter.check().remaining == 10
    loop.call(client.aclose if mode == "async" else client.close)


@pytest.mark.parametrize(("given", "used"), [MODES, MODES[::-1]])
def test_a_client_of_the_wrong_kind_is_a_mistake_that_never_fails_open(given, used, redis_server, loop):
    store = redis_store(own_client(given, redis_server))
    with pytest.raises((ValueError, TypeError, RateLimitError), match=f"only {given} limiters"):
        loop.call(DAILY.build(MODULES[used], store=store, name="api").take, "key")
