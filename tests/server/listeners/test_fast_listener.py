"""The fast listener, as a bare HTTP/2 client sees it."""

import gc
import select
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ngh2
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from ratelimit import ConfigError, MemoryStore, UnknownLimiterError
from ratelimit_client import TLS, Client
from tests.support.backends import in_thread, redis_store
from tests.support.documented import (
    GREETING_TIMEOUT,
    MAX_DECODED_HEADER_BYTES,
    MAX_HEADER_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_STREAMS,
    STOP_GRACE,
)
from tests.support.fast import FULL, LIMITERS, fast_server, used
from tests.support.http2 import Peer, framed, take_request
from tests.support.internals import StartError, connection, load_settings
from tests.support.listeners import RESET, TAKE, Visitor
from tests.support.network import free_port, silent_address
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import connections_of as connections_of_process
from tests.support.processes import workers_of
from tests.support.proxy import Proxy
from tests.support.server import InProcessServer, ServerProcess
from tests.support.tls import PrivateCA

HEALTH, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
LIST_SERVICES = framed(ServerReflectionRequest(list_services="").SerializeToString())
ANN = framed(take_request("ann"))
NO_ERROR, ANY_STREAM = ngh2.ErrorCode.NO_ERROR, 2**31 - 1
WINDOW = ngh2.Setting.INITIAL_WINDOW_SIZE


@pytest.fixture(autouse=True)
def nothing_goes_wrong_unseen(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
def server(clock):
    with fast_server(MemoryStore(clock=clock)) as server:
        yield server


@pytest.fixture
def timeless(clock):
    """A server whose timers fire only when the test advances its loop."""
    with InProcessServer(MemoryStore(clock=clock), fast_listen="127.0.0.1:0") as server:
        server.serve(LIMITERS)
        server.fast = server.addresses["fast_listen"]
        with server.loop.clock_held():
            yield server


@pytest.fixture
def peer(server):
    with Peer(server.fast) as peer:
        peer.settle()
        yield peer


@pytest.fixture
def on_redis(redis_server, clock):
    with Proxy(redis_server) as proxy, fast_server(redis_store(proxy.url, clock)) as server:
        server.proxy = proxy
        yield server


@contextmanager
def store_held(server):
    """Yields a peer. One of its calls is on the way to Redis meanwhile, so later ones queue."""
    with Peer(server.fast) as peer:
        used(peer, "held")
        server.proxy.go_silent()
        before, held = server.proxy.requests, peer.take("held")
        peer.flush()
        eventually(lambda: server.proxy.requests > before, "the batch to leave")
        try:
            yield peer
        finally:
            server.proxy.resume()
        assert not peer.reply(held).result.degraded


def used_of(server, key):
    with Peer(server.fast) as peer:
        return used(peer, key)


def connections_of(server):
    return server.fast_connections


def await_connections(server, count):
    eventually(lambda: len(connections_of(server)) == count, f"{count} connections")


def samples_of(server):
    return server.samples()


def errors_of(server):
    return {key[2]: n for key, n in samples_of(server).items() if key[0] == "ratelimit_call_errors_total"}


def test_a_request_may_end_with_its_data_an_empty_frame_trailers_or_its_headers(peer):
    by_data, by_empty_frame, by_trailers = peer.send(ANN), peer.begin(), peer.begin()
    by_headers = peer.begin(end=True)
    for stream in by_empty_frame, by_trailers:
        peer.h2.send_data(stream, ANN)
    peer.settle()
    peer.h2.end_stream(by_empty_frame)
    peer.h2.send_trailers(by_trailers, [(b"x", b"y")])
    statuses = [peer.reply(one).status for one in (by_data, by_empty_frame, by_trailers, by_headers)]
    assert statuses == ["OK", "OK", "OK", "INTERNAL"]
    assert used(peer, "ann") == 3


@pytest.mark.parametrize("kind", ["application/grpc+proto", "application/grpc;charset=utf-8"])
def test_a_content_type_with_a_suffix_is_served_as_grpcio_serves_it(server, kind):
    for address in server.address, server.fast:
        with Peer(address) as peer:
            assert peer.reply(peer.take("ann", headers={"content-type": kind})).result.allowed


def test_what_is_not_grpc_does_not_get_http_200(peer):
    for headers, status in [
        ({"content-type": "application/json"}, "415"),
        ({"content-type": "application/grpc-web"}, "415"),
        ({"content-type": None, ":method": "GET"}, "415"),
        ({":method": "PUT"}, "405"),
    ]:
        assert peer.reply(peer.take("ann", headers=headers)).headers[":status"] == status
    assert used(peer, "ann") == 0


def is_dropped(peer, witness):
    """Whether the server has hung up, by the time that it has answered a witness on another connection."""
    for _ in range(5):  # Each takes a turn of the server's loop, and closing takes several.
        witness.settle()
    while select.select([peer.socket], [], [], 0)[0]:
        if not peer.socket.recv(1000):
            return True
    return False


def test_a_peer_that_does_not_speak_http2_is_dropped(timeless):
    with Peer(timeless.fast) as peer, Peer(timeless.fast) as witness:
        assert not is_dropped(peer, witness)
        peer.socket.sendall(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n")
        assert is_dropped(peer, witness)


def test_a_call_is_refused_by_its_headers_and_told_to_send_no_more(peer):
    for path, timeout, status in [
        ("/grpc.health.v1.Health/Absent", None, "UNIMPLEMENTED"),
        (TAKE, "soon", "INTERNAL"),
    ]:
        reply = peer.reply(peer.begin(path, {"grpc-timeout": timeout}))
        peer.settle()
        assert (reply.status, reply.reset) == (status, NO_ERROR)


@pytest.mark.parametrize("name", ["é%41 \n😀", "😀" * 5000], ids=["not ASCII", "long"])
def test_an_error_message_reads_as_on_the_default_listener(server, name):
    messages = []
    for address in server.address, server.fast:
        with Peer(address) as peer:
            messages.append(peer.reply(peer.take("ann", name)).details)
    assert messages[0] == messages[1]
    assert "😀" in messages[1]


def test_a_very_long_error_message_is_cut_to_what_clients_accept(server):
    server.fail_next_call("api", UnknownLimiterError("😀" * 5000))
    status, message = Visitor(server.addresses).call("fast", TAKE, {"limiter": "api", "key": "ann"})
    assert (status, message) == ("NOT_FOUND", "😀" * 500)


def test_a_fault_in_one_call_spares_the_others_of_its_read(server, peer, caplog):
    server.fail_next_call("closed", TypeError("a bug"))
    streams = peer.take("ann"), peer.take("ann", "closed"), peer.take("ann")
    assert [peer.reply(stream).status for stream in streams] == ["OK", "INTERNAL", "OK"]
    assert "TypeError" in caplog.text
    caplog.clear()


def test_thousands_of_resets_charge_nothing_and_spare_the_connection(server, peer):
    for _ in range(30):
        streams, kept = [peer.take("ann") for _ in range(50)], peer.take("bob")
        requests = peer.h2.data_to_send()
        for stream in streams:
            peer.h2.reset_stream(stream)
        peer.socket.sendall(requests + peer.h2.data_to_send())
        assert peer.reply(kept).result.allowed
    assert (used(peer, "ann"), used(peer, "bob")) == (0, 30)
    assert errors_of(server) == {"CANCELLED": 1500}


def test_all_calls_of_one_read_are_one_script_call(on_redis, redis_server):
    with Peer(on_redis.fast) as peer:
        used(peer, "warm")
        before, streams = redis_server.script_calls(), [peer.take("ann") for _ in range(30)]
        left = [peer.reply(stream).result.remaining for stream in streams]
    assert left == [FULL - taken for taken in range(1, 31)]
    assert redis_server.script_calls() == before + 1


def test_a_call_that_is_reset_or_runs_out_of_time_in_the_queue_is_not_charged(on_redis):
    with store_held(on_redis) as peer:
        reset, hurried = peer.take("ann"), peer.take("ann", headers={"grpc-timeout": "200m"})
        patient = peer.take("ann")
        peer.settle()
        peer.h2.reset_stream(reset)
        peer.settle()
        assert peer.reply(hurried).result.degraded
        on_redis.proxy.resume()
        assert not peer.reply(patient).result.degraded
    assert used_of(on_redis, "ann") == 1
    assert errors_of(on_redis) == {"CANCELLED": 1}


@pytest.mark.parametrize("end", ["hangs up", "breaks the protocol"])
def test_a_queued_call_whose_connection_ends_is_not_charged(on_redis, end):
    with Peer(on_redis.fast) as leaving:
        with store_held(on_redis):
            leaving.take("ann")
            leaving.settle()
            if end == "hangs up":
                leaving.socket.close()
                await_connections(on_redis, 1)
            else:
                leaving.socket.sendall(bytes(9))  # DATA on stream 0
                leaving.await_close()
                assert leaving.goaways == [(1, ngh2.ErrorCode.PROTOCOL_ERROR)]
        assert used_of(on_redis, "ann") == 0


def test_replies_wait_for_the_window_and_too_many_of_them_stop_new_calls(server, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BUFFERED_BYTES", 100)
    with Peer(server.fast, window=0) as peer:
        held = [peer.take("ann") for _ in range(20)]
        peer.begin("/refused/in-the-same-read")
        peer.settle()
        assert peer.reply(peer.take("ann")).status == "RESOURCE_EXHAUSTED"
        assert not any(peer.replies[stream].body for stream in held)
        peer.h2.update_settings({WINDOW: 3})
        assert all(peer.reply(stream).result.allowed for stream in held)
        assert used(peer, "ann") == 20


def test_replies_that_were_held_back_and_then_reset_no_longer_count(server, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BUFFERED_BYTES", 100)
    with Peer(server.fast, window=0) as peer:
        held = [peer.take("ann") for _ in range(20)]
        peer.settle()
        for stream in held:
            peer.h2.reset_stream(stream)
        peer.h2.update_settings({WINDOW: 1000})
        assert used(peer, "ann") == 20


@contextmanager
def deaf_peer(server):
    """Yields a peer that has sent pings and read no answer, and the server's end, whose socket is full."""
    with Peer(server.fast, receive_buffer=8192) as peer:
        peer.settle()
        (accepted,) = connections_of(server)
        transport = accepted._transport
        set_send_buffer(transport, 1024)
        while server.loop.call(transport.get_write_buffer_size) == 0:
            ping(peer, server)
        yield peer, transport


def set_send_buffer(transport, size):
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size)


def ping(peer, server):
    for _ in range(400):
        peer.h2.ping()
    peer.flush()
    server.loop.call(bool)  # One turn of its loop, as the library bounds the pings of one read.


def test_a_peer_that_does_not_read_is_not_read_from_until_it_does(server):
    with deaf_peer(server) as (peer, transport):
        for _ in range(100):
            if server.loop.call(transport.is_reading):
                ping(peer, server)
        assert not server.loop.call(transport.is_reading)
        stream = peer.take("ann")
        peer.flush()
        assert used_of(server, "ann") == 0
        set_send_buffer(transport, 1 << 17)
        assert peer.reply(stream).result.remaining == FULL - 2


@pytest.mark.parametrize("end", ["half closes", "says goodbye"])
def test_a_peer_that_does_not_read_cannot_hold_an_ended_connection(server, end):
    with deaf_peer(server) as (peer, _):
        if end == "half closes":
            peer.socket.shutdown(socket.SHUT_WR)
        else:
            peer.h2.send_goaway()
            peer.flush()
        await_connections(server, 0)


def test_streams_past_the_bound_are_refused_uncharged(server, monkeypatch):
    assert connection._SETTINGS[ngh2.Setting.MAX_CONCURRENT_STREAMS] == MAX_STREAMS
    monkeypatch.setitem(connection._SETTINGS, ngh2.Setting.MAX_CONCURRENT_STREAMS, 3)
    with Peer(server.fast) as peer:  # It sends before it hears of the bound.
        replies = [peer.reply(stream) for stream in [peer.take("ann") for _ in range(5)]]
        assert [reply.status for reply in replies[:3]] == ["OK"] * 3
        assert [reply.reset for reply in replies[3:]] == [ngh2.ErrorCode.REFUSED_STREAM] * 2
        assert used(peer, "ann") == 3


def test_headers_past_the_bound_end_the_call_and_far_past_it_the_connection_uncharged(server, peer):
    size = MAX_HEADER_BYTES
    assert peer.reply(peer.take("ann", headers={"x": "a" * (size - 1000)})).result.allowed
    for _ in range(2):
        assert peer.reply(peer.take("ann", headers={"x": "a" * size})).status == "RESOURCE_EXHAUSTED"
    with Peer(server.fast, header_bytes=2**20) as flooding:
        count = MAX_DECODED_HEADER_BYTES // size
        flooding.take("ann", headers={f"x{index}": "a" * size for index in range(count)})
        flooding.await_close()
    assert used(peer, "ann") == 1


@pytest.mark.parametrize("path", [WATCH, REFLECT])
def test_a_bad_streaming_request_ends_its_call_alone(peer, path):
    for body, status in [
        (framed(b"\xff"), "INVALID_ARGUMENT"),
        (framed(b"", length=2**31), "RESOURCE_EXHAUSTED"),
        (framed(b"", length=9), "INTERNAL"),
        (b"\0", "INTERNAL"),
    ]:
        assert peer.reply(peer.send(body, path)).status == status
    assert peer.reply(peer.begin(path, {"grpc-timeout": "1m"})).status == "DEADLINE_EXCEEDED"
    assert used(peer, "ann") == 0


def test_a_streams_unread_requests_and_unsent_replies_are_bounded(server, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BUFFERED_BYTES", 1000)
    with Peer(server.fast, window=0) as peer:
        assert peer.reply(peer.send(bytes(1001), WATCH)).status == "RESOURCE_EXHAUSTED"
        stream = peer.send(LIST_SERVICES * 50, REFLECT)
        peer.until(lambda: peer.replies[stream].headers)
        (accepted,) = connections_of(server)
        eventually(lambda: not accepted._streams._open, "the refusal")
        peer.h2.update_settings({WINDOW: 10_000})
        assert peer.reply(stream).status == "RESOURCE_EXHAUSTED"
        assert peer.reply(peer.send(LIST_SERVICES * 2, REFLECT)).status == "OK"


def test_a_watch_ends_with_its_stream_or_connection(server, peer):
    first, second = (peer.send(framed(b""), WATCH) for _ in range(2))
    peer.until(lambda: peer.replies[first].body and peer.replies[second].body)
    (accepted,) = connections_of(server)
    tasks = [stream.task for stream in accepted._streams._open.values()]
    peer.h2.reset_stream(first)
    peer.settle()
    eventually(tasks[0].done, "the first watch to end")
    assert (peer.goaways, tasks[1].done()) == ([], False)
    peer.socket.close()
    eventually(tasks[1].done, "the second watch to end")


def test_unfinished_requests_are_bounded_and_their_bytes_are_freed_however_they_end(peer, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BUFFERED_BYTES", 2 * len(ANN))
    for _ in range(3):
        finished, reset, refused = streams = [peer.begin() for _ in range(3)]
        for stream in streams:
            peer.h2.send_data(stream, ANN[:-1])
            peer.settle()
        assert peer.reply(refused).status == "RESOURCE_EXHAUSTED"
        assert not peer.replies[reset].ended
        peer.h2.reset_stream(reset)
        peer.h2.send_data(finished, ANN[-1:], end_stream=True)
        assert peer.reply(finished).result.allowed
    assert used(peer, "ann") == 3


def test_a_connection_without_a_greeting_is_dropped_and_one_with_it_stays(timeless):
    with Peer(timeless.fast) as silent, Peer(timeless.fast) as polite:
        assert not is_dropped(silent, polite)
        timeless.loop.advance(GREETING_TIMEOUT - 0.01)
        assert not is_dropped(silent, polite)
        timeless.loop.advance(0.02)
        assert is_dropped(silent, polite)
        assert used(polite, "ann") == 0


def test_an_aged_connection_finishes_its_calls_and_ends(clock):
    with fast_server(MemoryStore(clock=clock), max_connection_age=0.1) as server, Peer(server.fast) as peer:
        stream = peer.begin()
        peer.until(lambda: len(peer.goaways) == 2)
        assert peer.goaways == [(ANY_STREAM, NO_ERROR), (stream, NO_ERROR)]
        peer.h2.send_data(stream, ANN, end_stream=True)
        assert peer.reply(stream).result.allowed
        peer.await_close()


def test_the_sdk_loses_no_call_while_its_connections_age(clock):
    with (
        fast_server(MemoryStore(clock=clock), max_connection_age=0.02) as server,
        Client(server.fast, timeout=PATIENCE, fail="closed") as client,
    ):
        seen, taken = set(), 0
        while len(seen) < 8:
            taken += 1
            assert client.keyed("api").take("ann").remaining == FULL - taken
            seen |= server.loop.call(connections_of(server).copy)


def test_health_checks_turn_to_not_serving_while_calls_still_work(server, peer):
    def check(name):
        reply = peer.reply(peer.send(framed(HealthCheckRequest(service=name).SerializeToString()), HEALTH))
        return HealthCheckResponse.FromString(reply.body[5:]).status if reply.body else reply.status

    names = "", "ratelimit", TAKE.split("/")[1]
    assert {check(name) for name in names} == {HealthCheckResponse.SERVING}
    assert check("absent") == "NOT_FOUND"
    server.begin_stop()
    assert {check(name) for name in names} == {HealthCheckResponse.NOT_SERVING}
    assert used(peer, "ann") == 0


def test_a_stop_answers_calls_in_flight_and_those_sent_before_the_peer_heard(on_redis):
    with store_held(on_redis) as peer:
        queued = peer.take("ann")
        peer.settle()
        stopping = in_thread(on_redis.stop)
        first_frame = peer.socket.recv(9, socket.MSG_PEEK)
        late = peer.take("ann")
        peer.until(lambda: len(peer.goaways) == 2)
        assert peer.goaways == [(ANY_STREAM, NO_ERROR), (late, NO_ERROR)]
        with pytest.raises(ConnectionRefusedError), Peer(on_redis.fast):
            pass
        on_redis.proxy.resume()
        assert [peer.reply(one).result.remaining for one in (queued, late)] == [FULL - 1, FULL - 2]
        peer.await_close()
    stopping.result(PATIENCE)
    assert first_frame[3] == 7, "the ping must follow the GOAWAY, or its answer proves nothing"


def test_the_last_replies_survive_a_peer_that_is_still_talking(server):
    with deaf_peer(server) as (peer, transport):
        stream = peer.take("ann")
        peer.flush()
        peer.h2.send_goaway()
        peer.flush()
        eventually(lambda: samples_of(server)["ratelimit_decisions_total", "api", "allowed"], "the decision")
        set_send_buffer(transport, 1 << 17)
        peer.socket.sendall(bytes.fromhex("000008060000000000") + bytes(8))  # PING
        assert peer.reply(stream).result.allowed


def test_a_stop_waits_for_its_grace_and_no_longer(timeless):
    with Peer(timeless.fast) as peer:
        finished, _ = peer.begin(), peer.begin()
        peer.settle()
        stopping = in_thread(timeless.stop)
        peer.until(lambda: len(peer.goaways) == 2)
        timeless.loop.advance(STOP_GRACE - 0.01)
        peer.settle()
        peer.h2.send_data(finished, ANN, end_stream=True)
        assert peer.reply(finished).result.allowed
        assert not stopping.done()
        timeless.loop.advance(0.02)
        peer.await_close()
    stopping.result(PATIENCE)


def test_metrics_count_its_calls(server, peer):
    for stream in peer.take("ann"), peer.take("ann"), peer.send(ANN, RESET), peer.take("ann", "absent"):
        peer.reply(stream)
    samples = samples_of(server)
    assert samples["ratelimit_decisions_total", "api", "allowed"] == 2
    assert samples["ratelimit_call_duration_seconds_count", "KeyedResultLimiterService/Take"] == 3
    assert samples["ratelimit_call_duration_seconds_count", "KeyedLimiterService/Reset"] == 1
    assert errors_of(server) == {"NOT_FOUND": 1}


@pytest.mark.parametrize("store", ["server", "on_redis"])
def test_connections_and_refused_calls_leave_no_reference_cycles(store, request):
    def visit():
        with Peer(server.fast) as peer:
            streams = [
                peer.take("ann"),
                peer.take("ann", "absent"),
                peer.take("k" * 2000),
                peer.begin("/a/b"),
            ]
            streams += [peer.send(body) for body in (b"", framed(b"\xff"), framed(b"", length=2**31))]
            streams += [peer.send(ANN, RESET), peer.take("ann", headers={"grpc-timeout": "0n"})]
            streams += [peer.send(framed(b"x", 1), headers={"grpc-encoding": "gzip"})]
            streams += [peer.send(LIST_SERVICES, REFLECT), peer.send(b"", WATCH)]
            peer.send(framed(b""), WATCH)
            assert all(peer.reply(stream).status for stream in streams)
            peer.begin()
            peer.settle()
        await_connections(server, 0)
        server.loop.call(bool)

    server = request.getfixturevalue(store)
    visit()
    gc.freeze()  # Leaves out the garbage of earlier tests, and of the first visit.
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        visit()
        gc.collect()
        kinds = {type(item) for item in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert {kind for kind in kinds if kind.__module__.startswith(("ratelimit", "ngh2"))} == set()


def test_workers_share_the_port_and_the_limit(redis_server, prefix, tmp_path):
    config, address = tmp_path / "limits.yaml", f"127.0.0.1:{free_port()}"
    config.write_text(
        f"store_prefix: {prefix}\nstore_timeout: 20s\nlimiters: {{api: {{limit: 1/minute, burst: {FULL}}}}}"
    )
    options = "--config", str(config), "--store", redis_server.url, "--fast-listen", address
    with ServerProcess(*options, "--workers", "2") as server, ExitStack() as stack:
        peers, workers = [], workers_of(server)

        def each_worker_has_answered():
            peers.append(stack.enter_context(Peer(address)))
            assert used(peers[-1], "ann") == len(peers) - 1
            return all(connections_of_process(pid, address) for pid in workers)

        assert len(workers) == 2
        eventually(each_worker_has_answered, "a connection to each worker")
        server.process.terminate()
        for peer in peers:
            with peer:
                peer.until(lambda peer=peer: peer.goaways)
        server.process.wait(PATIENCE)
    assert (server.process.returncode, server.errors) == (0, "")
    assert f"listening on {address} (fast gRPC)" in server.output


def test_a_real_client_reads_an_early_refusal_over_tls(clock, tmp_path):
    ca = PrivateCA(tmp_path)
    with fast_server(
        MemoryStore(clock=clock), tls_cert=Path(ca.cert_file), tls_key=Path(ca.key_file)
    ) as server:
        visitor = Visitor(server.addresses, TLS(ca=ca.ca_file))
        keys = "ann", "k" * MAX_MESSAGE_BYTES
        statuses = [visitor.status("fast", TAKE, {"limiter": "api", "key": key}) for key in keys]
    assert statuses == ["OK", "RESOURCE_EXHAUSTED"]


def test_a_taken_port_stops_the_start():
    with silent_address() as taken, pytest.raises(StartError, match=f"{taken}: Address already in use"):
        InProcessServer(MemoryStore(), fast_listen=taken).start()


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ngh2", None)
    with pytest.raises(ConfigError, match=r"--fast-listen.*needs the extra `fast`"):
        load_settings(None, ["api=1/s"], {"fast_listen": "127.0.0.1:0"}, environ={})
