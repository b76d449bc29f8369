"""Concurrent checks and takes on one client travel together, and no caller's fate is another's."""

import asyncio
import signal
import subprocess
import sys
import threading
import traceback

import pytest

from ratelimit import MemoryStore, Result
from ratelimit_client import AsyncClient, Client, InvalidRequestError, UnknownLimiterError, UnreachableError
from tests.support.backends import in_thread
from tests.support.loop import LoopThread
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import Rule
from tests.support.server import InProcessServer

BATCH, TAKE = "BatchService/Batch", "KeyedResultLimiterService/Take"
LIMIT = 40
FIRST = Result(True, LIMIT, LIMIT - 1)
LANES = 2


class HeldServer(InProcessServer):
    """Notes the keys that reach it, and decides them only while `flowing`."""

    def start(self):
        self.keys, self.flowing = [], asyncio.Event()
        self.flowing.set()
        decide = super().start().dispatcher.decide

        async def held(plan, *rest):
            self.keys += [group.charges[0].key for group in plan.groups]
            await self.flowing.wait()
            return await decide(plan, *rest)

        self.dispatcher.decide = held
        return self

    def hold(self):
        self.loop.call(self.flowing.clear)

    def release(self):
        self.loop.call(self.flowing.set)

    def await_keys(self, count):
        eventually(lambda: len(self.keys) == count, f"{count} keys")

    def calls(self):
        """How often each method was called, by the server's metrics."""
        samples = self.samples()
        return {key[1]: n for key, n in samples.items() if key[0] == "ratelimit_call_duration_seconds_count"}


@pytest.fixture
def server(clock):
    with HeldServer(MemoryStore(clock=clock)) as server:
        server.define("api", Rule("token_bucket", LIMIT, 86_400))
        yield server
        server.release()


@pytest.fixture
def errors():
    return []


@pytest.fixture
async def tasks(server, errors):
    async with AsyncClient(server.address, timeout=PATIENCE, fail="closed", on_error=errors.append) as client:
        yield client


@pytest.fixture
def threads(server, errors):
    # A thread queues for a tenth of the timeout at most. This one is more than gRPC or a lock could take.
    with Client(server.address, timeout=1e12, fail="closed", on_error=errors.append) as client:
        yield client


def start(client, keys):
    return [asyncio.create_task(client.keyed("api").take(key)) for key in keys]


def queue_up(server, client, calls):
    """Futures for calls that fill the lanes of a held server, and for `calls`, which wait behind them."""
    server.hold()
    ahead = [in_thread(client.keyed("api").take, f"ahead {lane}") for lane in range(LANES)]
    server.await_keys(LANES)
    behind = [in_thread(*call) for call in calls]
    eventually(
        lambda: len(client._engine._coalescer.threads.get()._queue) == len(calls), "the threads to queue"
    )
    return ahead, behind


def results_of(futures):
    return [future.exception(PATIENCE) or future.result() for future in futures]


def assert_exactly_the_limit(results):
    assert sorted(result.remaining for result in results if result) == list(range(LIMIT))
    assert not any(result.degraded for result in results)


def mixed_calls(client):
    """Calls and the types of their answers, with a full batch of the largest item that the SDK accepts."""
    api, text = client.keyed("api"), "\N{GRINNING FACE}" * 256
    return {
        lambda: api.take("ann"): Result,
        lambda: client.keyed("apj").take("ann"): UnknownLimiterError,
        lambda: api.take("ann", tier="gold"): InvalidRequestError,
        **{
            lambda: client.keyed(text).take(
                text, 10**30, tier=text, request_id=text[:64]
            ): UnknownLimiterError
            for _ in range(128)
        },
        lambda: client.limiter("api").check(): Result,
    }


async def test_a_lone_call_is_one_plain_rpc(server, tasks, threads):
    await tasks.keyed("api").take("ann")
    await tasks.limiter("api").check()
    in_thread(threads.keyed("api").check, "ann").result(PATIENCE)
    threads.limiter("api").take()
    services = "KeyedResultLimiterService", "ResultLimiterService"
    assert server.calls() == {f"{service}/{verb}": 1 for service in services for verb in ("Check", "Take")}


async def test_256_tasks_travel_in_two_rpcs_and_get_exactly_the_limit(server, tasks):
    assert_exactly_the_limit(await asyncio.gather(*start(tasks, ["ann"] * 256)))
    assert server.calls() == {BATCH: 2}


def test_64_threads_travel_in_one_rpc_and_get_exactly_the_limit(server, threads):
    ahead, behind = queue_up(server, threads, [(threads.keyed("api").take, "ann")] * 64)
    server.release()
    assert_exactly_the_limit(results_of(behind))
    assert results_of(ahead) == [FIRST] * LANES
    assert server.calls() == {TAKE: LANES, BATCH: 1}


def test_racing_threads_each_get_their_own_answers_and_leave_every_lane_free(threads):
    def take_some(n):
        return [threads.keyed("api").take(f"user {n}", n).remaining for _ in range(LIMIT // n)]

    costs = range(1, LIMIT + 1)
    racers = [in_thread(take_some, n) for n in costs]
    assert results_of(racers) == [list(range(LIMIT - n, -1, -n)) for n in costs]
    assert threads._engine._coalescer.threads.get()._in_flight == 0


async def test_one_tasks_mistake_touches_no_other_however_large_it_is(tasks, errors):
    calls = mixed_calls(tasks)
    oversized = tasks.keyed("api").take("ann", request_id="x" * 5_000_000)
    answers = await asyncio.gather(oversized, *(call() for call in calls), return_exceptions=True)
    assert isinstance(answers[0], ValueError)
    assert list(map(type, answers[1:])) == list(calls.values())
    assert errors == []


def test_one_threads_mistake_touches_no_other_however_large_it_is(server, threads, errors):
    calls = mixed_calls(threads)
    _, behind = queue_up(server, threads, [(call,) for call in calls])
    assert isinstance(in_thread(threads.keyed("api").take, "x" * 5_000_000).exception(PATIENCE), ValueError)
    server.release()
    assert list(map(type, results_of(behind))) == list(calls.values())
    assert errors == []


async def test_in_an_outage_each_task_gets_its_own_policy(errors):
    with refusing_address() as down:
        async with AsyncClient(down, on_error=errors.append) as client:
            calls = [client.keyed("api", fail=fail).allow("ann") for fail in ("open", "closed", "open")]
            assert await asyncio.gather(*calls) == [True, False, True]
    assert [type(error) for error in errors] == [UnreachableError] * 3


@pytest.mark.parametrize("leaving", ["a", "b", "ab", "abc"])
@pytest.mark.parametrize("turns", [1, 2])
async def test_a_task_cancelled_before_sending_is_not_charged_and_touches_no_other(
    server, tasks, leaving, turns
):
    calls = dict(zip("abc", start(tasks, "abc"), strict=True))
    await asyncio.sleep(0)
    if turns == 2:
        await asyncio.sleep(0)  # The leader has handed the calls to a task, which has not begun.
    for key in leaving:
        calls.pop(key).cancel()
    assert await asyncio.gather(*calls.values()) == [FIRST] * len(calls)
    assert await tasks.keyed("api").take("later") == FIRST
    assert server.keys == [*calls, "later"]


@pytest.mark.parametrize("leaving", [0, 1], ids=["leader", "follower"])
async def test_a_task_whose_deadline_passes_after_sending_touches_no_other(server, tasks, leaving):
    server.hold()
    calls = start(tasks, "abc")
    await asyncio.to_thread(server.await_keys, 3)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(calls.pop(leaving), 0)
    server.release()
    assert await asyncio.gather(*calls) == [FIRST] * 2


@pytest.mark.parametrize("begun", [False, True])
async def test_a_dropped_coroutine_is_not_charged_and_holds_nobody_up(server, tasks, begun):
    dropped = tasks.keyed("api").take("dropped")
    if begun:
        dropped.send(None)
    calls = start(tasks, "ab")
    await asyncio.sleep(0)
    dropped.close()
    assert await asyncio.wait_for(asyncio.gather(*calls), PATIENCE) == [FIRST] * 2
    assert server.keys == ["a", "b"]


async def test_callers_get_the_policy_if_the_task_that_was_to_send_for_them_is_cancelled(tasks):
    calls = start(tasks, "ab")
    known = asyncio.all_tasks()
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    (sender,) = asyncio.all_tasks() - known
    sender.cancel()
    assert all(result.degraded for result in await asyncio.wait_for(asyncio.gather(*calls), PATIENCE))


def test_a_keyboard_interrupt_touches_no_other_thread(server):
    main = threading.main_thread().ident

    def awaits_its_reply():
        # While grpcio begins a call, an interrupt can leave its channel's lock held, which we cannot prevent.
        return "next_event" in traceback.extract_stack(sys._current_frames()[main], limit=1)[0].line

    def interrupt_once_sent():
        eventually(lambda: "main" in server.keys and awaits_its_reply(), "the main thread's call")
        signal.pthread_kill(main, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with Client(server.address, timeout=2 * PATIENCE) as client:
            api = client.keyed("api")
            ahead, behind = queue_up(server, client, [(api.take, key) for key in "abc"])
            in_thread(interrupt_once_sent)
            with pytest.raises(KeyboardInterrupt):
                api.take("main")
            server.release()
            assert results_of(ahead + behind) == [FIRST] * (LANES + 3)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_threads_do_not_wait_for_calls_that_hang_ahead_of_theirs(server):
    server.hold()
    with Client(server.address, timeout=PATIENCE / 2) as client:
        calls = [in_thread(client.keyed("api").take, f"user {n}") for n in range(64)]
        server.await_keys(64)
        server.release()
        assert results_of(calls) == [FIRST] * 64


@pytest.mark.parametrize("keys", ["a", "abc"])
async def test_closing_gives_the_tasks_in_flight_the_policy(server, tasks, errors, keys):
    server.hold()
    calls = start(tasks, keys)
    await asyncio.to_thread(server.await_keys, len(keys))
    await tasks.close()
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert answers == [Result(False, 0, retry_after=1.0, degraded=True)] * len(keys)
    assert all("the client was closed" in str(error) for error in errors)


async def test_a_task_that_is_cancelled_as_its_client_closes_is_still_cancelled(server, tasks):
    server.hold()
    (call,) = start(tasks, "a")
    await asyncio.to_thread(server.await_keys, 1)
    call.cancel()
    await tasks.close()
    with pytest.raises(asyncio.CancelledError):
        await call


def test_closing_gives_the_threads_in_flight_the_policy_and_strands_none_that_queued(server, threads):
    ahead, behind = queue_up(server, threads, [(threads.keyed("api").take, key) for key in "abc"])
    threads.close()
    assert all(result.degraded for result in results_of(ahead))
    server.release()
    assert results_of(behind) == [FIRST] * 3


def test_a_thread_whose_channel_is_closed_just_before_it_sends_gets_the_policy(threads, monkeypatch):
    channels = threads._connection._blocking
    channel = channels.get()
    monkeypatch.setattr(channels, "get", lambda: threads.close() or channel)
    assert threads.keyed("api").take("ann").degraded


def test_two_event_loops_share_a_client_but_no_batch(server):
    client, both = AsyncClient(server.address, timeout=PATIENCE), threading.Barrier(2)

    async def crowd():
        async with client:
            calls = start(client, ["ann"] * LIMIT)
            await asyncio.sleep(0)
            both.wait(PATIENCE)  # Each loop now has calls that have not left.
            return await asyncio.gather(*calls)

    with LoopThread() as one, LoopThread() as other:
        first, second = results_of([one.submit(crowd), other.submit(crowd)])
    assert_exactly_the_limit(first + second)
    assert server.calls() == {BATCH: 2}


FORKING_PROGRAM = """
import asyncio, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
from ratelimit_client import AsyncClient, Client

threads, tasks = (kind(sys.argv[1], timeout=10) for kind in (Client, AsyncClient))

async def crowd():
    return await asyncio.gather(*(tasks.keyed("api").take("ann") for _ in range(4)))

def take_eight():
    signal.alarm(20)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(threads.keyed("api").take, ["ann"] * 4), *asyncio.run(crowd())]
    print(min(result.remaining for result in results), flush=True)

take_eight()
with threads._engine._coalescer.threads.get()._lock:  # As if another thread were joining the queue.
    if os.fork() == 0:
        take_eight()
        os._exit(0)
os.wait()
take_eight()
os._exit(0)
"""


def test_calls_coalesce_on_both_sides_of_a_fork(server):
    command = [sys.executable, "-c", FORKING_PROGRAM, server.address]
    assert subprocess.check_output(command, text=True, timeout=2 * PATIENCE).split() == ["32", "24", "16"]
    assert server.calls()[BATCH] >= 3
