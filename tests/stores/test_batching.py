"""Async calls that arrive together leave together, and still fare as if each were alone."""

import asyncio
from contextlib import contextmanager

import pytest

import ratelimit.aio
from ratelimit import Result
from ratelimit._stores.queue import CROWD, MAX_BATCH
from tests.support.polling import eventually
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, Rule

NINE_LEFT = Result(True, 10, 9)


@pytest.fixture
def proxy(redis_server):
    with Proxy(redis_server) as proxy:
        yield proxy


def connected(stores, url, keys=("warm",)):
    """An async limiter whose connections are open, and whose script is loaded."""
    limiter = stores.limiter(stores.open(url), "async")
    assert not any(limiter.check(key).degraded for key in keys)
    return limiter


def together(stores, calls):
    return stores.loop.call(lambda: asyncio.gather(*calls))


@contextmanager
def growth(measure, nodes):
    """Yields a list, which afterwards holds how much `measure` has grown on each node."""
    grown = [measure(node) for node in nodes]
    yield grown
    grown[:] = [measure(node) - before for node, before in zip(nodes, grown, strict=True)]


@pytest.mark.parametrize(("size", "scripts"), [(2 * CROWD - 1, 1), (3 * CROWD, 2)])
def test_calls_share_script_calls_and_each_gets_its_own_answer(stores, redis_server, size, scripts):
    limiter = connected(stores, redis_server.url).limiter
    costs = [index % 10 + 1 for index in range(size)]
    with growth(RedisServer.script_calls, [redis_server]) as calls:
        answers = together(stores, [limiter.take(f"user:{index}", n) for index, n in enumerate(costs)])
    assert answers == [Result(True, 10, 10 - n) for n in costs]
    assert calls == [scripts]


def test_algorithms_checks_and_groups_share_a_script_call_and_keep_their_order(stores, redis_server):
    store = stores.open(redis_server.url)
    limiters = [stores.limiter(store, "async", Rule(name, 10, 60), name).limiter for name in ALGORITHMS]
    stores.loop.call(limiters[0].check, "key")
    calls = [limiter.take("key", 3) for limiter in limiters]
    calls.append(ratelimit.aio.take_all([(limiter, "key", 2) for limiter in limiters]))
    calls += [limiter.check("key") for limiter in limiters]
    with growth(RedisServer.script_calls, [redis_server]) as script_calls:
        answers = together(stores, calls)
    assert [answer.remaining for answer in answers] == [7] * 5 + [5] * 6
    assert script_calls == [1]


def test_calls_that_arrive_during_a_round_trip_share_the_next(stores, proxy):
    limiter = connected(stores, proxy.url)
    sent = proxy.requests
    proxy.go_silent()
    calls = [limiter.start("take", "first")]
    eventually(lambda: proxy.requests > sent, "the first call to leave")
    calls += [limiter.start("take", f"user:{index}") for index in range(CROWD - 1)]
    stores.loop.call(asyncio.sleep, 0)
    proxy.resume()
    assert [call.result() for call in calls] == [NINE_LEFT] * CROWD
    assert proxy.requests - sent == 2


@pytest.mark.parametrize("group_size", [1, 100])
def test_no_script_call_holds_more_charges_than_the_bound(stores, group_size):
    with RedisServer("--slowlog-log-slower-than", "0", "--slowlog-max-len", "10000") as server:
        limiter = connected(stores, server.url).limiter
        groups = [
            [(limiter, f"user:{index}", 1) for index in range(first, first + group_size)]
            for first in range(0, 1000, group_size)
        ]
        assert all(together(stores, map(ratelimit.aio.take_all, groups)))
        commands = [entry["command"].split() for entry in server.client.slowlog_get(10_000)]
    sizes = [
        int(command[2]) // 2 for command in commands if command[0] == b"EVALSHA"
    ]  # A counter and a block.
    assert sum(sizes) >= 1000
    assert MAX_BATCH / 2 < max(sizes) <= MAX_BATCH


def test_on_cluster_a_batch_is_one_script_call_a_slot_and_one_round_trip_a_node(stores, redis_cluster):
    nodes = redis_cluster.primaries
    keys = list({key for _ in range(5) for key in redis_cluster.key_on_each_primary()})
    limiter = connected(stores, redis_cluster.url, keys).limiter

    def reads(node):
        return node.client.info("stats")["total_reads_processed"]

    with growth(RedisServer.script_calls, nodes) as calls, growth(reads, nodes) as round_trips:
        answers = together(stores, [limiter.take(key) for key in keys * 3])
    assert [answer.remaining for answer in answers] == [9] * 15 + [8] * 15 + [7] * 15
    assert all(0 < count <= 5 for count in calls)
    assert round_trips == [2] * 3  # The second is the one that asks for the count.


def test_a_caller_cancelled_in_flight_spares_the_rest_and_one_in_the_queue_is_not_charged(stores, proxy):
    limiter = connected(stores, proxy.url)
    sent = proxy.requests
    proxy.go_silent()

    async def start(*keys):
        tasks = [asyncio.ensure_future(limiter.limiter.take(key)) for key in keys]
        await asyncio.sleep(0)
        return tasks

    flying, fellow = stores.loop.call(start, "flying", "fellow")
    eventually(lambda: proxy.requests > sent, "the batch to leave")
    queued, neighbour = stores.loop.call(start, "queued", "neighbour")
    for task in flying, queued:
        stores.loop.call(task.cancel)
    proxy.resume()
    assert together(stores, [fellow, neighbour]) == [NINE_LEFT] * 2
    assert [limiter.check(key).remaining for key in ("flying", "queued")] == [9, 10]
    assert stores.errors == []


@pytest.mark.parametrize("topology", ["redis_server", "redis_cluster"])
def test_a_group_with_a_spoiled_counter_charges_nothing_and_spares_the_batch(
    stores, prefix, request, topology
):
    redis = request.getfixturevalue(topology)
    store = stores.open(redis.url)
    sound, spoiled = (stores.limiter(store, "async", name=name).limiter for name in ("sound", "spoiled"))
    assert stores.loop.call(spoiled.take, "key")
    (counter,) = redis.keys(prefix)
    node = redis.owner("key") if topology == "redis_cluster" else redis
    node.client.set(counter, "not a counter", ex=60)

    group = ratelimit.aio.take_all([(sound, "key", 5), (spoiled, "key", 1)])
    before, failed, after = together(stores, [sound.take("key"), group, sound.take("key")])
    assert (before, failed.degraded, after) == (NINE_LEFT, True, Result(True, 10, 8))
    assert len(stores.errors) == 1
