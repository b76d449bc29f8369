"""A configured server with every listener open, and one way to call through each of them."""

import http.client
import json
import ssl
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
from google.protobuf import json_format

from ratelimit import ManualClock, MemoryStore
from tests.support.internals import METHODS, load_settings
from tests.support.polling import PATIENCE
from tests.support.rules import START
from tests.support.server import InProcessServer

TAKE = "/ratelimit.v1.KeyedResultLimiterService/Take"
RESET = "/ratelimit.v1.KeyedLimiterService/Reset"
RESET_ALL = "/ratelimit.v1.KeyedLimiterService/ResetAll"
RESET_SHARED = "/ratelimit.v1.LimiterService/Reset"
TAKE_ALL = "/ratelimit.v1.MultiService/Take"
LIST = "/ratelimit.v1.AdminService/ListLimiters"
ENVOY = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
JSON = {"content-type": "application/json"}

_RULES = """
domain: edge
descriptors:
  - {key: user, rate_limit: {unit: day, requests_per_unit: 1000}}
  - {key: named, limiter: api}
"""
GRPC_LISTENERS = {"grpc": "listen", "fast": "fast_listen"}
_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
_ENVOY_CODES = {200: "OK", 429: "OK", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}


def envoy_request(key="user", domain="edge", **more):
    return {"domain": domain, "descriptors": [{"entries": [{"key": key, "value": "ann"}], **more}]}


def configured(directory, text, environ=None):
    """`text` must have a limiter named `api`."""
    (directory / "rules.yaml").write_text(_RULES)
    (directory / "limits.yaml").write_text(f"envoy_config: rules.yaml\n{text}")
    return load_settings(directory / "limits.yaml", environ=environ or {})


@contextmanager
def listening(settings, host="127.0.0.1", store=None, **changes):
    addresses = dict.fromkeys(
        ("listen", "fast_listen", "http_listen", "envoy_http_listen", "envoy_debug_listen"), f"{host}:0"
    )
    fields = {name: value for name, value in vars(settings).items() if name not in ("limiters", "store")}
    store = MemoryStore(clock=ManualClock(START)) if store is None else store
    with InProcessServer(store, **fields | addresses | changes) as server:
        server.serve(settings.limiters)
        yield Visitor(
            {key: at.replace(host, "127.0.0.1") for key, at in server._server.addresses.items()},
            server=server,
        )


class Visitor:
    """`call` gives a gRPC status's name, and the reply as a dict or else the error's text."""

    def __init__(self, addresses, tls=None, server=None):
        self.addresses, self.tls, self.server = addresses, tls, server

    def using(self, tls):
        return Visitor(self.addresses, tls)

    def call(self, way, path, body, token=None, scheme="Bearer"):
        headers = {"authorization": f"{scheme} {token}"} if token else {}
        if way in GRPC_LISTENERS:
            return self._call_grpc(way, METHODS[path], body, headers)
        if way == "/json":
            assert path == ENVOY
            status, text, _ = self.http(way, body, JSON | headers, "envoy_http_listen")
            return _ENVOY_CODES[status], text
        status, text, _ = self.http(path, body, JSON | headers)
        reply = json.loads(text)
        return ("OK", reply) if status == 200 else (_CODES[reply["code"]], reply["message"])

    def status(self, *call, **options):
        return self.call(*call, **options)[0]

    def http(self, path, body=None, headers=JSON, listener="http_listen", method=None):
        address = self.addresses[listener]
        if self.tls and listener == "http_listen":
            context = ssl.create_default_context(cafile=self.tls.ca)
            if self.tls.cert:
                context.load_cert_chain(self.tls.cert, self.tls.key)
            connection = http.client.HTTPSConnection(address, timeout=PATIENCE, context=context)
        else:
            connection = http.client.HTTPConnection(address, timeout=PATIENCE)
        with closing(connection):
            payload = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, payload, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def channel(self, way="grpc"):
        address = self.addresses[GRPC_LISTENERS[way]]
        if not self.tls:
            return grpc.insecure_channel(address)
        pems = (file and Path(file).read_bytes() for file in (self.tls.ca, self.tls.key, self.tls.cert))
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems))

    def _call_grpc(self, way, method, body, headers):
        request = json_format.ParseDict(body, method.request()).SerializeToString()
        with self.channel(way) as channel:
            try:
                reply = channel.unary_unary(method.path)(request, PATIENCE, tuple(headers.items()))
            except grpc.RpcError as error:
                return error.code().name, error.details()
        message = method.response.FromString(reply)
        return "OK", json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
