"""The server as any gRPC client sees it, through the generated stubs and real sockets."""

import socket
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import ratelimit
from ratelimit import MemoryStore
from ratelimit.redis import RedisStore
from ratelimit.v1 import (
    keyed_limiter_service_pb2,
    keyed_result_limiter_service_pb2,
    limiter_service_pb2,
    result_limiter_service_pb2,
)
from ratelimit.v1.result_pb2 import Result
from tests.support.backends import redis_store
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE
from tests.support.rules import START, Rule
from tests.support.server import COMMAND, InProcessServer, ServerProcess, clean_environment

FILES = (
    limiter_service_pb2,
    result_limiter_service_pb2,
    keyed_limiter_service_pb2,
    keyed_result_limiter_service_pb2,
)
SERVICES = [service for file in FILES for service in file.DESCRIPTOR.services_by_name.values()]
METHODS = {
    f"{service.name.removesuffix('Service')}.{method.name}": method
    for service in SERVICES
    for method in service.methods
}
DAILY = Rule("token_bucket", 10, 86_400)


def methods_with(field):
    return [name for name, method in METHODS.items() if field in method.input_type.fields_by_name]


class Api:
    """Calls any method. Unless told otherwise it names the limiter "api", and the key "key"."""

    def __init__(self, address):
        self.channel = grpc.insecure_channel(address)

    def __call__(self, name, **fields):
        method = METHODS[name]
        defaults = {"limiter": "api"} | ({"key": "key"} if name in methods_with("key") else {})
        defaults |= {"duration": {"seconds": 1}} if name in methods_with("duration") else {}
        defaults |= {"remaining": 0} if name in methods_with("remaining") else {}
        request = message_factory.GetMessageClass(method.input_type)(**defaults | fields)
        reply = self.send(name, request.SerializeToString())
        return message_factory.GetMessageClass(method.output_type).FromString(reply)

    def send(self, name, payload):
        path = f"/{METHODS[name].containing_service.full_name}/{METHODS[name].name}"
        return self.channel.unary_unary(path)(payload, timeout=PATIENCE)

    def refusal(self, name, **fields):
        with pytest.raises(grpc.RpcError) as raised:
            self(name, **fields)
        return raised.value

    def remaining(self):
        """What is left of the unkeyed allowance, and of the key's."""
        checks = "ResultLimiter.Check", "KeyedResultLimiter.Check"
        return tuple(self(check).result.remaining for check in checks)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


@pytest.fixture(params=["memory", "redis"])
def server(request, backends):
    server = backends(request, request.param, "remote").server
    server.define("api", DAILY)
    return server


@pytest.fixture
def api(server):
    """A client of `server`, on which 1 unit is used without a key, and 2 under "key"."""
    with Api(server.address) as api:
        api("KeyedLimiter.ResetAll")
        assert api("Limiter.Allow").allowed
        assert api("KeyedLimiter.Allow", n=2).allowed
        yield api


def verdict(response):
    if "result" not in response.DESCRIPTOR.fields_by_name:
        return response
    response.result.ClearField("terms")  # They have tests of their own.
    return response.result


@pytest.mark.parametrize(
    ("method", "remaining"),
    [
        ("Limiter.Allow", (8, 8)),
        ("ResultLimiter.Take", (8, 8)),
        ("ResultLimiter.Check", (9, 8)),
        ("KeyedLimiter.Allow", (9, 7)),
        ("KeyedResultLimiter.Take", (9, 7)),
        ("KeyedResultLimiter.Check", (9, 8)),
    ],
)
def test_an_absent_n_is_one(api, method, remaining):
    assert verdict(api(method)).allowed
    assert api.remaining() == remaining


@pytest.mark.parametrize("method", methods_with("n"))
def test_an_impossible_n_is_an_ordinary_denial_that_changes_nothing(api, method):
    for n in 0, -1, 11, 2**63 - 1, -(2**63):
        answer = verdict(api(method, n=n))
        assert answer == (
            Result(limit=10, reason="REASON_NEVER", denied_by=["api"])
            if isinstance(answer, Result)
            else type(answer)()
        )
    assert api.remaining() == (9, 8)


@pytest.mark.parametrize(
    ("method", "remaining"),
    [("Limiter.Reset", (10, 8)), ("KeyedLimiter.Reset", (9, 10)), ("KeyedLimiter.ResetAll", (10, 10))],
)
def test_reset_clears_its_own_state_and_reset_all_the_unkeyed_one_too(api, method, remaining):
    api(method)
    assert api.remaining() == remaining


def test_no_key_names_the_unkeyed_state(api):
    for key in "api", "_", "-", "*", " ", "\0", "{}", "None", "default", "global":
        assert api("KeyedResultLimiter.Take", key=key).result.remaining == 9
        api("KeyedLimiter.Reset", key=key)
    assert api.remaining() == (9, 8)


@pytest.mark.parametrize("method", METHODS)
def test_an_unknown_limiter_is_not_found_and_changes_nothing(api, method):
    refusal = api.refusal(method, limiter="apj")
    assert refusal.code() == grpc.StatusCode.NOT_FOUND
    assert "apj" in refusal.details()
    for name in "API", "*", "a\r\nb", "é" * 50_000:
        assert api.refusal(method, limiter=name).code() == grpc.StatusCode.NOT_FOUND
    assert api.remaining() == (9, 8)


@pytest.mark.parametrize("method", methods_with("key"))
def test_a_bad_key_is_an_invalid_argument_and_changes_nothing(api, method):
    for key in "", "x" * 1025, "é" * 513, "x" * 50_000:
        refusal = api.refusal(method, key=key)
        assert refusal.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "key" in refusal.details()
    assert api.remaining() == (9, 8)


def test_bytes_that_are_no_request_are_refused_and_change_nothing(api):
    for method in METHODS:
        with pytest.raises(grpc.RpcError) as raised:
            api.send(method, b"\x0a\x03api\xff\xff")
        assert raised.value.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL)
    assert api.remaining() == (9, 8)


def test_times_are_set_on_the_wire_only_when_they_mean_something(clock):
    with InProcessServer(MemoryStore(clock=clock)) as server, Api(server.address) as api:
        server.define("api", DAILY)
        server.define("window", Rule("fixed_window", 1, 60))
        clock.advance(0.25)
        end = {"seconds": START + 60}
        wait = {"seconds": 59, "nanos": 750_000_000}
        results = [verdict(api("ResultLimiter.Take", limiter=name)) for name in ("api", "window", "window")]
    assert results == [
        Result(allowed=True, limit=10, remaining=9),
        Result(allowed=True, limit=1, reset_at=end),
        Result(limit=1, retry_after=wait, reset_at=end, reason="REASON_LIMIT", denied_by=["window"]),
    ]


def test_a_limiter_that_is_no_longer_configured_is_not_found(server, api):
    server.forget_limiters()
    server.define("other", DAILY)
    assert api.refusal("Limiter.Allow").code() == grpc.StatusCode.NOT_FOUND
    assert api("Limiter.Allow", limiter="other").allowed


@pytest.mark.parametrize("fail", ["open", "closed"])
def test_with_the_store_down_decisions_are_degraded_and_resets_unavailable(fail):
    with (
        refusing_address() as down,
        InProcessServer(redis_store(f"redis://{down}")) as server,
        Api(server.address) as api,
    ):
        server.define("api", DAILY, fail)
        for method in METHODS:
            if method in methods_with("n"):
                answer = verdict(api(method))
                assert (answer.allowed, answer.degraded) == (fail == "open", True)
            else:
                assert api.refusal(method).code() == grpc.StatusCode.UNAVAILABLE


def test_health_reports_the_server_and_each_service(api):
    check = health_pb2_grpc.HealthStub(api.channel).Check
    for name in "", *(service.full_name for service in SERVICES):
        reply = check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError) as raised:
        check(health_pb2.HealthCheckRequest(service="no.such.Service"), timeout=PATIENCE)
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection_describes_every_service_to_a_client_without_stubs(api):
    database = ProtoReflectionDescriptorDatabase(api.channel)
    pool = descriptor_pool.DescriptorPool(database)
    listed = set(database.get_services())
    assert "grpc.health.v1.Health" in listed
    for service in SERVICES:
        assert service.full_name in listed
        assert list(pool.FindServiceByName(service.full_name).methods_by_name) == list(
            service.methods_by_name
        )


def assert_cannot_serve_on(address):
    command = [COMMAND, "serve", "--limit", "api=1/s", "--listen", address]
    ended = subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert ended.returncode == 2
    assert address in ended.stderr
    assert "Traceback" not in ended.stderr
    assert "listening" not in ended.stdout


def test_a_port_that_another_program_holds_is_an_error():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        assert_cannot_serve_on(f"127.0.0.1:{holder.getsockname()[1]}")


def test_the_command_says_what_it_serves_keeps_its_port_from_a_second_copy_and_stops_cleanly():
    with ServerProcess("--limit", "api=10/24h") as first, Api(first.address) as api:
        assert_cannot_serve_on(first.address)
        assert verdict(api("KeyedResultLimiter.Take")) == Result(allowed=True, limit=10, remaining=9)
    assert first.process.returncode == 0
    assert "api" in first.output
    assert "Traceback" not in first.errors


def test_a_server_and_the_library_share_a_limit_through_redis_by_default(redis_server, prefix):
    store = RedisStore(redis_server.url, timeout=PATIENCE)
    assert DAILY.build(ratelimit, store=store, name=prefix).take("key", 4).remaining == 6
    store.close()
    arguments = "--limit", f"{prefix}=10/24h", "--store", redis_server.url
    with ServerProcess(*arguments) as server, Api(server.address) as api:
        assert api("KeyedResultLimiter.Take", limiter=prefix).result.remaining == 5
