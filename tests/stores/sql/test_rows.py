"""What the tables hold: long logs in pages, odd keys, overrides and the history, and nothing expired."""

import random
from fractions import Fraction

import pytest

from ratelimit import KeyedSlidingWindow, MemoryStore
from ratelimit._stores.sql.rows import Rows
from tests.support.internals import (
    BLOCKING,
    LATEST,
    LOOK,
    REFUND,
    TAKE,
    Charge,
    Group,
    Limit,
    backend_of,
    build_rule,
    run_sync,
)
from tests.support.rules import Rule

API = {"api": "5/day"}
TICK = Fraction(1, 1_000_000)


@pytest.mark.parametrize("seed", range(2))
def test_a_long_log_answers_as_in_memory_whichever_process_is_asked(place, clock, monkeypatch, seed):
    if seed:  # Many pages, and a cache that keeps losing them.
        monkeypatch.setattr("ratelimit._stores.sql.rows._PAGE_ENTRIES", 8)
        monkeypatch.setattr("ratelimit._stores.sql.rows._MOST_KEPT_PAGES", 60)
    dice, limit = random.Random(seed), Limit("log", build_rule("sliding_window", 2500, 600 * TICK))
    memory, replicas, times, pages = MemoryStore(clock=clock), [place.open(), place.open()], [], 0

    def on_both(act):
        expected, found = (run_sync(act(backend_of(store))) for store in (memory, dice.choice(replicas)))
        assert found == expected

    def ask(*charges):
        groups = [Group([Charge(limit, "k", n, mode, at=at)]) for n, mode, at in charges]
        on_both(lambda backend: backend.decide(BLOCKING, groups))

    for step in range(1300):
        clock.advance({600: 300, 800: 700}.get(step, dice.choice([0, 1, 1, 2, 3])) * TICK)
        times.append(backend_of(memory).begin())
        charges = [(dice.randint(1, 9), TAKE, LATEST)]
        if (throw := dice.random()) < 0.3:
            charges.append((dice.randint(1, 9), REFUND, dice.choice(times[-400:])))
        elif throw < 0.305:
            charges.append((dice.randint(1, 900), REFUND, LATEST))
        ask(*charges, (dice.randint(1, 2500), LOOK, LATEST))
        if step == 1100:
            on_both(lambda backend: backend.reset(BLOCKING, limit, "k"))
            assert place.count("ratelimit_pages") == 0
        if step % 100 == 99:
            ((named,),) = place.query("SELECT coalesce(length(pages) / 8 - 1, 0) FROM ratelimit_states")
            assert place.count("ratelimit_pages") == named
            pages = max(pages, named)
    assert pages >= 2


def test_a_take_writes_little_of_a_long_log(file, clock, monkeypatch):
    changes, sizes = Rows.changes, []

    def measured(rows):
        statements = changes(rows)
        sizes.append(sum(len(one) for _, values in statements for one in values if isinstance(one, bytes)))
        return statements

    monkeypatch.setattr(Rows, "changes", measured)
    log = KeyedSlidingWindow(2000, 2, store=file.open(), name="log")
    for _ in range(2500):
        clock.advance(0.001)
        assert log.take("k")
    assert file.query("SELECT sum(length(entries)) FROM ratelimit_pages")[0][0] > 40_000
    assert max(sizes) < 4000


@pytest.mark.usefixtures("eager_sweeps")
def test_expired_rows_and_pages_are_deleted_and_live_ones_stay(place, clock):
    client = place.client({"log": {"algorithm": "sliding_window", "limit": "300/minute"}, **API})
    ann = place.limiter(place.open(), "sync", Rule("token_bucket", 5, 86_400), "bucket")
    for _ in range(300):
        clock.advance(0.01)
        client.keyed("log").take("k")
    client.keyed("log").block("eve", 60)
    client.reserve([("log", "bob")])
    client.set_override("api", "vip", "9/day")
    client.set_override("api", "vip", "8/day", ttl=60)
    assert all([ann.take("ann"), ann.take("ann", 4)])
    client.top()
    assert place.count("ratelimit_pages") > 0
    clock.advance(12 * 3600)  # Ann's first take has been refilled, so her row is looked at.
    assert [ann.check("ann").remaining for _ in range(3)] == [2] * 3
    assert place.count("ratelimit_pages") == 0
    names = [name.split(b":")[-1] for (name,) in place.query("SELECT name FROM ratelimit_states")]
    assert sorted(names) == [b"@overrides", b"ann"]


def test_odd_keys_count_apart(place):
    keys = [
        "\0",
        "a\0b",
        "a",
        "\0" * 1024,
        "\0" * 1023,
        "é" * 512,
        "?",
        "%s",
        "%",
        "'",
        '"',
        "\\",
        "{}",
        "$$",
    ]
    client = place.client(API, prefix="it's 100%?:")
    for key in keys:
        client.set_override("api", key, "7/day")
    other = place.client(API, prefix="it's 100%?:")
    assert [other.keyed("api").take(key, 2).remaining for key in keys] == [5] * len(keys)
    assert {one.key for one in other.list_overrides()} == set(keys)
    other.keyed("api").reset_all()
    assert [client.keyed("api").check(key).remaining for key in keys] == [7] * len(keys)
    assert place.errors == []


def test_a_reset_of_all_keys_spares_other_limiters_and_prefixes(place):
    rule = Rule("fixed_window", 5, 60)
    api = (client := place.client({"api": "5/day", "api2": "5/day"})).keyed("api")
    for start in range(0, 1100, 50):
        assert client.take_all([("api", str(key)) for key in range(start, start + 50)])
    others = client.keyed("api2"), place.limiter(place.open(prefix=place.prefix + ":api"), "sync", rule)
    assert [other.take("1").remaining for other in others] == [4, 4]
    api.reset_all()
    assert place.count("ratelimit_states WHERE kind = 'counter'") == 2
    assert [other.check("1").remaining for other in others] == [4, 4]


def limits(client, keys):
    client.list_overrides()  # It catches up first, as a server's poll would.
    return [client.keyed("api").check(key).limit for key in keys]


def test_replicas_follow_overrides_until_they_end(place, clock):
    one, other = place.client(API), place.client(API)
    assert limits(other, "ab") == [5, 5]
    for key, ttl in ("a", None), ("b", 60), ("c", None):
        one.set_override("api", key, "9/day", ttl=ttl)
        assert limits(other, key) == [9]
    assert [other.clear_override("api", "c"), one.clear_override("api", "c")] == [True, False]
    clock.advance(60)
    assert limits(one, "abc") == limits(other, "abc") == limits(place.client(API), "abc") == [9, 5, 5]


def test_a_replica_that_missed_changes_reads_all_overrides(place, clock):
    one, other = place.client(API), place.client(API)
    other.set_override("api", "a", "9/day")
    one.clear_override("api", "a")
    one.set_override("api", "b", "8/day")
    clock.advance(3600)
    one.set_override("api", "c", "7/day")
    assert limits(other, "abc") == [5, 8, 7]


@pytest.mark.parametrize("set_since", ["", "b", "bc"])
def test_replicas_converge_after_the_table_was_emptied(place, set_since):
    old, new = place.client(API), place.client(API)
    old.set_override("api", "a", "9/day")
    place.query("DELETE FROM ratelimit_states")
    for key in set_since:
        new.set_override("api", key, "7/day")
    assert limits(old, "abc") == limits(new, "abc") == [7 if key in set_since else 5 for key in "abc"]


def test_top_keys_and_why_add_up_the_replicas(place, clock):
    replicas = place.client(API), place.client(API)
    for client in replicas * 2:
        for _ in range(3):
            client.keyed("api").take("ann")
        client.top()
        clock.advance(20)
    reader = place.client(API)
    assert [(one.key, one.used, one.denied) for one in reader.top()] == [("ann", 5, 7)]
    assert [(one.key, one.denied, one.denied_now) for one in reader.why("ann")] == [("ann", 7, True)]
    clock.advance(2 * 3600)
    assert reader.top(since=3600) == []
