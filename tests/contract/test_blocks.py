"""A block denies a key to every caller."""

from datetime import timedelta

import pytest

import ratelimit
from ratelimit import StoreError
from ratelimit_client import InvalidRequestError
from tests.support.backends import failing_writes, serving, site_fixture
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, unique_name

site = site_fixture("memory-sync", "redis-async", "one slot-sync")

LIMITERS = {
    **{name: {"algorithm": name, "limit": "10/minute", "tiers": {"slow": "10/hour"}} for name in ALGORITHMS},
    "slots": {"algorithm": "concurrency", "limit": 2},
}


@pytest.fixture
def client(site):
    return site.serve(LIMITERS)


def test_a_block_only_extends_and_its_retry_after_is_true(site, client):
    every = client.keyed(*ALGORITHMS)
    for seconds in 20, 90, 5:
        every.block(site.key, seconds)
    site.clock.advance(10)
    charges = [(name, site.key) for name in ALGORITHMS]
    denial = client.take_all(charges)
    assert {(one.allowed, one.remaining, one.retry_after) for one in denial.results} == {(False, 0, 80)}
    assert every.take(unique_name())
    site.clock.advance(79.999)
    assert client.reserve(charges).denied_by == ALGORITHMS
    site.clock.advance(0.001)
    assert every.take(site.key).remaining == 9


def test_retry_after_is_the_limits_own_when_that_is_longer(site, client):
    api = client.keyed("sliding_window")
    api.take(site.key, 10)
    api.block(site.key, 5)
    assert [api.take(site.key).retry_after, api.take(site.key, 11).retry_after] == [60, 0]
    seen = client.inspect("sliding_window", site.key)
    assert (seen.used, seen.blocked_for) == (10, 5)


def test_a_block_keeps_what_was_used_under_a_tier(site, client):
    every = client.keyed(*ALGORITHMS)
    every.take(site.key, 8, tier="slow")
    site.clock.advance(150)
    every.block(site.key, 1)
    site.clock.advance(1)
    assert [client.inspect(name, site.key, tier="slow").used for name in ALGORITHMS] == [8] * 5


def test_a_reservation_can_be_renewed_and_settled_under_a_block_which_stays(site, client):
    held = client.reserve([(name, site.key, 2) for name in LIMITERS])
    client.keyed(*LIMITERS).block(site.key, 30)
    assert [held.renew(120), held.cancel()] == [True, True]
    seen = [client.inspect(name, site.key) for name in LIMITERS]
    assert {(one.used, one.remaining, one.blocked_for) for one in seen} == {(0, 0, 30)}


@pytest.mark.parametrize("whole", [False, True], ids=["reset", "reset_all"])
def test_a_reset_lifts_a_block_and_spares_held_slots(site, client, whole):
    key, names = f"{{{site.key}}}%41", ("sliding_window", "token_bucket", "slots")
    every, charges = client.keyed(*names), [(name, key) for name in names]
    assert client.reserve(charges)
    every.block(key, 600)
    assert client.reserve(charges).denied_by == names
    every.reset_all() if whole else every.reset(key)
    assert [result.remaining for result in client.reserve(charges).results] == [9, 9, 0]


def test_the_shared_state_can_be_blocked_apart_from_the_keys(site, client):
    whole = client.limiter("slots")
    whole.block(30)
    assert [whole.check().retry_after, client.keyed("slots").check(site.key).retry_after] == [30, 0]
    whole.reset()
    assert whole.check()
    with pytest.raises(InvalidRequestError, match="at most 366 days"):
        whole.block(367 * 86_400)


def test_a_block_binds_the_library_too_and_one_that_failed_binds_nobody(stores):
    limiters = {"api": {"limit": "10/minute", "fail": "local"}}
    with RedisServer() as redis, serving(stores.open(redis.url), limiters) as client:
        api = client.keyed("api")
        api.block("key", 30)
        local = ratelimit.KeyedTokenBucket(10, 10, per=60, store=stores.open(redis.url), name="api")
        assert local.take("key").retry_after == 30
        with failing_writes(redis):
            with pytest.raises(StoreError):
                api.block("other", 30)
            assert api.take("other")


def test_a_block_of_no_length_does_nothing(site, client):
    keyed, whole = client.keyed("slots"), client.limiter("slots")
    for nothing in (0, 0.0, timedelta(0)):
        keyed.block(site.key, nothing)
        whole.block(nothing)
    assert keyed.check(site.key)
    assert whole.check()
    keyed.block(site.key, 30)
    keyed.block(site.key, 0)
    assert keyed.check(site.key).retry_after == 30
    with pytest.raises(ValueError, match="must be positive"):
        keyed.block(site.key, -1)
    with pytest.raises(ValueError, match="must not be empty"):
        keyed.block("", 0)
