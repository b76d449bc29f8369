"""Tiers and overrides: other limits for the same counter."""

import pytest

import ratelimit
from ratelimit import ConfigError, StoreError
from ratelimit_client import Client, InvalidRequestError
from tests.support.backends import Driver, asleep, failing_writes, serving, site_fixture
from tests.support.envoy import grpc_caller
from tests.support.internals import (
    ASYNCIO,
    RateLimitRequest,
    RateLimitResponse,
    StartError,
    backend_of,
    server_module,
)
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, unique_name
from tests.support.server import InProcessServer, settings_of

site = site_fixture(
    "memory-sync", "redis-async", "one slot-sync", "embedded-memory-async", "embedded-redis-sync"
)

API = {"api": "10/hour"}
RULES = "domain: edge\ndescriptors:\n  - key: user\n    limiter: api\n"


@pytest.fixture
def name():
    """Of a limiter, so that its overrides reach no other test."""
    return unique_name()


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


def test_an_upgrade_keeps_usage_on_every_algorithm(site):
    client = site.serve(
        {a: {"algorithm": a, "limit": "10/hour", "tiers": {"pro": "30/hour"}} for a in ALGORITHMS}
    )
    for algorithm in ALGORITHMS:
        api = client.keyed(algorithm)
        assert [api.take(site.key, 8).remaining, api.take(site.key, 12, tier="pro").remaining] == [2, 10]
        assert not api.take(site.key)
        client.set_override(algorithm, site.key, "100/hour")
        assert api.take(site.key, tier="pro").remaining == 79
        assert client.clear_override(algorithm, site.key)


def test_a_tier_applies_to_the_limiters_that_have_tiers_and_an_unknown_one_is_an_error(site):
    client = site.serve({**API, "slots": {"algorithm": "concurrency", "limit": 1, "tiers": {"pro": 3}}})
    charges = [("api", site.key), ("slots", site.key, 2)]
    held = client.reserve(charges, tier="pro")
    assert [result.limit for result in held.results] == [10, 3]
    assert held.cancel()
    with pytest.raises(InvalidRequestError, match=r"no tier .gold.; use one of: pro"):
        client.reserve(charges, tier="gold")
    with pytest.raises(InvalidRequestError, match="it has none"):
        client.keyed("api").take(site.key, tier="pro")


def test_inspect_follows_an_override_from_its_start_to_its_expiry(site, name):
    client = site.serve(
        {name: {"algorithm": "fixed_window", "limit": "10/hour", "tiers": {"pro": "20/hour"}}}
    )

    def seen(**tier):
        one = client.inspect(name, "key", **tier)
        return one.source, one.rule, one.used, one.remaining, one.override_expires_at

    client.keyed(name).take("key", 8)
    assert seen(tier="pro") == ("tier", "20/hour", 8, 12, None)
    override = client.set_override(name, "key", "5/hour", ttl=60)
    end = site.clock.now() + 60
    assert (override.expires_at, client.list_overrides(name)) == (end, [override])
    assert client.keyed(name).check("other").limit == 10
    site.clock.advance(59.999)
    assert seen(tier="pro") == ("override", "5/hour", 8, 0, end)
    site.clock.advance(0.001)
    assert seen() == ("limiter", "10/hour", 8, 2, None)
    assert (client.list_overrides(name), client.clear_override(name, "key")) == ([], False)


def test_an_override_outlasts_resets_and_an_earlier_expiry_until_it_is_cleared(site, name):
    client = site.serve({name: "10/hour"})
    for key in "key", None:
        client.set_override(name, key, "1/hour", ttl=1)
        client.set_override(name, key, "50/hour", burst=70)
    site.clock.advance(2)
    api = client.keyed(name)
    api.reset("key")
    api.reset_all()
    assert [(one.key, one.expires_at) for one in client.list_overrides(name)] == [(None, None), ("key", None)]
    assert [api.check("key").limit, client.limiter(name).check().limit] == [70, 70]
    assert [client.clear_override(name, "key"), client.clear_override(name, "key")] == [True, False]
    assert api.check("key").limit == 10


def test_an_override_must_suit_its_limiter(site, name):
    client = site.serve({name: {"algorithm": "concurrency", "limit": 1}})
    for limit, burst, problem in ("5/s", None, "no period"), (5, 9, "no burst"):
        with pytest.raises(InvalidRequestError, match=problem):
            client.set_override(name, "key", limit, burst=burst)
    client.set_override(name, "key", 5)
    assert client.reserve([(name, "key", 5)])
    site.serve({name: "10/hour"})
    assert client.inspect(name, "key").source == "limiter"
    assert "ignored" in client.list_overrides(name)[0].rule


def test_a_full_store_evicts_no_override_and_lists_them_past_a_page(clock):
    store, keys = ratelimit.MemoryStore(max_keys=2, clock=clock), [f"{n:04}" for n in range(1001)]
    with serving(store, {"a": "1/hour", "b": "1/hour"}) as client:
        for name in "a", "b":
            for key in keys:
                client.set_override(name, key, "7/hour")
        assert [client.keyed("a").take(key).limit for key in keys[:4] * 2] == [7] * 8
        assert [(one.limiter, one.key) for one in client.list_overrides()] == [
            (n, k) for n in "ab" for k in keys
        ]


def test_replicas_follow_overrides_through_a_restart_a_lost_log_and_a_flush(
    redis, stores, prefix, monkeypatch
):
    monkeypatch.setattr(server_module, "_OVERRIDE_INTERVAL", 0.25)

    def limits(client):
        return [client.keyed("api").check(key).limit for key in "abc"]

    log, lagging = f"{prefix}:v1:@overrides:log:{{overrides}}", backend_of(stores.open(redis.url)).overrides

    def known():
        stores.loop.call(lagging.refresh, ASYNCIO)
        return [key for key in "abc" if lagging.get("api", key)]

    with serving(stores.open(redis.url), API) as first:
        with serving(stores.open(redis.url), API) as second:
            first.set_override("api", "a", "1/hour")
            eventually(lambda: limits(second) == [1, 10, 10], "the override to reach the other replica")
        assert known() == ["a"]
        first.set_override("api", "b", "2/hour")
        first.clear_override("api", "a")
        first.set_override("api", "c", "3/hour")
        redis.client.xtrim(log, 1, approximate=False)
        assert known() == ["b", "c"]

        redis.client.delete(log)
        with serving(stores.open(redis.url), API) as restarted:
            assert limits(restarted) == [10, 2, 3]

        redis.client.flushall()
        assert known() == []
        first.set_override("api", "a", "4/hour")
        assert (known(), limits(first)) == (["a"], [4, 10, 10])


def test_a_decision_never_asks_redis_for_an_override(redis, stores):
    with serving(stores.open(redis.url), API) as client:
        client.set_override("api", "key", "50/hour")
        redis.client.config_resetstat()
        assert [client.keyed("api").take("key").limit for _ in range(20)] == [50] * 20
        calls = {name[8:]: stats["calls"] for name, stats in redis.client.info("commandstats").items()}
        polls = calls.get("xrevrange", 0)
        assert (calls["evalsha"] - polls, calls.keys() & {"hget", "hscan"}) == (20, set())
        with failing_writes(redis):
            with pytest.raises(StoreError):
                client.clear_override("api", "key")
            answer = client.keyed("api").take("key")
            assert (answer.degraded, answer.limit) == (True, 50)


def test_an_override_applies_to_an_envoy_rule_that_names_the_limiter(clock):
    settings, store = settings_of(API, RULES), ratelimit.MemoryStore(clock=clock)
    request = RateLimitRequest(domain="edge", descriptors=[{"entries": [{"key": "user", "value": "ann"}]}])
    with serving(store, API) as client, InProcessServer(store) as server, grpc_caller(server.address) as ask:
        server.serve(settings.limiters, envoy=settings.envoy)
        client.set_override("api", "ann", "1/hour")
        first, second = ask(request), ask(request)
    assert (first.overall_code, second.overall_code) == (RateLimitResponse.OK, RateLimitResponse.OVER_LIMIT)
    assert first.statuses[0].current_limit.requests_per_unit == 1


def test_an_envoy_rule_cannot_name_a_concurrency_limiter():
    with pytest.raises(ConfigError, match=r"rules\.yaml:4\b.*no rate limiter is named"):
        settings_of({"api": {"algorithm": "concurrency", "limit": 8}}, RULES)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("limit: 1/s|tiers:|  pro: fast", "fast"),
        ("limit: 1/s|tiers:|  pro: {burst: 5}", "the limit is missing"),
        ("limit: 1/s|tiers:|  pro:|    limit: 2/s|    fail: open", "unknown key"),
        ("limit: 1/s|tiers:|  '': 2/s", "name"),
        ("limit: 1/s|tiers: [pro]", "tiers"),
        ("algorithm: sliding_window|limit: 1/s|tiers:|  pro:|    limit: 2/s|    burst: 3", "no burst"),
        ("algorithm: fixed_window|limit: 1/day|timezone: Mars/Olympus", "not a time zone"),
        ("algorithm: fixed_window|limit: 1/hour|timezone: UTC", "applies only to a fixed_window"),
        ("limit: 1/24h|timezone: UTC", "applies only to a fixed_window"),
        ("algorithm: fixed_window|limit: 1 per 2 months", "one month only"),
        ("algorithm: concurrency|limit: 8/s", "no period"),
        ("algorithm: concurrency|limit: 0", "0"),
        ("algorithm: concurrency|limit: 8|burst: 9", "no burst"),
        ("algorithm: concurrency|limit: 8|fail: local", "use open or closed"),
        ("algorithm: concurrency|limit: 8|tiers:|  pro: 9/s", "no period"),
    ],
)
def test_a_mistake_in_the_last_line_names_that_line(lines, problem):
    with pytest.raises(ConfigError, match=rf"limits\.yaml:{lines.count('|') + 3}\b.*{problem}"):
        settings_of("\n  ".join(["api:", *lines.split("|")]))


def test_a_server_that_cannot_follow_overrides_says_so_and_no_other_starts(stores, monkeypatch):
    monkeypatch.setattr(server_module, "_OVERRIDE_INTERVAL", 0.25)
    with RedisServer() as redis, InProcessServer(stores.open(redis.url)):
        redis.client.execute_command("ACL", "SETUSER", "default", "-xrevrange")
        eventually(lambda: any("cannot follow changes" in str(one) for one in stores.errors), "the report")
        with pytest.raises(StartError, match="this user's rights"), InProcessServer(stores.open(redis.url)):
            pass


def test_a_shorter_window_is_refused_as_it_would_forget_usage(clock):
    plan = {"algorithm": "fixed_window", "limit": "1000/month"}
    with pytest.raises(ConfigError, match="shorter window"):
        settings_of({"plan": {**plan, "tiers": {"pro": "5000/day"}}})
    with InProcessServer(ratelimit.MemoryStore(clock=clock)) as server, Client(server.address) as client:
        server.serve(settings_of({"plan": plan}).limiters)
        with pytest.raises(InvalidRequestError, match="shorter window"):
            client.set_override("plan", "acme", "5000/day")


def test_an_override_of_a_removed_limiter_is_listed_and_can_be_cleared(site):
    name = unique_name()
    site.serve({name: "1/hour"}).set_override(name, "acme", "9/hour")
    client = site.serve({"other": "1/hour"})
    assert [one.rule for one in client.list_overrides(name)] == ["ignored, as no limiter has this name"]
    assert client.clear_override(name, "acme")


def test_a_waiter_on_one_tier_holds_up_no_waiter_on_another(clock):
    with InProcessServer(ratelimit.MemoryStore(clock=clock)) as server, Client(server.address) as client:
        server.serve(settings_of({"api": {"limit": "1/hour", "tiers": {"pro": "9/hour"}}}).limiters)
        api = client.keyed("api")
        assert api.take("acme")
        waiter = Driver(api).start_wait("acme")
        asleep(1)
        assert api.wait("acme", tier="pro", timeout=PATIENCE).remaining == 7
        waiter.cancel()
