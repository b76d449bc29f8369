"""The fast listener's queue for Redis: batches, and callers who leave."""

import asyncio
import threading

import pytest

from ratelimit._stores import queue
from tests.support.backends import redis_store
from tests.support.fast import fast_server, used
from tests.support.http2 import Peer
from tests.support.internals import backend_of
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy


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


def test_a_large_read_leaves_in_bounded_batches(server, monkeypatch):
    sizes, decide = [], backend_of(server.store).decide_together
    monkeypatch.setattr(queue, "MAX_BATCH", 10)
    monkeypatch.setattr(
        backend_of(server.store), "decide_together", lambda *call: sizes.append(len(call[1])) or decide(*call)
    )
    with Peer(server.fast) as peer:
        assert all(peer.reply(stream).result.allowed for stream in takes(peer, 25))
    assert sizes == [10, 10, 5]


def test_a_crowd_does_not_wait_for_the_batch_in_flight(server, peer):
    streams = takes(peer, queue.CROWD - 1)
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


def test_on_cluster_no_second_batch_races_the_first(redis_cluster, clock, monkeypatch):
    store, batches = redis_store(redis_cluster.url, clock), []
    with fast_server(store) as server, Peer(server.fast) as peer:
        decide = backend_of(store).decide_together

        async def decide_slowly(runtime, groups):
            batches.append(groups)
            await asyncio.to_thread(go.wait, PATIENCE)
            return await decide(runtime, groups)

        go = threading.Event()
        monkeypatch.setattr(backend_of(store), "decide_together", decide_slowly)
        streams = takes(peer, 1) + takes(peer, 20)
        peer.settle()
        assert len(batches) == 1
        go.set()
        assert all(peer.reply(stream).result.allowed for stream in streams)
