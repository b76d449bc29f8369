"""A task that is left waiting on an event loop that has stopped holds up nobody."""

import asyncio
import gc
import weakref

import pytest

import ratelimit
from ratelimit import MemoryStore, aio
from tests.support.backends import MODES, MODULES, Driver, asleep
from tests.support.polling import PATIENCE

TURN = 100


@pytest.fixture
def build(clock):
    store = MemoryStore(clock=clock)
    return lambda library: library.TokenBucket(1, 3, per=TURN, store=store, name="api")


@pytest.fixture(params=MODES)
def limiter(request, build, loop):
    """An empty bucket."""
    limiter = Driver(build(MODULES[request.param]), loop if request.param == "async" else None)
    assert limiter.take(3)
    return limiter


@pytest.fixture
def other_loop():
    other = asyncio.new_event_loop()
    other.set_exception_handler(lambda *_: None)  # It would log the task that is left behind.
    yield other
    other.close()


def leave_waiting(loop, limiter, n=1):
    task = loop.create_task(limiter.wait(n))
    loop.run_until_complete(asyncio.sleep(0))
    assert not task.done()
    return task


def test_a_later_wait_gets_the_room_and_the_abandoned_waiters_are_forgotten(
    limiter, build, other_loop, clock
):
    abandoned = weakref.WeakSet(leave_waiting(other_loop, build(aio)) for _ in range(3))
    other_loop.close()
    clock.advance(TURN)
    assert limiter.wait(timeout=PATIENCE)
    gc.collect()
    assert not abandoned


def test_those_already_in_line_move_up_in_order_when_the_loop_closes(limiter, build, other_loop, clock):
    leave_waiting(other_loop, build(aio))

    # This blocks the loop, so its task stays first in line but cannot renew its ticket, which lapses.
    async def queue_up():
        clock.advance(2 * TURN)
        for count in (1, 2, 3, 4):
            waiters.append(limiter.start_wait())
            asleep(count)
        waiters.pop(0).cancel()  # The next must take over its watch.
        asleep(3)
        other_loop.stop()  # Before its task gets another turn.

    waiters = []
    other_loop.run_until_complete(queue_up())
    other_loop.close()
    assert waiters[0].result()
    assert waiters[1].result()
    asleep(1)
    clock.advance(TURN)
    assert waiters[2].result()


def test_an_abandoned_ticket_holds_its_place_until_it_lapses(limiter, build, other_loop, clock):
    clock.advance(TURN)  # Room for one, but not for the first in line.
    leave_waiting(other_loop, build(aio), 3)
    other_loop.close()
    clock.advance(1.4)
    with pytest.raises(ratelimit.WaitTimeoutError):
        limiter.wait(timeout=0, priority=-2)  # Below the next, in case this ticket is handed in late.
    clock.advance(0.1)
    assert limiter.wait(timeout=0, priority=-1)


def test_a_waiter_on_a_paused_loop_is_passed_and_goes_on_when_it_runs_again(
    limiter, build, other_loop, clock
):
    paused = leave_waiting(other_loop, build(aio))
    clock.advance(TURN)
    assert limiter.wait(timeout=PATIENCE)
    with pytest.raises(ratelimit.WaitTimeoutError):
        limiter.wait(timeout=1)
    clock.advance(TURN)
    assert other_loop.run_until_complete(asyncio.wait_for(paused, PATIENCE))
