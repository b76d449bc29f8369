"""The fast listener's queue for Redis: batches, overload, and callers who leave."""

import asyncio
import threading

import pytest

from tests.support.backends import redis_store
from tests.support.fast import FULL, fast_server, used
from tests.support.http2 import Peer, framed
from tests.support.internals import METHODS, backend_of, decisions, dispatcher_module
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy

BATCH = METHODS["/ratelimit.v1.BatchService/Batch"]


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
    monkeypatch.setattr(decisions, "_MOST_CHARGES", 10)
    monkeypatch.setattr(
        backend_of(server.store), "decide_together", lambda *call: sizes.append(len(call[1])) or decide(*call)
    )
    with Peer(server.fast) as peer:
        assert all(peer.reply(stream).result.allowed for stream in takes(peer, 25))
    assert sizes == [10, 10, 5]


def test_a_crowd_does_not_wait_for_the_batch_in_flight(server, peer):
    streams = takes(peer, decisions.CROWD - 1)
    peer.settle()
    assert len(server.fast_queue) == len(streams)
    streams += takes(peer, 1)
    eventually(lambda: not server.fast_queue, "a second batch to leave")
    server.proxy.resume()
    assert all(peer.reply(stream).result.allowed for stream in streams)


def test_overload_sheds_the_latest_calls_even_within_one_read(server, peer, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MAX_WAITING", 4)
    batch = framed(BATCH.request(items=[{"limiter": "api", "key": "ann"}] * 5).SerializeToString())
    early, large, late = peer.take("ann"), peer.send(batch, BATCH.path), peer.take("ann")
    assert peer.reply(late).result.degraded
    server.proxy.resume()
    assert (peer.reply(early).result.remaining, peer.reply(large).status) == (FULL - 1, "OK")
    assert used(peer, "ann") == 6


def test_nobody_is_shed_for_callers_who_have_left(server, peer, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MAX_WAITING", 4)
    for stream in takes(peer, 3):
        peer.h2.reset_stream(stream)
    peer.settle()
    (patient,) = takes(peer, 1)
    server.proxy.resume()
    assert (peer.reply(patient).result.remaining, peer.reply(patient).result.degraded) == (FULL - 1, False)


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
