"""Overload lifts no limit: a call waits its turn, or is answered in time by a count in the server."""

import asyncio
import json
import re
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import json_format

from tests.support.backends import redis_store
from tests.support.http2 import Peer, framed, take_request
from tests.support.internals import METHODS, dispatcher_module, load_settings
from tests.support.listeners import ENVOY, JSON, RESET, TAKE, Visitor, envoy_request
from tests.support.network import allow_many_sockets, free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy
from tests.support.server import InProcessServer, ServerProcess

BATCH = "/ratelimit.v1.BatchService/Batch"
RESERVE = "/ratelimit.v1.ReservationService/Reserve"
ANN = {"limiter": "api", "key": "ann"}
CONFIG = """
envoy_config: rules.yaml
limiters:
  api: 2/day
  closed: {limit: 2/day, fail: closed}
  slots: {algorithm: concurrency, limit: 2}
sites:
  shop: {rules: [{limiter: api, key: path}]}
"""
RULES = "{domain: edge, descriptors: [{key: user, rate_limit: {unit: day, requests_per_unit: 2}}]}"
VISIT = {"x-forwarded-method": "GET", "x-forwarded-uri": "/", "x-forwarded-for": "192.0.2.1"}
WAYS = {"grpc": "listen", "fast": "fast_listen", "http": "http_listen"}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    (tmp_path / "limits.yaml").write_text(CONFIG)
    return tmp_path / "limits.yaml"


async def over_grpc(address, path, fields, count):
    """All the calls are in flight at once, over connections that each take 1,000."""
    method = METHODS[path]
    request = json_format.ParseDict(fields, method.request()).SerializeToString()
    options = [("grpc.use_local_subchannel_pool", 1)]
    with ExitStack() as stack:
        channels = [stack.enter_context(grpc.insecure_channel(address, options)) for _ in range(20)]
        stubs = [channel.unary_unary(path, None, method.response.FromString) for channel in channels]
        calls = [stubs[index % 20].future(request, timeout=60) for index in range(count)]
        return [call.result() for call in calls]


async def over_http(address, path, fields, count):
    """Up to 5,000 connections are open at once, and each sends all its requests before it reads."""
    body, connections = json.dumps(fields), min(count, 5000)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ngrpc-timeout: 60S"
    request, replies = f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode(), []

    async def visit():
        reader, writer = await asyncio.open_connection(*address.split(":"))
        writer.write(request * (count // connections))
        try:
            for _ in range(count // connections):
                headers = await reader.readuntil(b"\r\n\r\n")
                assert headers.startswith(b"HTTP/1.1 200")
                text = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
                replies.append(json_format.Parse(text, METHODS[path].response()))
        finally:
            writer.close()

    await asyncio.gather(*(visit() for _ in range(connections)))
    return replies


@pytest.mark.timeout(180)
@pytest.mark.parametrize("way", WAYS)
def test_a_flood_with_time_left_waits_its_turn(way, config, redis_server, prefix):
    config.write_text(f"{CONFIG}store_prefix: {prefix}\nstore_timeout: {PATIENCE}s")
    address = f"127.0.0.1:{free_port()}"
    extra = [] if way == "grpc" else [f"--{way}-listen", address, "--transport", "fast"]
    allow_many_sockets()
    with ServerProcess("--config", str(config), "--store", redis_server.url, *extra) as server:

        def send(*calls):
            over = over_http if way == "http" else over_grpc
            return asyncio.run(over(address if extra else server.address, *calls))

        assert all(reply.result.allowed for reply in send(TAKE, ANN, 2))
        batches = send(BATCH, {"items": [ANN] * 1000}, 30)
        replies = [*(answer for batch in batches for answer in batch.answers), *send(TAKE, ANN, 20_000)]
    assert len(replies) == 50_000
    assert {(reply.result.allowed, reply.result.degraded) for reply in replies} == {(False, False)}


@pytest.fixture
def rig(config, redis_server, clock):
    settings = load_settings(config, environ={})
    addresses = dict.fromkeys(("fast_listen", "http_listen"), "127.0.0.1:0")
    with Proxy(redis_server) as proxy, InProcessServer(redis_store(proxy.url, clock), **addresses) as server:
        server.serve(settings.limiters, envoy=settings.envoy, sites=settings.sites)
        yield SimpleNamespace(server=server, proxy=proxy, visitor=Visitor(server.addresses))


@contextmanager
def store_held(rig):
    rig.proxy.go_silent()
    try:
        yield
    finally:
        rig.proxy.resume()


def ask(rig, way, path, fields):
    """The caller says that it will wait for a tenth of a second, and is in fact more patient."""
    method, timeout = METHODS[path], {"grpc-timeout": "100m"}
    if way == "http":
        status, text, _ = rig.visitor.http(path, fields, JSON | timeout)
        assert status == 200, text
        return json_format.Parse(text, method.response())
    request = json_format.ParseDict(fields, method.request()).SerializeToString()
    if way == "grpc":  # grpcio enforces the deadline itself.
        with rig.visitor.channel() as channel:
            return method.response.FromString(channel.unary_unary(path)(request, timeout=1.5))
    with Peer(rig.server.addresses[WAYS[way]]) as peer:
        reply = peer.reply(peer.send(framed(request), path, timeout))
    assert reply.status == "OK", reply.details
    return method.response.FromString(reply.body[5:])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cause", ["deadline", "MAX_WAITING", "MAX_WAITING_CHARGES"])
def test_a_call_that_cannot_wait_is_counted_in_the_server_or_denied(rig, way, cause, monkeypatch):
    if cause != "deadline":
        monkeypatch.setattr(dispatcher_module, cause, 0)
    with store_held(rig):
        results = [ask(rig, way, TAKE, ANN).result for _ in range(3)]
        closed = ask(rig, way, TAKE, ANN | {"limiter": "closed"}).result
        slot = ask(rig, way, RESERVE, {"charges": [ANN | {"limiter": "slots"}]})
        plain = [ask(rig, way, ENVOY, envoy_request()) for _ in range(3)]
    assert [(one.allowed, one.degraded) for one in results] == [(True, True), (True, True), (False, True)]
    for denied in closed, slot:
        assert json_format.MessageToDict(denied)["reason"] == "REASON_OVERLOAD"
    assert [one.Code.Name(one.overall_code) for one in plain] == ["OK", "OK", "OVER_LIMIT"]
    samples = rig.server.samples()
    assert (samples["ratelimit_shed_total",], samples["ratelimit_store_errors_total",]) == (8, 0)


def test_a_gateway_is_answered_in_time_by_the_count_in_the_server(rig):
    with store_held(rig):
        assert [rig.visitor.http("/auth/shop", headers=VISIT)[0] for _ in range(3)] == [200, 200, 429]


def test_a_visitor_cannot_shorten_a_gateways_deadline(rig):
    hurried = VISIT | {"grpc-timeout": "1n"}
    assert [rig.visitor.http("/auth/shop", headers=hurried)[0] for _ in range(3)] == [200, 200, 429]
    assert rig.server.samples()["ratelimit_shed_total",] == 0


def test_a_malformed_timeout_over_http_is_the_callers_mistake(rig):
    assert rig.visitor.http(TAKE, ANN, JSON | {"grpc-timeout": "soon"})[0] == 400


def test_a_flood_of_resets_takes_few_connections_to_the_store_and_is_bounded(rig, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MAX_WAITING", 200)
    with Peer(rig.server.addresses["fast_listen"]) as peer:
        before = len(rig.proxy._relays)
        with store_held(rig):
            *streams, extra = [peer.send(framed(take_request("ann")), RESET) for _ in range(201)]
            assert peer.reply(extra).status == "UNAVAILABLE"
            eventually(lambda: rig.server.dispatcher.waiting == 200, "the resets to wait")
        assert {peer.reply(stream).status for stream in streams} == {"OK"}
    assert len(rig.proxy._relays) - before <= dispatcher_module.MAX_TASKS


def test_cancelled_calls_that_pile_up_in_grpcio_do_not_get_the_next_one_refused(rig):
    release = threading.Event()
    with Peer(rig.server.address) as peer:
        assert peer.reply(peer.take("ann")).result.allowed
        rig.server.loop.submit(lambda: release.wait(PATIENCE))
        try:
            for _ in range(30):
                streams = [peer.take("bob") for _ in range(100)]
                peer.settle()
                for stream in streams:
                    peer.h2.reset_stream(stream)
            kept = peer.take("ann")
            peer.settle()
        finally:
            release.set()
        assert peer.reply(kept).result.allowed
