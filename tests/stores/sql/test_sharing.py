"""Threads, tasks and processes on one database."""

import asyncio
import pickle
import random
import threading
import time

import pytest

from ratelimit import KeyedTokenBucket
from ratelimit._stores.sql.database import Database
from tests.support.backends import MODES, in_thread
from tests.support.internals import backend_of
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import Rule
from tests.support.server import ServerProcess
from tests.support.workers import reach_every_worker, take

HUNDRED = Rule("token_bucket", 100, 3600)


@pytest.fixture
def transactions(monkeypatch):
    """The names of each transaction that has begun on any."""
    transact, begun = Database.transact, []

    def noted(database, names, *more, **options):
        if names:
            begun.append(names)
        return transact(database, names, *more, **options)

    monkeypatch.setattr(Database, "transact", noted)
    return begun


def test_threads_that_wait_share_a_transaction(place, transactions):
    limiter = place.limiter(store := place.open(), "sync", HUNDRED)
    limiter.check("k")
    with place.locked():
        takes = [limiter.start("take", "k")]
        eventually(lambda: len(transactions) == 2)
        takes += [limiter.start("take", "k") for _ in range(20)]
        eventually(lambda: len(backend_of(store)._jobs.get().waiting) == 20)
    assert sorted(one.result(PATIENCE).remaining for one in takes) == list(range(79, 100))
    assert len(transactions) == 3


def test_tasks_share_a_transaction_and_their_loop_runs_on_while_it_waits(place, loop, transactions):
    limiter = place.limiter(place.open(), "async", HUNDRED)
    limiter.check("k")

    async def crowd():
        return await asyncio.gather(*(limiter.limiter.take("k") for _ in range(50)))

    with place.locked():
        takes = loop.submit(crowd)
        eventually(lambda: len(transactions) == 2)
        loop.call(asyncio.sleep, 0.01)
        assert not takes.done()
    assert sorted(one.remaining for one in takes.result(PATIENCE)) == list(range(50, 100))
    assert len(transactions) == 2


def test_a_thread_that_was_decided_for_does_not_wait_for_the_next_transaction(file, monkeypatch):
    limiter, transact = file.limiter(store := file.open(), "sync", HUNDRED), Database.transact
    turns, waiting = threading.Semaphore(0), backend_of(store)._jobs.get().waiting

    def held(database, names, *more):
        assert not names or turns.acquire(timeout=PATIENCE)
        return transact(database, names, *more)

    monkeypatch.setattr(Database, "transact", held)
    first = in_thread(lambda: limiter.take("k"))
    eventually(lambda: turns._cond._waiters)
    answered = []

    def twice():
        answered.append(limiter.take("k"))
        limiter.take("k")

    others = [in_thread(twice) for _ in range(10)]
    try:
        eventually(lambda: len(waiting) == 10)
        turns.release(2)
        eventually(lambda: len(answered) == 10)
    finally:
        turns.release(20)
    for one in first, *others:
        one.result(PATIENCE)


def test_a_lock_that_is_kept_gets_each_policys_answer_and_never_fails_open(place, monkeypatch):
    for module in "sqlite", "postgres":
        monkeypatch.setattr(f"ratelimit._stores.sql.{module}.LONGEST_WAIT", 0)
    store, rule = place.open(timeout=0.6), Rule("token_bucket", 2, 3600)
    assert place.limiter(place.open(), "sync", rule).take("k").remaining == 1
    with place.locked():
        for mode in MODES:
            opened, closed = (place.limiter(store, mode, rule, fail=fail) for fail in ("open", "closed"))
            answers = [opened.take(mode) for _ in range(3)]
            assert [(one.allowed, one.degraded) for one in answers] == [(True, True)] * 2 + [(False, True)]
            assert closed.take("k").reason == "overload"
    assert all("is locked by another process" in str(error) for error in place.errors)
    assert eventually(lambda: closed.take("k")).remaining == 0


def test_a_pickled_limiter_shares_the_count(place):
    limiter = KeyedTokenBucket(1, 5, per=3600, store=place.open(clock=None, on_error=None), name="api")
    assert limiter.take("k").remaining == 4
    code = f"import pickle; print(pickle.loads({pickle.dumps(limiter)!r}).take('k').remaining)"
    assert place.together([code]) == ["3"]


def test_processes_make_the_schema_at_once_and_admit_exactly_the_limit(place):
    code = "api = bucket(150); print(sum(api.allow('k') for _ in range(60))); assert not errors, errors"
    assert sum(map(int, place.together([code] * 4))) == 150


def test_forks_amid_busy_threads_lose_no_count(place):
    code = """
        import asyncio, threading, warnings
        from ratelimit import aio
        warnings.simplefilter("ignore", DeprecationWarning)
        api, stop, taken = bucket(10**6), threading.Event(), []
        tasks = aio.KeyedTokenBucket(1, 10**6, per=3000, store=store, name="api", fail="closed")
        def work():
            while not stop.is_set():
                taken.append(api.allow("k"))
        taken.append(asyncio.run(tasks.allow("k")))
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(6):
            if not (pid := os.fork()):
                os._exit(not (api.allow("k") and asyncio.run(tasks.allow("k"))))
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        for thread in threads:
            thread.join()
        assert all(taken) and not errors, errors
        print(10**6 - api.check("k").remaining - len(taken))
    """
    assert place.together([code]) == ["12"]


def test_killed_writers_lose_nothing_that_was_admitted_and_tear_no_group(place):
    code = """
        log = KeyedSlidingWindow(10**4, 3000, store=store, name="log", fail="closed")
        api = bucket(10**4)
        while take_all([(api, "k"), (log, "k")]):
            os.write(1, b".")
    """
    dice, admitted, kills = random.Random(1), 0, 0
    for _ in range(2):
        writers = [place.spawn(code) for _ in range(3)]
        admitted += sum(len(writer.stdout.read(40)) for writer in writers)
        for writer in writers:
            time.sleep(dice.uniform(0, 0.02))
            writer.kill()
            admitted, kills = admitted + len(writer.stdout.read()), kills + 1
    store = place.open(clock=None)
    rules = {"api": Rule("token_bucket", 1, 3000, 10**4), "log": Rule("sliding_window", 10**4, 3000)}
    (left,) = {place.limiter(store, "sync", rule, name).check("k").remaining for name, rule in rules.items()}
    assert 240 <= admitted <= 10**4 - left <= admitted + kills


def test_workers_share_one_count(place, tmp_path):
    (config := tmp_path / "limits.yaml").write_text("store_timeout: 20s\nlimiters: {api: 5/day}")
    with ServerProcess("--config", str(config), "--store", place.url, "--workers", "2") as server:
        channels = reach_every_worker(server)
        answers = [take(channel) for _ in range(5) for channel in channels]
        for channel in channels:
            channel.close()
    assert sum(answer.allowed for answer in answers) == 5
    assert server.process.returncode == 0


def test_a_newer_format_is_refused_and_not_written_to(place):
    assert place.limiter(place.open(), "sync").take("k")
    place.query("UPDATE ratelimit_meta SET value = 2 WHERE name = 'version'")
    assert not place.limiter(place.open(), "sync", fail="closed").take("other")
    assert "is from a newer release: it has format 2" in str(place.errors[0])
    assert place.count("ratelimit_states") == 1
