"""Arguments that cannot describe a limiter are refused when it is built."""

import math
import subprocess
import sys
from datetime import timedelta
from fractions import Fraction

import pytest

import ratelimit
import ratelimit.aio
from ratelimit import FixedWindow, KeyedTokenBucket, ManualClock, MemoryStore, TokenBucket
from ratelimit.redis import RedisStore
from tests.support.backends import redis_store
from tests.support.rules import ALGORITHMS, BUCKETS, WINDOWS, Rule, limiter_class

YEAR = 365 * 86_400
NOT_POSITIVE = [0, -1, -0.5, math.nan, math.inf, -math.inf]
BAD_DURATIONS = [*NOT_POSITIVE, timedelta(0), timedelta(seconds=-1)]


def refused(cause=""):
    return pytest.raises(ValueError, match=f"^ratelimit:.*{cause}")


def classes(algorithm):
    modules = ratelimit, ratelimit.aio
    return [limiter_class(m, algorithm, keyed=keyed) for m in modules for keyed in (False, True)]


@pytest.mark.parametrize("algorithm", BUCKETS)
@pytest.mark.parametrize("bad", NOT_POSITIVE)
def test_a_bucket_needs_a_positive_finite_rate_and_size(algorithm, bad):
    for cls in classes(algorithm):
        with refused("rate"):
            cls(bad, 10)
        with refused("burst" if algorithm == "token_bucket" else "capacity"):
            cls(10, bad)


@pytest.mark.parametrize("algorithm", WINDOWS)
@pytest.mark.parametrize("bad", NOT_POSITIVE)
def test_a_window_needs_a_positive_finite_limit(algorithm, bad):
    for cls in classes(algorithm):
        with refused("limit"):
            cls(bad, 10)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("bad", BAD_DURATIONS, ids=str)
def test_a_duration_must_be_positive_and_finite(algorithm, bad):
    with refused("per" if algorithm in BUCKETS else "window"):
        Rule(algorithm, 10, bad).build(ratelimit)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_capacity_is_a_whole_number_that_the_arithmetic_can_hold(algorithm):
    for capacity in 2.5, 10**30:
        with refused():
            Rule(algorithm, capacity, 1).build(ratelimit)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_rule_that_needs_over_100_years_to_recover_is_refused(algorithm):
    assert Rule(algorithm, 1, 366 * 86_400).build(ratelimit).take("key")
    with refused("100 years"):
        Rule(algorithm, 1, 101 * YEAR).build(ratelimit)


def test_a_burst_counts_towards_the_100_years():
    assert TokenBucket(1, 99, per=YEAR).take(99)
    with refused("100 years"):
        TokenBucket(1, 101, per=YEAR)


@pytest.mark.parametrize("algorithm", WINDOWS)
def test_only_redis_refuses_a_window_under_a_millisecond(algorithm, redis_server):
    store = redis_store(redis_server.url)
    assert Rule(algorithm, 1, 0.0005).build(ratelimit).take("key")
    assert Rule(algorithm, 1, 0.001).build(ratelimit, store=store, name="api").limit == 1
    with refused("1 ?ms|millisecond"):
        Rule(algorithm, 1, 0.0005).build(ratelimit, store=store, name="api")


def test_a_limiter_on_redis_needs_a_name(redis_server):
    for name in {}, {"name": ""}:
        with refused("name"):
            KeyedTokenBucket(1, 1, store=redis_store(redis_server.url), **name)


@pytest.mark.parametrize("target", [None, "", "localhost:6379", "http://127.0.0.1:1"])
def test_a_redis_store_needs_a_redis_url_or_a_client(target):
    with refused():
        RedisStore(target)


@pytest.mark.parametrize("bad", BAD_DURATIONS, ids=str)
def test_a_redis_timeout_must_be_positive_and_finite(bad, redis_server):
    with refused("timeout"):
        RedisStore(redis_server.url, timeout=bad)


@pytest.mark.parametrize("bad", [0, -1])
def test_a_memory_store_needs_room_for_a_key(bad):
    with refused("max_keys"):
        MemoryStore(max_keys=bad)


def test_an_unknown_failure_policy_is_refused():
    with refused("fail"):
        TokenBucket(1, 1, fail="close")


def test_arguments_have_their_documented_names_and_limit_is_the_capacity():
    assert ratelimit.TokenBucket(rate=1, burst=7, per=2).limit == 7
    assert ratelimit.LeakyBucket(rate=1, capacity=7, per=2).limit == 7
    for algorithm in WINDOWS:
        assert [cls(limit=7, window=2).limit for cls in classes(algorithm)] == [7] * 4


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_timedelta_means_the_same_as_its_seconds(algorithm, clock):
    results = []
    for period in 90.5, timedelta(minutes=1, milliseconds=30_500):
        limiter = Rule(algorithm, 1, period).build(ratelimit, store=MemoryStore(clock=clock))
        results.append([limiter.take("key"), limiter.take("key")])
    assert results[0] == results[1]


def test_a_rate_is_per_second_unless_told_otherwise(clock):
    bucket = TokenBucket(4, 1, store=MemoryStore(clock=clock))
    assert bucket.take()
    assert bucket.take().retry_after == 0.25


def test_limiters_share_state_only_when_they_share_a_store_and_a_name(clock):
    store = MemoryStore(clock=clock)
    for options in {}, {"store": store}:
        assert FixedWindow(1, YEAR, **options).take()
        assert FixedWindow(1, YEAR, **options).take()
    assert FixedWindow(1, YEAR, store=store, name="api").take()
    assert not FixedWindow(1, YEAR, store=store, name="api").take()
    assert FixedWindow(1, YEAR, store=MemoryStore(clock=clock), name="api").take()


def test_a_manual_clock_moves_only_as_told():
    clock = ManualClock(100)
    clock.advance(timedelta(seconds=2))
    clock.advance(-0.5)
    assert clock.now() == 101.5


@pytest.mark.parametrize(
    ("imported", "absent"),
    [
        ("ratelimit, ratelimit.aio", {"grpc", "redis", "ratelimit_client", "ratelimit_server"}),
        ("ratelimit_client", {"ratelimit_server"}),
    ],
)
def test_imports_point_one_way(imported, absent):
    program = f"import sys, {imported}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "ratelimit" in loaded
    assert absent.isdisjoint(loaded)


def test_a_rate_too_fine_for_the_arithmetic_is_rounded_to_slower_never_faster(clock):
    per = 366 * 86_400
    limiter = ratelimit.TokenBucket(0.011, 1, per=per, store=ratelimit.MemoryStore(clock=clock))
    assert limiter.take()
    clock.advance(Fraction(per * 10**9 // 11, 10**6))
    assert not limiter.take()
    clock.advance(0.001)
    assert limiter.take()
