"""A limit of one day, week, month or year that names no algorithm and no burst is a calendar quota."""

from datetime import UTC, datetime

import pytest

from ratelimit import EmbeddedClient, ManualClock
from tests.support.backends import redis_store, site_fixture

site = site_fixture("memory-sync", "redis-async", "one slot-sync")
DAY = 86_400


@pytest.fixture(params=["memory", "redis"])
def january(request):
    """Gives a client of these limiters and its clock, at the start of Monday, 1 January 2035."""
    clock, stores = ManualClock(datetime(2035, 1, 1, tzinfo=UTC).timestamp()), []

    def start(limiters):
        if request.param == "memory":
            return EmbeddedClient({"limiters": limiters}, clock=clock), clock
        stores.append(redis_store(request.getfixturevalue("redis_server").url, clock))
        return EmbeddedClient({"limiters": limiters}, store=stores[-1]), clock

    yield start
    for store in stores:
        store.close()


def admitted(limiter, clock, days, **options):
    """By a caller who takes all that is left, every six hours."""
    total = 0
    for _ in range(4 * days):
        if left := limiter.check("ann", **options).remaining:
            assert limiter.take("ann", left, **options)
        total += left
        clock.advance(DAY / 4)
    return total


@pytest.mark.parametrize(("unit", "days"), [("day", 1), ("week", 7), ("month", 31), ("year", 365)])
def test_a_period_admits_its_limit_and_no_more(january, unit, days):
    client, clock = january({"plan": f"1000/{unit}"})
    assert admitted(client.keyed("plan"), clock, days) == 1000
    assert client.keyed("plan").take("ann", 1000)


@pytest.mark.parametrize(
    "limiter",
    [
        "1000/hour",
        "1000/24h",
        "1000/2 days",
        "0.5/day",
        {"limit": "1000/day", "burst": 10},
        {"limit": "1000/day", "algorithm": "token_bucket"},
    ],
    ids=str,
)
def test_any_other_limit_is_a_bucket(limiter):
    assert EmbeddedClient({"limiters": {"plan": limiter}}).inspect("plan").algorithm == "token_bucket"


def test_a_quota_takes_a_time_zone(january):
    client, clock = january({"plan": {"limit": "10/day", "timezone": "Asia/Tokyo"}})
    assert client.keyed("plan").take("ann").reset_at == clock.now() + 15 * 3600


@pytest.mark.parametrize("own", ["10/minute", "10/day", "10/year"])
def test_a_tier_or_an_override_of_a_month_is_a_quota_too(january, own):
    client, clock = january({"plan": {"limit": own, "tiers": {"pro": "1000/month"}}})
    assert admitted(client.keyed("plan"), clock, 31, tier="pro") == 1000
    client.set_override("plan", "ann", "500/month")
    assert admitted(client.keyed("plan"), clock, 28) == 500


def test_a_shorter_override_does_not_erase_the_months_usage(january):
    client, clock = january({"plan": "1000/month"})
    assert client.keyed("plan").take("ann", 900)
    client.set_override("plan", "ann", "50/day", ttl=2 * DAY)
    assert admitted(client.keyed("plan"), clock, 2) == 100
    assert client.keyed("plan").check("ann").remaining == 100


def test_a_block_and_a_reset_reach_every_tier(site):
    tiers = {"bursty": {"limit": "100/month", "burst": 5}, "daily": "20/day"}
    plan = site.serve({"plan": {"limit": "100/month", "tiers": tiers}}).keyed("plan")
    names = None, "daily", "bursty"
    assert all(plan.take(site.key, 2, tier=tier) for tier in names)
    plan.block(site.key, 60)
    assert {plan.take(site.key, tier=tier).reason for tier in names} == {"blocked"}
    plan.reset(site.key)
    assert [plan.check(site.key, tier=tier).remaining for tier in names] == [100, 20, 5]


def test_a_block_outlives_a_change_of_algorithm(site):
    site.serve({"api": "10/minute"}).keyed("api").block(site.key, 60)
    changed = site.serve({"api": {"algorithm": "sliding_window", "limit": "10/minute"}}).keyed("api")
    assert (changed.take(site.key).reason, changed.take(site.key).retry_after) == ("blocked", 60)


@pytest.mark.parametrize(
    "limiter",
    [{"limit": "100/day"}, {"limit": "100/day", "algorithm": "fixed_window"}, {"limit": "10/s"}],
    ids=str,
)
@pytest.mark.parametrize("other", [None, "daily"])
def test_a_take_on_another_tier_wipes_no_month(january, limiter, other):
    client, clock = january({"plan": limiter | {"tiers": {"pro": "5000/month", "daily": "200/day"}}})
    plan = client.keyed("plan")
    assert plan.take("ann", 5000, tier="pro")
    clock.advance(DAY)
    assert plan.take("ann", tier=other)
    assert not plan.take("ann", tier="pro")


def test_a_check_on_another_tier_gives_nothing_back(january):
    plan = january({"plan": {"limit": "5/hour", "tiers": {"pro": "1000/day"}}})[0].keyed("plan")
    assert plan.take("ann", 5)
    assert plan.check("ann", tier="pro").remaining == 995
    assert not plan.check("ann")


def test_an_override_with_a_burst_takes_over_the_quota_once(january):
    client, clock = january({"plan": "1000/month"})
    assert client.keyed("plan").take("ann", 1000)
    client.set_override("plan", "ann", "2000/month", burst=2000)
    assert client.keyed("plan").check("ann").remaining == 1000
    clock.advance(20 * DAY)
    client.keyed("plan").take("bob")
    assert client.keyed("plan").check("ann").remaining == 2000


def test_usage_that_a_bucket_took_over_does_not_come_back_next_month(january):
    bursty = {"limit": "1000/month", "burst": 1000}
    client, clock = january({"plan": {"limit": "1000/month", "tiers": {"bursty": bursty}}})
    clock.advance(30 * DAY)
    assert client.keyed("plan").take("ann", 1000)
    assert not client.keyed("plan").check("ann", tier="bursty")
    clock.advance(DAY)
    assert client.keyed("plan").take("ann", 1000)
