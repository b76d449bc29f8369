"""Envoy's side of the server: callers of ShouldRateLimit, and a real Envoy.

A new way to ask, such as another listener, is one entry in LISTENERS.
"""

import http.client
import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

import ratelimit
from tests.support.backends import STORES
from tests.support.internals import EnvoySettings, RateLimitResponse, load_rules, load_settings
from tests.support.listeners import GRPC_LISTENERS
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import START
from tests.support.server import InProcessServer

EXAMPLE = Path(__file__).parents[2] / "examples" / "envoy"
METHOD = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
WEEK = 7 * 86_400
LOOPBACK = dict.fromkeys(("GRPC_HOST", "HOST", "DEBUG_HOST"), "127.0.0.1")
LOOPBACK |= dict.fromkeys(("GRPC_PORT", "PORT", "DEBUG_PORT"), "0")


class CallFailedError(Exception):
    """Its text starts with the name of the status."""


@contextmanager
def grpc_caller(address):
    """Yields `ask(request)`, for a message or its bytes."""
    with grpc.insecure_channel(address) as channel:
        call = channel.unary_unary(METHOD, response_deserializer=RateLimitResponse.FromString)

        def ask(request):
            wire = request if isinstance(request, bytes) else request.SerializeToString()
            try:
                return call(wire, timeout=PATIENCE)
            except grpc.RpcError as error:
                raise CallFailedError(f"{error.code().name}: {error.details()}") from None

        yield ask


LISTENERS = GRPC_LISTENERS


class Service:
    """A running server on a manual clock, and `ask`, which calls it."""

    def __init__(self, server, address, clock, ask):
        self.server = server
        self.address = address
        self.clock = clock
        self.ask = ask

    def load(self, rules, config=None, **switches):
        """Serve the rule file or directory `rules`, with the limiters of the file `config`."""
        limiters = load_settings(config, environ={}).limiters if config else {}
        self.server.serve(limiters, envoy=EnvoySettings(load_rules(rules, limiters).domains, **switches))

    def begin_test(self):
        """Move on to the start of a week, by when shorter limits have forgotten all."""
        self.clock.advance(2 * WEEK - self.clock.now() % WEEK)


@contextmanager
def running_service(store, clock, listener="grpc"):
    key = LISTENERS[listener]
    with (
        InProcessServer(store, **{key: "127.0.0.1:0"}) as server,
        grpc_caller(address := server.addresses[key]) as ask,
    ):
        yield Service(server, address, clock, ask)


@contextmanager
def shared_services():
    """Yield `get(request, store, listener)`, which starts each service once."""
    started = {}
    with ExitStack() as stack:

        def get(request, store, listener="grpc"):
            if (store, listener) not in started:
                clock = ratelimit.ManualClock(START)
                service = running_service(STORES[store](request, clock), clock, listener)
                started[store, listener] = stack.enter_context(service)
            started[store, listener].begin_test()
            return started[store, listener]

        yield get


class Envoy:
    """The example's Envoy, asking the server at `address`. Only its two ports are changed.

    With `ca_file`, it asks over TLS.
    """

    def __init__(self, address, directory, ca_file=None):
        self.port = free_port()
        self._config, self._log = directory / "envoy.yaml", directory / "envoy.log"
        text = (EXAMPLE / "envoy.yaml").read_text()
        for old, new in ("10000", self.port), ("50051", address.rpartition(":")[2]):
            assert text.count(f"port_value: {old}") == 1
            text = text.replace(f"port_value: {old}", f"port_value: {new}")
        if ca_file:
            tls = {
                "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
                "common_tls_context": {"validation_context": {"trusted_ca": {"filename": ca_file}}},
            }
            cluster = "    - name: ratelimit\n"
            socket = json.dumps({"name": "tls", "typed_config": tls})
            text = text.replace(cluster, f"{cluster}      transport_socket: {socket}\n")
        self._config.write_text(text)

    def __enter__(self):
        command = [Path(sys.executable).with_name("envoy"), "-c", self._config]
        command += ["--concurrency", "1", "--disable-hot-restart"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            eventually(self._is_ready, "Envoy to start", pause=0.01)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait(PATIENCE)

    def _is_ready(self):
        exited = self._process.poll() is not None
        log = self._log.read_text()
        if exited:
            raise RuntimeError(f"Envoy exited:\n{log}")
        return "starting main dispatch loop" in log and "starting workers" in log

    def get(self, path, user):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        try:
            connection.request("GET", path, headers={"x-user": user})
            response = connection.getresponse()
            response.body = response.read()
            return response
        finally:
            connection.close()
