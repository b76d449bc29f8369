"""The interceptors, on real grpcio servers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

import ratelimit
from ratelimit import MemoryStore, aio
from ratelimit.interceptor import AsyncRateLimitInterceptor, RateLimitInterceptor
from ratelimit.middleware import by_header
from ratelimit_client import AsyncClient, Client
from tests.support.backends import asleep, in_thread
from tests.support.polling import PATIENCE, eventually
from tests.support.server import InProcessServer

KINDS = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]


class Echo:
    def __init__(self):
        self.served = 0

    def _count(self, reply):
        self.served += 1
        return reply

    def unary_unary(self, request, context):
        return self._count(request)

    def unary_stream(self, request, context):
        yield self._count(request)

    def stream_unary(self, requests, context):
        return self._count(b"".join(requests))

    def stream_stream(self, requests, context):
        yield self._count(b"".join(requests))


class AsyncEcho(Echo):
    async def unary_unary(self, request, context):
        return self._count(request)

    async def unary_stream(self, request, context):
        yield self._count(request)

    async def stream_unary(self, requests, context):
        return self._count(b"".join([request async for request in requests]))

    async def stream_stream(self, requests, context):
        await context.write(self._count(await context.read()))


class Service:
    def __init__(self, flavour, clock, loop, cleanup):
        self.is_aio, self.clock, self.loop, self.cleanup = flavour != "sync", clock, loop, cleanup
        self.echo = AsyncEcho() if flavour == "aio" else Echo()

    def limiter(self, limit):
        library = aio if self.is_aio else ratelimit
        return library.KeyedSlidingWindow(limit, 2.5, store=MemoryStore(clock=self.clock))

    def start(self, limiter, address="127.0.0.1:0", **options):
        pool = self.cleanup.enter_context(ThreadPoolExecutor(2))
        make = grpc.aio.server if self.is_aio else grpc.server
        interceptor = (AsyncRateLimitInterceptor if self.is_aio else RateLimitInterceptor)(limiter, **options)
        server = self.loop.call(make, pool, interceptors=[interceptor])
        handlers = {
            kind: getattr(grpc, f"{kind}_rpc_method_handler")(getattr(self.echo, kind)) for kind in KINDS
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        port = server.add_insecure_port(address)
        self.loop.call(server.start)
        self.cleanup.callback(self.loop.call, server.stop, None)
        self.channel = self.cleanup.enter_context(grpc.insecure_channel(address.replace(":0", f":{port}")))

    def call(self, kind="unary_unary", message=b"hi", metadata=(), service="test.Echo"):
        """The reply, or else the error."""
        request = iter([message]) if kind.startswith("stream") else message
        try:
            reply = getattr(self.channel, kind)(f"/{service}/{kind}")(request, PATIENCE, metadata)
            return b"".join(reply) if kind.endswith("stream") else reply
        except grpc.RpcError as error:
            return error


@pytest.fixture(params=["sync", "aio", "aio with sync handlers"])
def service(request, clock, loop):
    with ExitStack() as cleanup:
        yield Service(request.param, clock, loop, cleanup)


def retry_delays(error):
    status = status_pb2.Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
    assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (status.code, status.message) == (error.code().value[0], error.details())
    infos = [error_details_pb2.RetryInfo() for _ in status.details]
    assert all(detail.Unpack(info) for detail, info in zip(status.details, infos, strict=True))
    return [info.retry_delay.ToMilliseconds() for info in infos]


@pytest.mark.parametrize("kind", KINDS)
def test_a_denied_call_gets_retry_info_and_never_reaches_its_handler(service, kind):
    service.start(service.limiter(1))
    assert service.call(kind) == b"hi"
    assert retry_delays(service.call(kind)) == [2500]
    service.clock.advance(2.5)
    assert (service.call(kind), service.echo.served) == (b"hi", 2)


def test_functions_see_the_metadata_the_message_and_the_method(service):
    service.start(
        service.limiter(5),
        key=by_header("token-bin"),
        cost=lambda call: len(call.message),
        skip=lambda call: call.path == "/test.Echo/stream_unary" and call.message is None,
    )
    ann, bob = [("token-bin", b"\xff\x00")], [("token-bin", b"\xfe" * 2000)]
    assert service.call(message=b"1234", metadata=ann) == b"1234"
    assert retry_delays(service.call(metadata=ann)) == [2500]
    assert service.call(metadata=bob) == service.call("stream_unary", metadata=ann) == b"hi"
    assert retry_delays(service.call(message=b"too big")) == []


def test_repeated_metadata_gets_no_fresh_budget(service):
    service.start(service.limiter(1), key=by_header("api-key"))
    first, *others = (service.call(metadata=[("api-key", "k"), ("api-key", one)]) for one in ("", "a", "b"))
    assert (first, [retry_delays(other) for other in others]) == (b"hi", [[2500], [2500]])
    assert service.call() == b"hi", "the address's budget is another one"


@pytest.mark.parametrize("prefix", ["/grpc.health.v1.Health", "/grpc.health.v1.Health/"])
def test_health_checks_are_limited_when_named(service, prefix):
    service.start(None, paths={prefix: service.limiter(1)})
    check = health_pb2_grpc.HealthStub(service.channel).Check
    check(health_pb2.HealthCheckRequest(), PATIENCE)
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        check(health_pb2.HealthCheckRequest(), PATIENCE)


def test_health_checks_and_unknown_methods_are_free_whatever_else_is_set(service):
    service.start(service.limiter(1), skip=lambda call: False, paths={"/test.Echo/unary_stream": None})
    for _ in range(2):
        reply = health_pb2_grpc.HealthStub(service.channel).Check(health_pb2.HealthCheckRequest(), PATIENCE)
        assert reply.status == reply.SERVING
        assert service.call(service="test.Missing").code() is grpc.StatusCode.UNIMPLEMENTED
        assert service.call("unary_stream") == b"hi"
    assert service.call() == b"hi"


@pytest.mark.parametrize(("address", "key"), [("127.0.0.1:0", "127.0.0.1"), ("unix:{}/s", "unix")])
def test_the_default_key_is_the_peers_address_without_its_port(service, address, key, tmp_path_factory):
    service.start(limiter := service.limiter(1), address.format(tmp_path_factory.mktemp("s")))
    service.call()
    assert not service.loop.call(limiter.check, key)


def test_a_remote_limiter_serves_too(service):
    server = service.cleanup.enter_context(InProcessServer(MemoryStore(clock=service.clock)))
    server.define("api", ("sliding_window", 1, 60))
    client = (AsyncClient if service.is_aio else Client)(server.address, timeout=PATIENCE)
    service.cleanup.callback(service.loop.call, client.close)
    service.start(client.keyed("api"))
    assert (service.call(), retry_delays(service.call())) == (b"hi", [60_000])


@pytest.mark.parametrize("service", ["sync"], indirect=True)
def test_a_stalled_decision_holds_up_no_other_call(service):
    stalled, released = threading.Event(), threading.Event()

    class Slow:
        def take(self, key, n=1):
            if not stalled.is_set():
                stalled.set()
                released.wait()
            return ratelimit.Result(True, 2)

    service.start(Slow())
    service.cleanup.callback(released.set)
    first = service.channel.unary_unary("/test.Echo/unary_unary").future(b"first")
    assert stalled.wait(PATIENCE)
    assert service.call() == b"hi"
    released.set()
    assert first.result(PATIENCE) == b"first"


def test_a_limiter_of_the_other_kind_is_refused():
    with pytest.raises(ValueError, match="RateLimitInterceptor needs a sync limiter"):
        RateLimitInterceptor(aio.KeyedFixedWindow(1, 1))
    with pytest.raises(ValueError, match="AsyncRateLimitInterceptor needs an async limiter"):
        AsyncRateLimitInterceptor(ratelimit.KeyedFixedWindow(1, 1))


def test_a_call_waits_for_room(service):
    service.start(service.limiter(1), wait=PATIENCE)
    service.call()
    held = in_thread(service.call)
    asleep(1)
    service.clock.advance(2.5)
    assert held.result(PATIENCE) == b"hi"


@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_is_held_while_the_handler_runs(service, kind):
    config, store = {"limiters": {"slots": {"algorithm": "concurrency", "limit": 1}}}, MemoryStore()
    watcher, used = ratelimit.EmbeddedClient(config, store=store), []
    service.echo._count = lambda reply: used.append(watcher.inspect("slots", "k").used) or reply
    limits = (aio if service.is_aio else ratelimit).EmbeddedClient(config, store=store)
    service.start(limits.keyed("slots"), key=lambda call: "k")
    assert (service.call(kind), used) == (b"hi", [1])
    eventually(lambda: watcher.inspect("slots", "k").used == 0)


def test_a_call_whose_key_function_raises_counts_by_address(service):
    service.start(service.limiter(1), key=lambda call: 1 / 0)
    assert (service.call(), retry_delays(service.call())) == (b"hi", [2500])


@pytest.mark.parametrize("service", ["sync", "aio"], indirect=True)
def test_a_key_function_may_abort_the_call(service):
    service.start(
        service.limiter(1), key=lambda call: call.raw.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")
    )
    assert (service.call().code(), service.echo.served) == (grpc.StatusCode.UNAUTHENTICATED, 0)
