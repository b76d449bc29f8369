"""What the SDK adds to the contract: deadlines, outages, mistakes, restarts and forks."""

import concurrent.futures
import subprocess
import sys
from contextlib import ExitStack

import grpc
import grpc_testing
import pytest

from ratelimit import InvalidNError, MemoryStore, RateLimitError, Result, StoreError
from ratelimit.v1 import keyed_result_limiter_service_pb2 as keyed_result
from ratelimit_client import AsyncClient, Client, UnknownLimiterError, UnreachableError
from tests.support.backends import MODES, Driver, in_thread, redis_store
from tests.support.network import refusing_address, silent_address
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import Rule
from tests.support.server import InProcessServer

DAILY = Rule("token_bucket", 10, 86_400)
VERBS = ["allow", "take", "check", "wait", "reset"]


@pytest.fixture
def errors():
    return []


class Handles:
    """A client of either mode, whose handles block."""

    def __init__(self, client, loop):
        self._client = client
        self._loop = loop

    def keyed(self, name="api", **options):
        return Driver(self._client.keyed(name, **options), self._loop)

    def limiter(self, name="api", **options):
        return Driver(self._client.limiter(name, **options), self._loop)

    def every_call(self, name="api"):
        keyed, single = self.keyed(name), self.limiter(name)
        calls = [getattr(handle, verb) for handle in (keyed.on("key"), single) for verb in VERBS]
        return [*calls, keyed.reset_all]


@pytest.fixture(params=MODES)
def connect(request, loop, errors):
    with ExitStack() as stack:

        def build(address, **options):
            options = {"timeout": PATIENCE, "on_error": errors.append, **options}
            if request.param == "sync":
                return Handles(stack.enter_context(Client(address, **options)), None)
            client = loop.call(AsyncClient(address, **options).__aenter__)
            stack.callback(loop.call, client.__aexit__, None, None, None)
            return Handles(client, loop)

        yield build


@pytest.fixture
def server(clock):
    with InProcessServer(MemoryStore(clock=clock)) as server:
        server.define("api", DAILY)
        yield server


@pytest.fixture
def down():
    with refusing_address() as address:
        yield address


class Refuser(grpc.GenericRpcHandler):
    """A real server that notes each call's deadline and ends the call with `status`."""

    def __init__(self):
        self.status = grpc.StatusCode.NOT_FOUND
        self.deadlines = []

    def service(self, details):
        def refuse(request, context):
            self.deadlines.append(context.time_remaining())
            context.abort(self.status, "the reason")

        return grpc.unary_unary_rpc_method_handler(refuse)


@pytest.fixture
def refuser():
    refuser = Refuser()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, handlers=[refuser])
        refuser.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield refuser
        server.stop(None).wait(PATIENCE)


def test_every_call_carries_the_clients_deadline(connect, refuser):
    calls = connect(refuser.address, timeout=100).every_call()
    for call in calls:
        with pytest.raises(UnknownLimiterError):
            call()
    assert len(refuser.deadlines) == len(calls)
    # gRPC rounds a timeout up to three digits on the wire.
    assert all(100 - PATIENCE < seconds <= 101 for seconds in refuser.deadlines)


def test_a_call_has_a_deadline_even_if_nobody_sets_one(errors):
    with silent_address() as address, Client(address, on_error=errors.append) as client:
        assert in_thread(client.keyed("api").take, "key").result(PATIENCE).degraded
    assert [type(error) for error in errors] == [UnreachableError]


def test_a_server_that_never_answers_gets_the_policy(connect):
    with silent_address() as address:
        limiter = connect(address, timeout=0.05, fail="closed").keyed()
        assert limiter.take("key") == Result(False, 0, retry_after=1.0, degraded=True)


def test_an_unreachable_server_fails_open_by_default_and_is_reported(connect, down, errors):
    client = connect(down)
    for limiter in client.keyed().on("key"), client.limiter():
        assert limiter.take() == limiter.check() == limiter.wait() == Result(True, 0, degraded=True)
        assert limiter.allow() is True
    assert {type(error) for error in errors} == {UnreachableError}
    assert down in str(errors[0])


def test_failing_closed_denies_for_a_second_and_wait_raises(connect, down):
    client = connect(down, fail="closed")
    for limiter in client.keyed().on("key"), client.limiter():
        assert limiter.take() == limiter.check() == Result(False, 0, retry_after=1.0, degraded=True)
        assert limiter.allow() is False
        assert isinstance(limiter.start("wait").exception(PATIENCE), StoreError)


@pytest.mark.parametrize(("default", "own"), [("open", "closed"), ("closed", "open")])
def test_a_handle_can_name_its_own_policy(connect, down, default, own):
    client = connect(down, fail=default)
    assert client.keyed(fail=own).allow("key") is client.limiter(fail=own).allow() is (own == "open")
    assert client.keyed().allow("key") is (default == "open")


@pytest.mark.parametrize("fail", ["open", "closed"])
def test_cut_off_from_its_server_a_client_still_denies_an_invalid_n(connect, down, fail):
    limiter = connect(down, fail=fail).keyed().on("key")
    for n in 0, -1:
        assert limiter.take(n) == limiter.check(n) == Result(False, 0)
        assert limiter.allow(n) is False
        with pytest.raises(InvalidNError):
            limiter.wait(n)


def test_a_reset_that_did_not_happen_raises(connect, down):
    client = connect(down)
    for reset in client.keyed().on("key").reset, client.keyed().reset_all, client.limiter().reset:
        with pytest.raises(UnreachableError):
            reset()


def test_when_the_servers_store_is_down_the_servers_policy_answers(connect, down):
    with InProcessServer(redis_store(f"redis://{down}")) as server:
        server.define("api", DAILY, fail="open")
        server.define("login", DAILY, fail="closed")
        api = connect(server.address, fail="closed").keyed("api")
        login = connect(server.address, fail="open").keyed("login")
        assert api.take("key") == api.wait("key") == Result(True, 10, degraded=True)
        assert login.take("key") == Result(False, 10, retry_after=1.0, degraded=True)
        assert isinstance(login.start("wait", "key").exception(PATIENCE), StoreError)
        with pytest.raises(StoreError):
            api.reset("key")


def test_an_unknown_limiter_raises_and_never_fails_open(connect, server, errors):
    for call in connect(server.address, fail="open").every_call("apj"):
        with pytest.raises(UnknownLimiterError, match="apj"):
            call()
    assert errors == []


@pytest.mark.parametrize("status", ["UNAUTHENTICATED", "PERMISSION_DENIED", "INVALID_ARGUMENT"])
def test_a_refused_request_raises_with_the_reason_and_never_fails_open(connect, refuser, status):
    refuser.status = grpc.StatusCode[status]
    with pytest.raises(RateLimitError, match="the reason") as raised:
        connect(refuser.address, fail="open").keyed().take("key")
    assert not isinstance(raised.value, StoreError)


def test_a_take_that_failed_is_not_sent_again(connect, refuser):
    refuser.status = grpc.StatusCode.UNAVAILABLE
    assert connect(refuser.address).keyed().take("key").degraded
    assert len(refuser.deadlines) == 1


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    "options", [{"fail": "close"}, {"timeout": 0}, {"timeout": -1}, {"timeout": float("inf")}], ids=str
)
def test_a_client_with_senseless_options_is_refused(kind, options, down):
    with pytest.raises(ValueError, match=f"^ratelimit:.*{next(iter(options))}"):
        kind(down, **options)


def test_the_errors_sit_under_those_of_the_library():
    assert issubclass(UnreachableError, StoreError)
    assert issubclass(UnknownLimiterError, RateLimitError)
    assert not issubclass(UnknownLimiterError, StoreError)


def test_a_take_is_one_call_whose_reply_is_read_field_by_field(monkeypatch, down):
    service = keyed_result.DESCRIPTOR.services_by_name["KeyedResultLimiterService"]
    channel = grpc_testing.channel([service], grpc_testing.strict_real_time())
    monkeypatch.setattr(grpc, "insecure_channel", lambda *args, **kwargs: channel)
    call = in_thread(Client(down, timeout=PATIENCE).keyed("api").take, "user:42", 3)

    _, request, rpc = channel.take_unary_unary(service.methods_by_name["Take"])
    assert request == keyed_result.KeyedResultLimiterServiceTakeRequest(limiter="api", key="user:42", n=3)
    reply = {
        "limit": 30_000_000_000,
        "remaining": 2,
        "retry_after": {"seconds": 1, "nanos": 250_000_000},
        "reset_at": {"seconds": 1_800_000_000, "nanos": 500_000_000},
    }
    rpc.terminate(
        keyed_result.KeyedResultLimiterServiceTakeResponse(result=reply), (), grpc.StatusCode.OK, ""
    )
    assert call.result(PATIENCE) == Result(False, 30_000_000_000, 2, 1.25, 1_800_000_000.5)


def test_a_client_survives_a_server_restart(connect, server):
    limiter = connect(server.address).keyed().on("key")
    assert limiter.take() == Result(True, 10, 9)
    server.stop()
    assert limiter.take().degraded
    server.start()
    eventually(lambda: not limiter.check().degraded, "the client to reconnect")
    assert limiter.take() == Result(True, 10, 8)


FORKING_PROGRAM = """
import os, signal, sys
from ratelimit_client import Client

with Client(sys.argv[1], timeout=5, fail="closed") as client:
    api = client.keyed("api")
    if sys.argv[2] == "used":
        api.check("key")
    for _ in range(2):
        if (child := os.fork()) == 0:
            signal.alarm(10)
            print("child", api.take("key").remaining, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print("parent", api.take("key").remaining, flush=True)
"""


@pytest.mark.parametrize("before_fork", ["used", "unused"])
def test_a_client_works_on_both_sides_of_a_fork(server, before_fork):
    command = [sys.executable, "-c", FORKING_PROGRAM, server.address, before_fork]
    printed = subprocess.check_output(command, text=True, timeout=2 * PATIENCE)
    assert printed.splitlines() == ["child 9", "parent 8", "child 7", "parent 6"]


ASYNC_FORKING_PROGRAM = """
import asyncio, os, sys
from ratelimit_client import AsyncClient

api = AsyncClient(sys.argv[1], timeout=5, fail="closed").keyed("api")
print(asyncio.run(api.take("forked")).remaining, flush=True)
if os.fork() == 0:
    print(asyncio.run(api.take("forked")).remaining, flush=True)
    os._exit(0)
os.wait()
print(asyncio.run(api.take("forked")).remaining, flush=True)
os._exit(0)
"""


@pytest.mark.skipif(
    tuple(map(int, grpc.__version__.split(".")[:2])) < (1, 81),
    reason="an older grpcio cannot connect in a child whose parent used grpc.aio, as docs/guides/sdk.md says",
)
def test_an_async_client_works_on_both_sides_of_a_fork(server):
    command = [sys.executable, "-c", ASYNC_FORKING_PROGRAM, server.address]
    assert subprocess.check_output(command, text=True, timeout=2 * PATIENCE).split() == ["9", "8", "7"]


@pytest.mark.parametrize("target", ["http://127.0.0.1:50051", "localhost", "127.0.0.1:99999", "", None])
def test_a_mistyped_address_is_refused_and_so_cannot_fail_open(target):
    with pytest.raises(ValueError, match=r"^ratelimit: .*address"):
        Client(target)


@pytest.mark.parametrize(
    "mistake", [{"token": " "}, {"token": "x" * 4097}, {"token": "a\nb"}, {"target": "dns:///127.0.0.1"}]
)
def test_a_setting_that_would_pass_for_an_outage_is_refused(mistake):
    with pytest.raises(ValueError, match=r"^ratelimit:"):
        Client(**mistake)
