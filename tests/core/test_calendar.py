"""Fixed windows that follow the calendar."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

import ratelimit
from ratelimit import FixedWindow
from tests.support.backends import STORES, serving, site_fixture
from tests.support.internals import backend_of
from tests.support.network import free_port

site = site_fixture("memory-sync", "redis-async", "one slot-sync")

WINDOWS = [
    ("day", "Europe/Berlin", "2027-03-28T00:00+01:00", 23),
    ("day", "europe/berlin", "2027-10-31T00:00+02:00", 25),
    ("day", "America/Sao_Paulo", "2018-11-04T01:00-02:00", 23),  # Midnight never came.
    ("day", "America/Sao_Paulo", "2019-02-16T00:00-02:00", 25),  # At midnight it was 23:00 again.
    ("day", "America/Havana", "2023-11-05T00:00-04:00", 25),  # Midnight came twice.
    ("day", "America/St_Johns", "2010-11-07T00:00-02:30", 25),  # At 00:01 it was the day before again.
    ("day", "Pacific/Apia", "2011-12-29T00:00-10:00", 24),  # The next day was skipped.
    ("day", "Australia/Lord_Howe", "2023-10-01T00:00+10:30", 23.5),
    ("day", None, "2028-02-29T00:00Z", 24),
    ("week", None, "2026-12-28T00:00Z", 7 * 24),  # A Monday.
    ("week", "America/New_York", "2027-03-08T00:00-05:00", 7 * 24 - 1),
    ("month", None, "2027-02-01T00:00Z", 28 * 24),
    ("month", "Asia/Kolkata", "2028-02-01T00:00+05:30", 29 * 24),
    ("month", "Pacific/Auckland", "2027-12-01T00:00+13:00", 31 * 24),
    ("year", None, "2028-01-01T00:00Z", 366 * 24),
]


@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_a_window_runs_from_one_local_midnight_to_another(request, kind):
    clock = ratelimit.ManualClock(0)
    store = STORES[kind](request, clock)
    for index, (unit, zone, first, hours) in enumerate(WINDOWS):
        start = datetime.fromisoformat(first).timestamp()
        end = start + hours * 3600
        quota = FixedWindow(2, unit, timezone=zone, store=store, name=f"quota{index}")
        clock.advance(round(start - clock.now()) - 1)
        assert quota.take(2).reset_at == start, first
        clock.advance(1)
        assert quota.take(2).reset_at == end, first
        clock.advance(1800)
        again = FixedWindow(2, unit, timezone=zone, store=store, name=f"quota{index}")
        assert again.take().retry_after == hours * 3600 - 1800, first
        clock.advance(hours * 3600 - 1801)
        assert quota.take().retry_after == 1, first
        clock.advance(1)
        assert quota.take(2), first
    store.close()


def test_a_monthly_plan_with_its_tiers_and_overrides_turns_at_local_midnight(site):
    plan = {"algorithm": "fixed_window", "limit": "5/month", "timezone": "Europe/Berlin"}
    client = site.serve({"plan": {**plan, "tiers": {"pro": "8/month"}}})
    year = datetime.fromtimestamp(site.clock.now(), UTC).year + 1
    march, april = (
        datetime(year, month, 1, tzinfo=ZoneInfo("Europe/Berlin")).timestamp() for month in (3, 4)
    )
    site.clock.advance(march - site.clock.now())
    quota = client.keyed("plan")
    assert quota.take(site.key, 5).reset_at == april
    assert quota.take(site.key, 4, tier="pro").retry_after == (31 * 24 - 1) * 3600
    site.clock.advance(april - march - 1)
    client.set_override("plan", site.key, "9/month", ttl=1)
    held = client.reserve([("plan", site.key, 4)])
    assert (held.remaining, held.reset_at) == (0, april)
    site.clock.advance(1)
    assert quota.take(site.key, 5)
    assert held.cancel()
    assert not quota.take(site.key)


def test_the_local_stand_in_follows_the_same_calendar(stores, clock):
    plan = {"algorithm": "fixed_window", "limit": "10/month", "timezone": "Asia/Tokyo"}
    store = stores.open(f"redis://127.0.0.1:{free_port()}")
    backend_of(store).fallback = backend_of(ratelimit.MemoryStore(clock=clock))
    with serving(store, {"plan": {**plan, "fail": "local", "local_share": 0.5}}) as client:
        first, second = (client.keyed("plan").take("key", 3) for _ in range(2))
    assert (first.allowed, second.allowed, second.degraded) == (True, False, True)
    assert second.reset_at == datetime.fromisoformat("2027-02-01T00:00+09:00").timestamp()


@pytest.mark.parametrize(
    ("window", "zone", "problem"),
    [
        ("fortnight", None, "one of day, week, month, year"),
        (3600, "UTC", "a timezone needs a window"),
        ("day", "Mars/Olympus", "not a time zone"),
        ("day", "Europe", "not a time zone"),
        ("day", "", "not a time zone"),
        ("day", UTC, "must be a name"),
    ],
)
def test_a_wrong_window_or_zone_is_refused(window, zone, problem):
    with pytest.raises(ValueError, match=f"^ratelimit: .*{problem}"):
        FixedWindow(1, window, timezone=zone)
