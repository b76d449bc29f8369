"""Waiters in one process queue in order, local or remote, on threads or tasks.

Periods are long, so that only the manual clock ever ends a sleep.
"""

import threading
import time

import pytest

import ratelimit
from ratelimit import WaitCancelledError, WaitTimeoutError
from tests.support.backends import MODES, ROUTES, asleep
from tests.support.internals import waiting
from tests.support.polling import PATIENCE
from tests.support.rules import Rule

TURN = 100
"""Seconds in which the buckets here gain one unit."""


@pytest.fixture(params=ROUTES)
def backend(request, backends):
    yield backends(request, "memory", request.param)
    assert waiting() == 0


@pytest.fixture(params=MODES)
def bucket(request, backend):
    """`bucket(burst)` is a keyed bucket whose key "key" is empty."""

    def build(burst=1):
        limiter = backend.limiter(Rule("token_bucket", 1, TURN, burst), request.param)
        assert limiter.take("key", burst)
        return limiter

    return build


def queue_up(limiter, *costs):
    waiters = []
    for n in costs:
        waiters.append(limiter.start_wait("key", n))
        asleep(len(waiters))
    return waiters


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("route", ROUTES)
def test_a_herd_of_20_passes_in_order_in_19_turns_with_about_40_calls(
    request, backends, redis_server, route, mode
):
    backend = backends(request, "redis", route)
    limiter = backend.limiter(Rule("token_bucket", 1, TURN, 1), mode)
    assert limiter.check("key")
    before, began = redis_server.script_calls(), time.monotonic()
    assert limiter.wait("key")
    waiters = queue_up(limiter, *[1] * 19)
    while waiters:
        backend.clock.advance(TURN)
        assert waiters.pop(0).result()
        asleep(len(waiters))
        assert not any(waiter.done() for waiter in waiters)
    renewals = (time.monotonic() - began) / 0.9  # The first in line asks this often to keep its ticket.
    assert 20 <= redis_server.script_calls() - before <= 45 + renewals


def test_small_waiters_do_not_overtake_a_large_one(bucket, backend):
    limiter = bucket(5)
    (large,) = queue_up(limiter, 5)
    backend.clock.advance(2 * TURN)
    small = limiter.start_wait("key", 1)
    asleep(2)
    assert limiter.check("key").remaining == 2
    backend.clock.advance(3 * TURN)
    assert large.result()
    asleep(1)
    backend.clock.advance(TURN)
    assert small.result()


@pytest.mark.parametrize("place", [0, 1, 2], ids=["first", "middle", "last"])
def test_a_cancelled_waiter_is_not_charged_and_holds_up_nobody(bucket, backend, place):
    limiter = bucket()
    waiters = queue_up(limiter, 1, 1, 1)
    waiters.pop(place).cancel()
    while waiters:
        asleep(len(waiters))
        backend.clock.advance(TURN)
        assert waiters.pop(0).result()
    backend.clock.advance(TURN)
    assert limiter.take("key")


def test_the_next_waiter_goes_at_once_if_it_fits_when_the_first_leaves(bucket, backend):
    limiter = bucket(5)
    backend.clock.advance(TURN)
    large, small = queue_up(limiter, 5, 1)
    large.cancel()
    assert small.result()


def test_a_queue_holds_up_no_other_key_and_no_other_limiter(bucket):
    limiter, other = bucket(), bucket()
    other.reset("key")
    (waiter,) = queue_up(limiter, 1)
    assert limiter.wait("another key", timeout=PATIENCE)
    assert other.wait("key", timeout=PATIENCE)
    waiter.cancel()


def test_a_waiter_whose_unit_was_taken_sleeps_again(bucket, backend):
    limiter = bucket(2)
    (waiter,) = queue_up(limiter, 2)
    backend.clock.advance(TURN)
    assert limiter.take("key")
    backend.clock.advance(TURN)
    asleep(1)
    assert not waiter.done()
    backend.clock.advance(TURN)
    assert waiter.result().remaining == 0


def test_a_waiter_times_out_in_the_queue_uncharged_and_the_queue_goes_on(bucket, backend):
    limiter = bucket(5)
    backend.clock.advance(TURN)
    (first,) = queue_up(limiter, 5)
    with pytest.raises(WaitTimeoutError):
        limiter.wait("key", timeout=0.01)
    assert limiter.check("key").remaining == 1
    asleep(1)
    backend.clock.advance(4 * TURN)
    assert first.result()


def test_an_impossible_n_is_refused_at_once_even_behind_a_queue(bucket):
    limiter = bucket()
    (first,) = queue_up(limiter, 1)
    try:
        for n, error in (0, ratelimit.InvalidNError), (2, ratelimit.ExceedsLimitError):
            assert isinstance(limiter.start("wait", "key", n).exception(PATIENCE), error)
    finally:
        first.cancel()


def test_a_wait_that_is_already_cancelled_charges_nothing(backend):
    limiter = backend.limiter(Rule("token_bucket", 1, TURN), "sync")
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(WaitCancelledError):
        limiter.wait("key", cancel=cancel)
    assert limiter.take("key")


def test_a_timeout_that_is_not_a_number_is_refused(bucket):
    error = bucket().start("wait", "key", timeout=float("nan")).exception(PATIENCE)
    assert isinstance(error, ValueError)


def test_threads_and_tasks_share_one_queue(backend):
    rule = Rule("token_bucket", 1, TURN)
    limiters = [backend.limiter(rule, mode, name="shared queue") for mode in MODES]
    assert limiters[0].take("key")
    waiters = []
    for limiter in limiters * 2:
        waiters.append(limiter.start_wait("key"))
        asleep(len(waiters))
    while waiters:
        backend.clock.advance(TURN)
        assert waiters.pop(0).result()
        asleep(len(waiters))


def test_on_the_real_clock_a_thread_sleeps_until_its_unit_is_there():
    limiter = ratelimit.TokenBucket(50, 1)
    began = time.time()
    assert all(limiter.wait(timeout=PATIENCE) for _ in range(3))
    assert time.time() - began >= 0.039


async def test_on_the_real_clock_a_task_sleeps_until_its_unit_is_there():
    limiter = ratelimit.aio.TokenBucket(50, 1)
    began = time.time()
    assert all([await limiter.wait(timeout=PATIENCE) for _ in range(3)])
    assert time.time() - began >= 0.039
