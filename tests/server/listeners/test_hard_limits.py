"""The table of docs/reference/limits.md: past a limit, the refusal is clear and nothing is charged."""

import http.client
import json
import logging
import threading
from contextlib import closing, contextmanager

import grpc
import pytest
from google.protobuf import json_format
from grpc._cython import cygrpc

from benchmarks.soak import growth
from ratelimit import ConfigError
from ratelimit_server._listeners import connections
from tests.support.backends import redis_store
from tests.support.documented import (
    GREETING_TIMEOUT,
    MAX_BATCH_ITEMS,
    MAX_BODY_BYTES,
    MAX_CHARGES,
    MAX_DECODED_HEADER_BYTES,
    MAX_DEPTH,
    MAX_FILE_BYTES,
    MAX_HEADER_BYTES,
    MAX_KEY_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_STREAMS,
    MAX_VALUES,
    READ_TIMEOUT,
)
from tests.support.envoy import METHOD as ENVOY
from tests.support.files import ROOT
from tests.support.internals import METHODS, RateLimitResponse, dispatcher_module, load_settings
from tests.support.internals import connection as fast
from tests.support.polling import PATIENCE, eventually
from tests.support.proxy import Proxy
from tests.support.server import InProcessServer

TAKE = "/ratelimit.v1.KeyedResultLimiterService/Take"
CHECK = "/ratelimit.v1.KeyedResultLimiterService/Check"
GROUP = "/ratelimit.v1.MultiService/Take"
RESET = "/ratelimit.v1.KeyedLimiterService/Reset"
ANN = {"limiter": "open", "key": "ann"}
FULL = 1000
CONFIG = f"""
envoy_config: rules.yaml
limiters:
  open: {FULL}/day
  closed: {{limit: {FULL}/day, fail: closed}}
"""
RULES = """
domain: shop
descriptors:
  - {key: open, limiter: open}
  - {key: closed, limiter: closed}
  - {key: plain, rate_limit: {unit: day, requests_per_unit: 5}}
"""


class Rig:
    """A server that reaches Redis through a proxy, and its callers."""

    def __init__(self, server, proxy, channel):
        self.server, self.proxy, self.channel = server, proxy, channel

    def send(self, path, fields, timeout=PATIENCE):
        method = METHODS[path]
        call = self.channel.unary_unary(path, method.request.SerializeToString, method.response.FromString)
        return call.future(json_format.ParseDict(fields, method.request()), timeout=timeout)

    def ask(self, path, fields):
        return self.send(path, fields).result()

    def refusal(self, path, fields):
        call = self.send(path, fields)
        return f"{call.code().name}: {call.details()}"

    @contextmanager
    def posting(self, path, body):
        address = self.server.addresses["http_listen"]
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("POST", path, body, {"content-type": "application/json"})
            yield connection

    def post(self, path, body):
        with self.posting(path, body) as connection, connection.getresponse() as response:
            return response.status, response.read().decode()

    def used(self, limiter="open"):
        result = self.ask(CHECK, ANN | {"limiter": limiter}).result
        assert not result.degraded
        return result.limit - result.remaining

    def await_waiting(self, count):
        eventually(lambda: self.server.dispatcher.waiting == count, f"{count} waiting calls")

    @contextmanager
    def store_held(self):
        """One call is on its way to Redis for the length of the block, so later ones queue."""
        self.used()
        self.proxy.go_silent()
        before = self.proxy.requests
        held = self.send(TAKE, ANN | {"key": "held"})
        eventually(lambda: self.proxy.requests > before, "the batch to leave")
        try:
            yield
        finally:
            self.proxy.resume()
        assert not held.result().result.degraded


@pytest.fixture
def rig(redis_server, clock, prefix, tmp_path):
    (tmp_path / "limits.yaml").write_text(CONFIG)
    (tmp_path / "rules.yaml").write_text(RULES)
    settings = load_settings(tmp_path / "limits.yaml", environ={})
    with Proxy(redis_server) as proxy:
        store = redis_store(proxy.url, clock=clock, prefix=prefix, timeout=PATIENCE, on_error=lambda _: None)
        with (
            InProcessServer(store, http_listen="127.0.0.1:0") as server,
            grpc.insecure_channel(server.address) as channel,
        ):
            server.serve(settings.limiters, envoy=settings.envoy)
            yield Rig(server, proxy, channel)


def descriptors(*keys):
    return {"domain": "shop", "descriptors": [{"entries": [{"key": key, "value": "ann"}]} for key in keys]}


def test_a_request_past_a_limit_is_refused_by_name_and_charges_nothing(rig):
    def with_key(key):
        return {"charges": [ANN, ANN | {"key": key}]}

    size, body_size = MAX_MESSAGE_BYTES, MAX_BODY_BYTES
    refusal = rig.refusal(GROUP, with_key("k" * size))
    assert refusal.startswith("RESOURCE_EXHAUSTED")
    assert str(size) in refusal
    status, text = rig.post(TAKE, json.dumps(ANN).ljust(body_size + 1))
    assert status == 413
    assert f"over {body_size:,} bytes" in text

    for fields, problem in [
        (with_key("k" * (MAX_KEY_BYTES + 1)), f"a key must be at most {MAX_KEY_BYTES} bytes"),
        (with_key("é" * (MAX_KEY_BYTES // 2 + 1)), f"a key must be at most {MAX_KEY_BYTES} bytes"),
        ({"charges": [ANN] * (MAX_CHARGES + 1)}, f"a group takes 1 to {MAX_CHARGES} limits"),
    ]:
        assert rig.refusal(GROUP, fields).startswith(f"INVALID_ARGUMENT: {problem}")
        status, text = rig.post(GROUP, json.dumps(fields))
        assert status == 400
        assert problem in text

    assert rig.post(TAKE, '{"key":' + "[" * 100_000)[0] == 400
    crowded = rig.ask(ENVOY, descriptors(*["open"] * (MAX_CHARGES + 1)))
    assert crowded.overall_code == RateLimitResponse.OVER_LIMIT
    assert rig.used() == 0


def test_a_request_at_a_limit_is_served(rig):
    assert rig.ask(TAKE, ANN | {"key": "k" * MAX_KEY_BYTES}).result.allowed
    assert rig.post(TAKE, json.dumps(ANN).ljust(MAX_BODY_BYTES))[0] == 200
    assert rig.ask(GROUP, {"charges": [ANN] * MAX_CHARGES}).allowed
    assert rig.ask(ENVOY, descriptors(*["open"] * MAX_CHARGES)).overall_code == RateLimitResponse.OK
    assert rig.used() == 1 + 2 * MAX_CHARGES


NESTED = "[" * (MAX_DEPTH + 1) + "x" + "]" * (MAX_DEPTH + 1)
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize("kind", ["config", "envoy_config"])
@pytest.mark.parametrize(
    ("text", "problem"),
    [
        pytest.param("#" * (MAX_FILE_BYTES + 1), f"within {MAX_FILE_BYTES:,} bytes", id="size"),
        pytest.param(NESTED, f"over {MAX_DEPTH} levels", id="depth"),
        pytest.param(ALIASES, f"over {MAX_VALUES:,} values", id="aliases"),
    ],
)
def test_a_file_past_a_limit_is_refused_by_name(kind, text, problem, tmp_path):
    file = tmp_path / "large.yaml"
    file.write_text(text)
    with pytest.raises(ConfigError, match=rf"large\.yaml.*{problem}"):
        load_settings(environ={f"RATELIMIT_{kind.upper()}": str(file)})


def test_a_call_that_expired_while_the_loop_was_blocked_is_not_charged(rig):
    rig.used()
    blocked, release = threading.Event(), threading.Event()
    rig.server.loop.submit(lambda: (blocked.set(), release.wait(PATIENCE)))
    assert blocked.wait(PATIENCE)
    calls = [rig.send(TAKE, ANN, timeout=0.1) for _ in range(20)]
    codes = {call.code() for call in calls}
    release.set()
    assert codes == {grpc.StatusCode.DEADLINE_EXCEEDED}
    assert [rig.used(), rig.used()] == [0, 0]


def test_a_call_that_ran_out_of_time_behind_another_batch_is_not_charged(rig):
    with rig.store_held():
        patient = rig.send(TAKE, ANN)
        expiring = rig.send(TAKE, ANN | {"n": 10}, timeout=2)
        assert expiring.result().result.degraded
        rig.await_waiting(2)
    assert patient.result().result.allowed
    assert rig.used() == 1


def test_an_http_caller_who_hung_up_behind_another_batch_is_not_charged(rig):
    with rig.store_held():
        with rig.posting(TAKE, json.dumps(ANN)):
            rig.await_waiting(2)
        eventually(lambda: rig.server.dispatcher.metrics.refusals, "the call to end")
    assert rig.used() == 0


def test_a_caller_who_left_during_the_reply_is_not_logged_as_an_error(rig, caplog):
    # The race is too narrow to arrange, so these go straight to gRPC's logger. `make soak` meets it.
    for error in cygrpc.ExecuteBatchError("gone"), KeyError("a real fault"):
        cygrpc._LOGGER.log(logging.ERROR, "failed", exc_info=error)
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


def test_the_page_states_the_limits_of_the_code():
    """A number comes from the code only where no test reaches the limit itself."""
    page = (ROOT / "docs" / "reference" / "limits.md").read_text()
    for name, value in {
        "gRPC message": f"{MAX_MESSAGE_BYTES / 2**20:g} MiB",
        "HTTP body": f"{MAX_BODY_BYTES / 2**20:g} MiB",
        "Time for an HTTP body to arrive": f"{READ_TIMEOUT:g} s",
        "Key": f"{MAX_KEY_BYTES:,} bytes of UTF-8",
        "Items in a batch": f"{MAX_BATCH_ITEMS:,}",
        "Charges in a group": MAX_CHARGES,
        "Descriptors in an Envoy request": MAX_CHARGES,
        "Calls at once on a gRPC connection": f"{MAX_STREAMS:,}",
        "Connections to the fast and HTTP listeners, in all": f"{connections.MAX_CONNECTIONS:,}",
        "Unfinished requests and unsent replies on those": f"{connections.MAX_HELD_BYTES / 2**20:g} MiB",
        "Headers of a call, on the fast listener": f"{MAX_HEADER_BYTES / 2**10:g} KiB",
        "Headers that the fast listener decodes in order to refuse a call": (
            f"{MAX_DECODED_HEADER_BYTES / 2**10:g} KiB, and 64 KiB in one header"
        ),
        "Unfinished requests on a fast connection": f"{fast.MAX_BUFFERED_BYTES / 2**20:g} MiB",
        "Replies that flow control holds back on a fast connection": (
            f"{fast.MAX_BUFFERED_BYTES / 2**20:g} MiB"
        ),
        "Time for a fast connection's TLS handshake, and again for its HTTP/2 greeting": (
            f"{GREETING_TIMEOUT:g} s"
        ),
        "Calls waiting for the store": f"{dispatcher_module.MAX_WAITING:,}",
        "Charges in those calls": f"{dispatcher_module.MAX_WAITING_CHARGES:,}",
        "Size of a configuration or rule file": f"{MAX_FILE_BYTES / 2**20:g} MiB",
        "Nesting in a file": f"{MAX_DEPTH} levels",
        "Keys and values in a file, with aliases written out": f"{MAX_VALUES:,}",
    }.items():
        assert f"| {name} | {value} |" in page


def test_the_soak_tells_a_leak_from_warming_up():
    assert growth([40, 50, 60] + [60] * 6) == 0
    assert growth(range(40, 49)) == 3
