"""The fast listener's queue for Redis: batches, and callers who leave."""

import pytest

from ratelimit._stores.queue import CROWD, MAX_BATCH
from tests.support.backends import redis_store
from tests.support.fast import fast_server, used
from tests.support.http2 import Peer
from tests.support.polling import eventually
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer


@pytest.fixture
def server(redis_server, clock):
    with Proxy(redis_server) as proxy, fast_server(redis_store(proxy.url, clock)) as server:
        server.proxy = proxy
        yield server
        eventually(lambda: server.dispatcher.waiting == 0, "nothing to be waiting")


@pytest.fixture
def peer(server):
    """Its first take is held on the way to Redis, until `server.proxy.resume()`."""
    with Peer(server.fast) as peer:
        used(peer, "held")
        server.proxy.go_silent()
        peer.held = peer.take("held")
        peer.settle()
        eventually(lambda: not server.fast_queue, "the take to leave")
        yield peer


def takes(peer, count, limiter="api"):
    streams = [peer.take("ann", limiter) for _ in range(count)]
    peer.settle()
    return streams


def test_a_large_read_leaves_in_bounded_batches(clock):
    with (
        RedisServer("--slowlog-log-slower-than", "0", "--slowlog-max-len", "10000") as redis,
        fast_server(redis_store(redis.url, clock)) as server,
        Peer(server.fast) as peer,
    ):
        used(peer, "warm")
        redis.client.slowlog_reset()
        streams = [peer.take(f"user:{index}") for index in range(2 * MAX_BATCH + 5)]
        assert all(peer.reply(stream).result.allowed for stream in streams)
        commands = [entry["command"].split() for entry in redis.client.slowlog_get(10_000)]
    keys = [int(command[2]) for command in commands if command[0] == b"EVALSHA"]
    keys_per_take = sum(keys) / len(streams)
    assert MAX_BATCH / 2 < max(keys) / keys_per_take <= MAX_BATCH


def test_a_crowd_does_not_wait_for_the_batch_in_flight(server, peer):
    streams = takes(peer, CROWD - 1)
    peer.settle()
    assert len(server.fast_queue) == len(streams)
    streams += takes(peer, 1)
    eventually(lambda: not server.fast_queue, "a second batch to leave")
    server.proxy.resume()
    assert all(peer.reply(stream).result.allowed for stream in streams)


def test_a_call_that_is_cancelled_at_redis_counts_as_cancelled(server, peer):
    peer.h2.reset_stream(peer.held)
    peer.settle()
    server.proxy.resume()
    refusals = eventually(lambda: server.dispatcher.metrics.refusals, "the call to end")
    assert [code.name for _, code in refusals] == ["CANCELLED"]


def test_on_cluster_no_second_batch_races_the_first(redis_cluster, clock):
    with fast_server(redis_store(redis_cluster.url, clock)) as server, Peer(server.fast) as peer:
        used(peer, "ann")
        with redis_cluster.owner("ann").frozen():
            streams = takes(peer, 1)
            eventually(lambda: not server.fast_queue, "the take to leave")
            streams += takes(peer, 2 * CROWD)
            peer.settle()
            assert len(server.fast_queue) == 2 * CROWD
        assert all(peer.reply(stream).result.allowed for stream in streams)
