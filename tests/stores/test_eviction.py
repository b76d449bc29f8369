"""At `max_keys`, a flood of new keys displaces only its own kind."""

import random

import pytest

import ratelimit
from ratelimit import EmbeddedClient, MemoryStore
from tests.support.rules import ALGORITHMS, Rule

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def flood(limiter, count, n=1):
    for index in range(count):
        assert limiter.take(f"bot:{index}", n)


@pytest.mark.parametrize("max_keys", [20, 1000, 20_000])
@pytest.mark.parametrize("flooded", ["100/minute", "1/year", "100/year"])
def test_a_flood_lifts_no_lockout_and_no_quota_of_another_limiter(max_keys, flooded, clock):
    limiters = {"api": flooded, "login": "5/15m", "plan": "1000/month"}
    client = EmbeddedClient({"limiters": limiters, "max_keys": max_keys}, clock=clock)
    assert client.take_all([("login", "eve", 5), ("plan", "ann", 1000), ("plan", "bob", 1)])
    flood(client.keyed("api"), 3 * max_keys)
    assert [client.inspect(*one).used for one in [("login", "eve"), ("plan", "ann"), ("plan", "bob")]] == [
        5,
        1000,
        1,
    ]


@each_algorithm
@pytest.mark.parametrize("seed", range(3))
def test_cheap_new_keys_displace_no_spent_key_of_their_own_limiter(algorithm, seed, clock):
    limiter = Rule(algorithm, 5, 3600).build(ratelimit, store=MemoryStore(max_keys=100, clock=clock))
    chance, spent = random.Random(seed), []
    for index in range(1000):
        clock.advance(chance.uniform(0, 0.5))
        if len(spent) < 80 and chance.random() < 0.2:
            spent.append(f"user:{index}")
            assert limiter.take(spent[-1], 5)
        else:
            assert limiter.take(f"bot:{index}")
    assert not any(map(limiter.check, spent))


def test_a_flood_leaves_the_spent_keys_of_a_larger_limiter(clock):
    client = EmbeddedClient(
        {"limiters": {"api": "100/minute", "login": "5/15m"}, "max_keys": 100}, clock=clock
    )
    assert all(client.keyed("login").take(str(index), 5) for index in range(90))
    flood(client.keyed("api"), 1000)
    assert not any(client.keyed("login").check(str(index)) for index in range(90))


def test_after_a_flood_another_limiter_still_counts_its_new_keys(clock):
    client = EmbeddedClient({"limiters": {"api": "9/year", "login": "5/15m"}, "max_keys": 100}, clock=clock)
    flood(client.keyed("api"), 1000)
    for _ in range(5):
        assert all(client.keyed("login").take(str(index)) for index in range(20))
    assert not any(client.keyed("login").check(str(index)) for index in range(20))


@pytest.mark.parametrize("flooded", ["login", "api"])
def test_short_blocks_displace_no_long_one(flooded, clock):
    client = EmbeddedClient({"limiters": {"api": "9/hour", "login": "5/15m"}, "max_keys": 10}, clock=clock)
    client.keyed("login").block("eve", 86_400)
    for index in range(100):
        client.keyed(flooded).block(str(index), 60)
    assert client.keyed("login").take("eve").reason == "blocked"


@pytest.mark.parametrize("flooded", ["1/minute", "1/year", "100/hour"])
def test_a_flood_leaves_the_spent_keys_that_fill_most_of_the_table(flooded, clock):
    limiters = {"api": flooded, "plan": "1000/month"}
    client = EmbeddedClient({"limiters": limiters, "max_keys": 1000}, clock=clock)
    flood(client.keyed("plan"), 950, 1000)
    flood(client.keyed("api"), 3000)
    assert not any(client.keyed("plan").check(f"bot:{index}") for index in range(950))


@pytest.mark.parametrize("order", [1, -1], ids=["long first", "short first"])
def test_short_blocks_and_long_ones_compete_and_all_the_long_ones_stay(order, clock):
    client = EmbeddedClient({"limiters": {"api": "9/hour", "login": "5/15m"}, "max_keys": 1000}, clock=clock)
    long = 900 if order == 1 else 300
    for name, count, seconds in [("login", long, 86_400), ("api", 3000, 60)][::order]:
        for index in range(count):
            client.keyed(name).block(str(index), seconds)
    assert not any(client.keyed("login").check(str(index)) for index in range(long))


def test_a_table_full_of_spent_keys_lets_a_new_limiter_count(clock):
    limiters = {"login": "5/15m", "plan": "1000/month"}
    client = EmbeddedClient({"limiters": limiters, "max_keys": 1000}, clock=clock)
    flood(client.keyed("plan"), 1000, 1000)
    for _ in range(5):
        flood(client.keyed("login"), 20)
    assert not any(client.keyed("login").check(f"bot:{index}") for index in range(20))
