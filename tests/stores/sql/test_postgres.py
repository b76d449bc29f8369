"""Postgres's clock, locks, rights and faults, and a pooler before it."""

import threading
import time

import psycopg
import pytest

from ratelimit._stores.sql.postgres import _LOCK_CLASS, _LOCKS
from ratelimit._stores.sql.rows import Rows
from tests.stores.sql.conftest import Schema
from tests.support.backends import MODES
from tests.support.cli import assert_fails, run
from tests.support.polling import PATIENCE, eventually
from tests.support.postgres import PgBouncer, PostgresServer
from tests.support.proxy import Proxy
from tests.support.rules import Rule
from tests.support.stores import exact_again

TWO = Rule("token_bucket", 2, 3600)
OVERLAPPING = """
    api = bucket(200)
    keys = [(api, str(key)) for key in range(12)][::{}]
    print(sum(bool(take_all(keys)) for _ in range(80)))
    assert not errors, errors
"""


@pytest.fixture(scope="module")
def own_server():
    with PostgresServer(max_connections=12) as server:
        rules = server.home / "data" / "pg_hba.conf"
        rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())
        server.query("SELECT pg_reload_conf()")
        server.query("CREATE USER guarded PASSWORD 'right-hunter2'")
        yield server


@pytest.fixture
def own(own_server, loop, clock, prefix):
    with Schema(own_server, loop, clock, prefix) as place:
        yield place


def test_the_time_is_the_databases(schema, monkeypatch):
    limiter, real = schema.limiter(schema.open(clock=None), "sync", TWO), time.time_ns
    assert limiter.take("k", 2)
    monkeypatch.setattr(time, "time_ns", lambda: real() + 86_400 * 10**9)
    assert not limiter.take("k")
    client = schema.client({"plan": "5/day"}, clock=None)
    assert client.set_override("plan", "k", "9/day", ttl=600).expires_at < real() / 10**9 + 601
    assert client.keyed("plan").check("k").limit == 9


def test_groups_in_opposite_orders_never_deadlock(schema):
    assert sum(map(int, schema.together([OVERLAPPING.format(order) for order in (1, -1, -1)]))) == 200
    assert "deadlock" not in (schema.server.home / "log").read_text()


def test_it_is_exact_behind_a_pooler_and_leaves_nothing_in_its_sessions(own):
    with PgBouncer(own.server, pool_size=2) as pooler:
        codes = [OVERLAPPING.format(order) for order in (1, -1, -1)]
        assert sum(map(int, own.together(codes, pooler.url))) == 200
        assert own.count("pg_locks WHERE locktype = 'advisory'") == 0
        for setting in "lock_timeout", "statement_timeout", "idle_in_transaction_session_timeout":
            assert pooler.query(f"SHOW {setting}") == [("0",)]


def test_many_short_waits_for_locks_are_no_outage(own):
    api = own.client({"api": "5/day"}, timeout=1)
    charges, held = [("api", str(key)) for key in range(60)], threading.Event()
    assert api.take_all(charges)

    def release_slowly():
        with own.connect() as connection:
            connection.execute(f"SELECT pg_advisory_lock({_LOCK_CLASS}, n) FROM generate_series(0, 1023) n")
            held.set()
            for number in range(_LOCKS):
                connection.execute("SELECT pg_advisory_unlock(%s::int, %s::int)", (_LOCK_CLASS, number))
                time.sleep(0.15 if number % 128 == 0 else 0)

    (holder := threading.Thread(target=release_slowly)).start()
    held.wait(PATIENCE)
    api.take_all(charges)
    holder.join()
    assert not any(error.is_outage for error in own.errors)


@pytest.mark.parametrize("hang_up", [True, False])
def test_a_decision_whose_reply_is_lost_is_not_run_again(schema, monkeypatch, hang_up):
    with Proxy(schema.server) as proxy:
        url = schema.url.replace(f":{schema.server.port}", ":" + proxy.url.rpartition(":")[2])
        limiter, changes = schema.limiter(schema.open(url, timeout=1), "sync"), Rows.changes
        exact_again(limiter, "k")

        def before_commit(rows):
            if statements := changes(rows):
                proxy.lose_next_reply(hang_up=hang_up)
            return statements

        monkeypatch.setattr(Rows, "changes", before_commit)
        assert limiter.take("k").degraded
        assert exact_again(limiter, "k").remaining == 9


def assert_an_outage(place, store):
    for mode in MODES:
        opened, closed = (place.limiter(store, mode, TWO, fail=fail) for fail in ("open", "closed"))
        assert [(one.allowed, one.degraded) for one in map(opened.take, "kkk")] == [(True, True)] * 3
        assert closed.take("k").reason == "outage"


def test_a_crash_is_an_outage_and_loses_nothing(own):
    limiter, idle = (own.limiter(store := own.open(), "sync"), own.limiter(own.open(), "sync"))
    assert [limiter.take("k").remaining, idle.take("k").remaining] == [9, 8]
    own.server.stop()
    try:
        assert_an_outage(own, store)
    finally:
        own.server.start()
    assert exact_again(limiter, "k").remaining == 8
    result = idle.take("k")
    assert (result.remaining, result.degraded) == (7, False)


def test_a_frozen_server_is_an_outage(own):
    limiter = own.limiter(store := own.open(timeout=0.5), "sync")
    exact_again(limiter, "k")
    assert limiter.take("k")
    with own.server.frozen():
        assert_an_outage(own, store)
    assert exact_again(limiter, "k").remaining == 9


def test_tables_that_were_dropped_are_made_again(schema):
    limiter = schema.limiter(schema.open(), "sync")
    assert limiter.take("k")
    schema.query("DROP TABLE ratelimit_pages, ratelimit_states, ratelimit_meta")
    assert exact_again(limiter, "k").remaining == 10


def test_a_server_out_of_connections_does_not_fail_open(own):
    import psycopg

    limiter, crowd = own.limiter(own.open(), "sync", TWO), []
    with pytest.raises(psycopg.OperationalError):
        crowd.extend(own.stack.enter_context(own.connect()) for _ in range(13))
    assert [(one.allowed, one.degraded) for one in map(limiter.take, "kkk")][1:] == [
        (True, True),
        (False, True),
    ]
    assert "too many clients" in str(own.errors[0])
    crowd.pop().close()
    assert exact_again(limiter, "k").remaining == 2


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("guarded:wrong-hunter2@{}/postgres", "password authentication failed"),
        ("guarded@{}/postgres", "no password"),
        ("guarded:right-hunter2@{}/missing", 'database "missing" does not exist'),
        ("guarded:right-hunter2@{}/postgres?options=-csearch_path%3Dpg_catalog", "permission denied"),
        ("guarded:right-hunter2@{}/postgres?sslmode=requir", "invalid sslmode"),
        ("guarded:right-hunter2@{}/postgres?sslmode=require", "does not support SSL"),
    ],
)
def test_a_mistake_in_the_set_up_stops_a_server_and_does_not_fail_open(own, tmp_path, url, cause):
    url = "postgresql://" + url.format(f"127.0.0.1:{own.server.port}")
    limiter = own.limiter(own.open(url), "sync", TWO)
    assert [limiter.allow("k") for _ in range(3)] == [True, True, False]
    (config := tmp_path / "limits.yaml").write_text("limiters: {api: 5/day}")
    outcome = run("serve", "--config", str(config), "--store", url, "--listen", "127.0.0.1:0")
    assert_fails(outcome, 2, cause)
    assert "hunter2" not in outcome.stderr + repr(own.errors)


@pytest.mark.usefixtures("eager_sweeps")
def test_a_user_who_may_create_nothing_uses_the_tables_that_exist(own, clock):
    own.limiter(own.open(), "sync").check("k")
    own.query(f"GRANT USAGE ON SCHEMA {own.name} TO guarded")
    own.query("GRANT SELECT ON ratelimit_meta TO guarded")
    own.query("GRANT SELECT, INSERT, UPDATE, DELETE ON ratelimit_states, ratelimit_pages TO guarded")
    limiter = own.limiter(own.open(own.url.replace("app@", "guarded:right-hunter2@")), "sync")
    assert limiter.take("k").remaining == 9
    clock.advance(86_400)
    eventually(lambda: limiter.check("k") and own.count("ratelimit_states") == 0)
    assert own.errors == []


def test_a_pooler_that_refuses_the_url_or_has_no_free_session_is_no_outage(own):
    def allowed(url):
        limiter = own.limiter(own.open(url, timeout=0.2), "sync", TWO)
        return [limiter.allow("ann") for _ in range(3)]

    with PgBouncer(own.server, pool_size=1) as pooler:
        assert allowed(f"{pooler.url}?options=-csearch_path%3Dpublic") == [True, True, False]
        with psycopg.connect(pooler.url) as other:
            other.execute("SELECT 1")  # Its transaction keeps the pool's one session.
            assert allowed(pooler.url) == [True, True, False]
