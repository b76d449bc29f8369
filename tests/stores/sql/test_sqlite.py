"""The faults of a file."""

import random
import time

import pytest

from tests.support.cli import assert_fails, run
from tests.support.rules import Rule

DAY = 86_400
LOG = Rule("sliding_window", 300, 30 * DAY)


def test_only_its_owner_can_read_the_file(file):
    file.limiter(file.open(), "sync").take("k")
    modes = {one.name: one.stat().st_mode & 0o777 for one in file.path.parent.glob("limits.db*")}
    assert modes == dict.fromkeys(["limits.db", "limits.db-wal", "limits.db-shm"], 0o600)


DAMAGE = {
    "text": lambda data: b"limiters: {api: 5/day}\n" * 50,
    "cut short": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data[:-8192] + random.Random(0).randbytes(4096) + data[-4096:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_gets_a_clear_error_and_is_left_alone(file, clock, tmp_path, damage):
    limiter = file.limiter(store := file.open(), "sync")
    for key in range(500):
        limiter.take(f"{key:0100}")
    store.close()
    file.path.write_bytes(damaged := DAMAGE[damage](file.path.read_bytes()))
    clock.advance(1)
    store = file.open()
    assert not file.limiter(store, "sync", fail="closed").take("k")
    store.close()
    assert f"the SQLite file {file.path} is damaged" in str(file.errors[0])
    (config := tmp_path / "limits.yaml").write_text("limiters: {api: 5/day}")
    assert_fails(
        run("serve", "--config", str(config), "--store", file.url, "--listen", "127.0.0.1:0"), 2, "damaged"
    )
    assert file.path.read_bytes() == damaged


def test_on_a_full_disk_a_spent_key_stays_denied_and_nothing_is_lost(file):
    code = """
        import resource, time
        from ratelimit._stores.sql import database
        database._SWEEP_INTERVAL = 0
        strict, lax = bucket(5), bucket(5, fail="open")
        assert strict.take("spent", 5) and strict.take("k", 2)
        # A second connection keeps the log from being moved into the file.
        other = KeyedTokenBucket(1, 5, per=3000, store=kind(url, prefix=prefix), name="api")
        other.check("k")
        size, unbounded = os.path.getsize(url.removeprefix("sqlite:///") + "-wal"), resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, unbounded))
        assert not lax.take("spent")
        assert strict.take("k").reason == "overload"
        assert "cannot write the SQLite file" in str(errors[0]), errors
        assert not any(lax.take("spent") for _ in range(20))
        assert not KeyedTokenBucket(1, 5, per=3000, store=kind(url, prefix=prefix), name="api").take("spent")
        resource.setrlimit(resource.RLIMIT_FSIZE, (unbounded, unbounded))
        while not (result := strict.take("k")):
            time.sleep(0.01)
        print(result.remaining)
    """
    assert file.together([code]) == ["2"]
    assert file.query("PRAGMA integrity_check") == [("ok",)]


def test_the_write_ahead_log_stays_bounded_under_busy_writers(file):
    code = """
        api, path, most = bucket(10**6), url.removeprefix("sqlite:///") + "-wal", 0
        for step in range(1200):
            assert take_all([(api, f"{(step + part * 31) % 300:0800}") for part in range(4)]), errors
            most = max(most, os.path.getsize(path))
        print(most)
    """
    assert max(map(int, file.together([code] * 4))) < 40_000_000


def spend(file, clock):
    log = file.limiter(store := file.open(), "sync", LOG)
    for _ in range(300):
        clock.advance(1)
        assert log.take("ann")
    store.close()


@pytest.mark.usefixtures("eager_sweeps")
@pytest.mark.parametrize("starts", [1, 2])
def test_a_start_with_the_clock_a_year_ahead_loses_nothing(file, clock, starts):
    spend(file, clock)
    clock.advance(365 * DAY)
    for _ in range(starts):
        log = file.limiter(store := file.open(), "sync", LOG)
        assert all(log.take(key, 100) for key in ("bob", "ann"))
        store.close()
    clock.advance(-365 * DAY)
    log = file.limiter(file.open(), "sync", LOG)
    assert [log.check(key).remaining for key in ("ann", "bob")] == [0, 300]
    assert file.errors == []


@pytest.mark.usefixtures("eager_sweeps")
def test_a_clock_that_is_corrected_while_the_process_runs_loses_nothing(file, monkeypatch):
    real, ahead = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + ahead[0] * 10**9)
    log = file.limiter(file.open(clock=None), "sync", LOG)
    assert log.take("ann", 200)
    ahead[0] = 365 * DAY
    assert all(log.take("bob", 100) for _ in range(3))
    ahead[0] = 0
    assert [log.check(key).remaining for key in ("ann", "bob")] == [100, 300]


def test_what_was_set_aside_after_a_pause_is_dropped_a_week_later(file, clock):
    spend(file, clock)
    tables = []
    for _ in range(10):
        clock.advance(0.9 * DAY if tables else 2 * DAY)
        store = file.open()
        assert not file.limiter(store, "sync", LOG).take("ann")
        store.close()
        tables.append(file.count("sqlite_master WHERE name LIKE '%aside'"))
    assert (tables[0], tables[-1]) == (2, 0)


def remaining_at_starts(file, clock, days):
    """Start once after each step of so many days, and take one unit of a limit of 100 in 300 days."""
    for step in days:
        clock.advance(step * DAY)
        limiter = file.limiter(store := file.open(), "sync", Rule("sliding_window", 100, 300 * DAY))
        yield limiter.take("ann").remaining
        store.close()


@pytest.mark.usefixtures("eager_sweeps")
@pytest.mark.parametrize(
    ("days", "remaining"),
    [
        ([0, 3, 0, -1, 1], [99, 98, 97, 96, 95]),
        ([0, 3, 0, -2, 2], [99, 98, 97, 98, 96]),
        ([0, 365, 2, -365], [99, 99, 98, 98]),
    ],
    ids=["a little behind after a pause", "far behind after a pause", "ahead for days"],
)
def test_no_wrong_clock_destroys_what_was_counted_under_the_right_one(file, clock, days, remaining):
    assert list(remaining_at_starts(file, clock, days)) == remaining
