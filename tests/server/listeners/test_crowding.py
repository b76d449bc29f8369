"""Connections that idle or hoard bytes give way to those that work."""

import http.client
import json
import resource
import socket
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import ngh2
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from ratelimit import MemoryStore
from ratelimit_client import TLS
from ratelimit_server._listeners import connections
from tests.support.backends import redis_store
from tests.support.fast import fast_server, used
from tests.support.http2 import Peer, framed, take_request
from tests.support.listeners import JSON, TAKE, Visitor
from tests.support.network import allow_many_sockets, free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer
from tests.support.server import ServerProcess
from tests.support.tls import PrivateCA

ANN = {"limiter": "api", "key": "ann"}
WATCH = "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
LISTENERS = {"grpc": "listen", "fast": "fast_listen", "http": "http_listen"}
GREETINGS = {
    "http": b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\nGET /hea",
    "http2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000000000040100000000"),
}
UNDER_LIMITS = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]), int(sys.argv[2])))
os.execv(sys.argv[3], sys.argv[3:])
"""


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE)


@contextmanager
def limited_server(soft, hard, *arguments):
    allow_many_sockets()
    addresses = {key: f"127.0.0.1:{free_port()}" for key in ("fast_listen", "http_listen")}
    flags = [f"--{key.replace('_', '-')}={address}" for key, address in addresses.items()]
    server = ServerProcess(*flags, *arguments)
    server.command[:0] = [sys.executable, "-c", UNDER_LIMITS, str(soft), str(hard)]
    with server:
        server.addresses = addresses | {"listen": server.address}
        yield server
    assert "Traceback" not in server.errors


@pytest.fixture(scope="module")
def own_redis():
    with RedisServer() as server:
        yield server


def test_the_soft_limit_on_open_files_is_raised_to_the_hard_one():
    with limited_server(1024, 2048, "--limit", "api=1/minute") as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (2048, 2048)


@pytest.mark.parametrize(
    ("way", "manner"),
    [(way, manner) for way in LISTENERS for manner in ("silent", "greets")]
    + [("fast", "tls"), ("http", "tls")],
)
def test_idle_connections_shut_out_neither_a_client_nor_redis(way, manner, own_redis, tmp_path):
    config, ca = tmp_path / "limits.yaml", PrivateCA(tmp_path)
    tls = f"tls_cert: {ca.cert_file}\ntls_key: {ca.key_file}" if manner == "tls" else ""
    config.write_text(f"store_timeout: 20s\nlimiters: {{api: 100/minute}}\n{tls}")
    options = "--config", str(config), "--store", own_redis.url
    with limited_server(1024, 1024, *options) as server, ExitStack() as stack:
        for _ in range(1100):
            idle = stack.enter_context(connect(server.addresses[LISTENERS[way]]))
            with suppress(ConnectionError):
                idle.sendall(GREETINGS["http" if way == "http" else "http2"] * (manner == "greets"))
        own_redis.client.client_kill_filter(_type="normal", skipme=True)
        visitor = Visitor(server.addresses, TLS(ca=ca.ca_file) if tls else None)
        if way == "grpc":  # It refuses newcomers until idle connections time out.
            assert visitor.status("fast", TAKE, ANN) == "OK"
            eventually(lambda: visitor.status(way, TAKE, ANN) == "OK", "room", pause=0.25)
        for newcomer in dict.fromkeys((way, *LISTENERS)):
            status, reply = visitor.call(newcomer, TAKE, ANN)
            assert (status, reply["result"]["degraded"]) == ("OK", False)
            # Waiting for a timeout would have emptied the server instead.
            assert way == "grpc" or 200 < len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 1000


@pytest.fixture
def server(clock):
    with fast_server(MemoryStore(clock=clock), http_listen="127.0.0.1:0") as server:
        yield server


def test_at_the_bound_the_connection_that_has_been_idle_longest_goes(server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    with Peer(server.fast) as oldest, Peer(server.fast) as idlest:
        assert [used(peer, "ann") for peer in (idlest, oldest)] == [0, 1]
        assert Visitor(server.addresses).status("http", TAKE, ANN) == "OK"
        idlest.await_close()
        assert idlest.goaways
        assert used(oldest, "ann") == 3


def test_at_the_bound_a_newcomer_waits_for_connections_that_are_busy(redis_server, clock, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    with (
        Proxy(redis_server) as proxy,
        fast_server(redis_store(proxy.url, clock), http_listen="127.0.0.1:0") as server,
        Peer(server.fast) as peer,
        closing(http.client.HTTPConnection(server.addresses["http_listen"], timeout=PATIENCE)) as web,
    ):
        proxy.go_silent()
        stream = peer.take("ann")
        peer.settle()
        web.request("POST", TAKE, json.dumps(ANN), JSON)
        eventually(lambda: server.dispatcher.waiting == 2, "both calls")
        pool = server.loop.call(connections.CONNECTIONS.get)
        last_use = max(server.loop.call(list, pool._idle_since.values()))
        with Peer(server.fast) as newcomer:
            late = newcomer.take("ann")
            newcomer.flush()
            eventually(lambda: min(server.loop.call(list, pool._idle_since.values())) > last_use, "a search")
            proxy.resume()
            assert (peer.reply(stream).status, web.getresponse().status) == ("OK", 200)
            assert newcomer.reply(late).status == "OK"


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(connections, "MAX_HELD_BYTES", 100_000)


def upload(peer, size):
    """Send all of a request but its last byte."""
    request = framed(take_request("ann") + b"\xc2\x3e\x01x" * (size // 4))  # The padding is an unknown field.
    peer.h2.send_data(stream := peer.begin(), request[:-1])
    peer.settle()
    return stream


def finish(peer, stream):
    peer.h2.send_data(stream, b"x", end_stream=True)
    return peer.reply(stream).status


@pytest.mark.usefixtures("small_budget")
def test_the_largest_unfinished_request_loses_and_its_connection_lives(server):
    with Peer(server.fast) as greedy, Peer(server.fast) as modest, Peer(server.fast) as last:
        large, small, fair = upload(greedy, 50_000), upload(greedy, 100), upload(modest, 30_000)
        tipping = upload(last, 20_000)
        assert greedy.reply(large).status == "RESOURCE_EXHAUSTED"
        assert [finish(greedy, small), finish(modest, fair), finish(last, tipping)] == ["OK"] * 3


@pytest.mark.usefixtures("small_budget")
def test_the_headers_of_unfinished_requests_count(server):
    with Peer(server.fast) as peer:
        streams = [peer.begin(headers={"x": str(index) * 10_000}) for index in range(10)]
        peer.until(lambda: any(peer.replies[one].status == "RESOURCE_EXHAUSTED" for one in streams))
        assert used(peer, "ann") == 0


HOARDS = {
    "an unfinished stream": (WATCH, framed(bytes(60_000), length=70_000)),
    "a watched name": (WATCH, framed(HealthCheckRequest(service="x" * 60_000).SerializeToString())),
    "unread replies": (REFLECT, framed(ServerReflectionRequest(list_services="").SerializeToString()) * 180),
}


@pytest.mark.usefixtures("small_budget")
@pytest.mark.parametrize("hoard", HOARDS)
def test_streams_and_replies_count_across_connections(server, hoard):
    path, body = HOARDS[hoard]
    pool = server.loop.call(connections.CONNECTIONS.get)
    with Peer(server.fast, window=0) as greedy, Peer(server.fast) as honest:
        greedy.h2.send_data(greedy.begin(path), body)
        greedy.settle()
        eventually(lambda: pool._total > 60_000, "the hoard")
        stream = upload(honest, 45_000)
        greedy.await_close()
        assert greedy.goaways[-1][1] == ngh2.ErrorCode.NO_ERROR
        assert finish(honest, stream) == "OK"
    eventually(lambda: pool._total == 0, "all to be given back")


@pytest.mark.usefixtures("small_budget")
def test_http_bodies_count_with_the_rest(server):
    head = f"POST {TAKE} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    pool = server.loop.call(connections.CONNECTIONS.get)
    with connect(server.addresses["http_listen"]) as greedy, Peer(server.fast) as honest:
        greedy.sendall(f"{head}content-length: 90000\r\n\r\n".encode() + b" " * 80_000)
        eventually(lambda: pool._total > 80_000, "the body")
        stream = upload(honest, 30_000)
        with suppress(ConnectionError):
            assert greedy.recv(100) == b""
        assert finish(honest, stream) == "OK"
    assert Visitor(server.addresses).status("http", TAKE, ANN) == "OK"
