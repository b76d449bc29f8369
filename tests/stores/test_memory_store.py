"""The memory store stays bounded, forgets the right keys, and is safe among threads."""

import subprocess
import sys
import threading
import time

import pytest

import ratelimit
from ratelimit import KeyedFixedWindow, KeyedTokenBucket, MemoryStore, Multi
from tests.support.backends import in_thread
from tests.support.polling import PATIENCE
from tests.support.rules import ALGORITHMS, Rule

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.fixture
def together():
    """Run `work(index)` on eight threads that start as one and switch as often as they can."""

    def run(work):
        barrier = threading.Barrier(8)

        def start(index):
            barrier.wait(PATIENCE)
            return work(index)

        threads = [in_thread(start, index) for index in range(8)]
        return [thread.result(PATIENCE) for thread in threads]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("max_keys", [1, 100, 8192, 10_000])
def test_the_store_never_holds_more_than_max_keys(max_keys, clock):
    store = MemoryStore(max_keys=max_keys, clock=clock)
    limiter = KeyedFixedWindow(1, 60, store=store)
    for index in range(2 * max_keys):
        assert limiter.allow(f"user:{index}")
    assert 0.9 * max_keys <= len(store) <= max_keys
    assert not limiter.allow(f"user:{index}")


def test_limiters_in_one_store_share_its_bound(clock):
    store = MemoryStore(max_keys=10, clock=clock)
    for algorithm in ALGORITHMS:
        limiter = Rule(algorithm, 1, 60).build(ratelimit, store=store)
        assert all(limiter.allow(key) for key in "abcde")
    assert len(store) == 10


@each_algorithm
def test_the_least_recently_used_key_goes_first(algorithm, clock):
    limiter = Rule(algorithm, 5, 60).build(ratelimit, store=MemoryStore(max_keys=3, clock=clock))
    assert all(limiter.allow(key) for key in "abcad")
    assert [limiter.check(key).remaining for key in "abcd"] == [3, 5, 4, 4]


@each_algorithm
@pytest.mark.parametrize("grouped", [False, True], ids=["alone", "in a multi"])
def test_a_key_that_keeps_being_denied_is_not_forgotten(algorithm, grouped, clock):
    limiter = Rule(algorithm, 1, 60).build(ratelimit, store=MemoryStore(max_keys=10, clock=clock))
    if grouped:
        limiter = ratelimit.KeyedMulti(limiter)
    assert limiter.allow("noisy")
    for index in range(100):
        assert limiter.allow(f"user:{index}")
        assert not limiter.allow("noisy")


@each_algorithm
def test_a_check_or_an_impossible_take_stores_nothing_and_evicts_nobody(algorithm, clock):
    store = MemoryStore(max_keys=1, clock=clock)
    limiter = Rule(algorithm, 5, 60).build(ratelimit, store=store)
    assert limiter.check("unknown").remaining == 5
    assert len(store) == 0
    assert limiter.take("known", 2)
    assert limiter.check("unknown")
    assert not limiter.take("unknown", 6)
    assert limiter.check("known").remaining == 3


@each_algorithm
def test_recovered_keys_leave_during_other_calls_and_the_rest_stay(algorithm, clock):
    store = MemoryStore(clock=clock)
    slow = Rule(algorithm, 1, 3600).build(ratelimit, store=store)
    quick = Rule(algorithm, 1, 1).build(ratelimit, store=store)
    # The slow key is the oldest, so a sweep that stops at the first live key would free nothing.
    assert slow.allow("slow")
    assert all(quick.allow(f"user:{index}") for index in range(1000))
    assert len(store) == 1001
    for _ in range(12):
        clock.advance(1)
        assert quick.check("another")
    assert len(store) == 1
    assert not slow.allow("slow")


def test_no_single_call_pays_for_a_whole_sweep(clock):
    store = MemoryStore(clock=clock)
    limiter = KeyedTokenBucket(1, 1, store=store)
    assert all(limiter.allow(f"user:{index}") for index in range(20_000))
    clock.advance(60)
    limiter.check("another")
    assert len(store) > 10_000
    for _ in range(20):
        clock.advance(1)
        limiter.check("another")
    assert len(store) == 0


def test_resets_free_the_keys(clock):
    store = MemoryStore(clock=clock)
    limiter, other = KeyedTokenBucket(1, 1, store=store), KeyedTokenBucket(1, 1, store=store)
    assert all(limiter.allow(key) and other.allow(key) for key in "abc")
    limiter.reset("a")
    assert len(store) == 5
    limiter.reset_all()
    assert len(store) == 3


def test_without_a_clock_the_store_keeps_unix_time():
    before = time.time()
    reset_at = KeyedFixedWindow(1, 1).take("key").reset_at
    assert before < reset_at <= time.time() + 1


@each_algorithm
def test_threads_get_exactly_the_limit(algorithm, clock, together):
    limiter = Rule(algorithm, 2000, 60).build(ratelimit, store=MemoryStore(clock=clock))
    shares = together(lambda _: [limiter.take("key") for _ in range(400)])
    left = sorted(result.remaining for share in shares for result in share if result)
    assert left == list(range(2000))


def test_threads_may_take_reset_evict_and_sweep_at_once(clock, together):
    store = MemoryStore(max_keys=50, clock=clock)
    limiter = KeyedTokenBucket(1, 1, store=store)

    def churn(thread):
        for index in range(300):
            assert limiter.allow(f"{thread}:{index}")
            if index % 50 == thread:
                clock.advance(1)
                limiter.reset_all()
            assert len(store) <= 50

    together(churn)


def test_multis_over_the_same_stores_in_either_order_stay_exact(clock, together):
    small = ratelimit.FixedWindow(500, 60, store=MemoryStore(clock=clock))
    large = ratelimit.FixedWindow(5000, 60, store=MemoryStore(clock=clock))
    orders = Multi(small, large), Multi(large, small)
    assert sum(together(lambda thread: sum(orders[thread % 2].allow() for _ in range(200)))) == 500
    assert large.check().remaining == 4500


def test_a_key_that_keeps_asking_for_too_much_is_not_forgotten(clock):
    limiter = KeyedTokenBucket(1, 3, store=MemoryStore(max_keys=3, clock=clock))
    assert limiter.take("greedy", 3)
    for index in range(5):
        assert not limiter.take("greedy", 4)
        assert limiter.take(f"other{index}")
    assert limiter.check("greedy").remaining == 0


FORKING_PROGRAM = """
import os, signal, threading, ratelimit

limiter = ratelimit.KeyedTokenBucket(1, 1)
def busy():
    while True:
        limiter.check("key")
threading.Thread(target=busy, daemon=True).start()
for _ in range(10):
    if os.fork() == 0:
        signal.alarm(5)
        os._exit(not limiter.check("key"))
    assert os.wait()[1] == 0
"""


def test_a_child_forked_while_a_thread_is_deciding_can_decide_too():
    assert subprocess.run([sys.executable, "-c", FORKING_PROGRAM], check=False).returncode == 0
