"""Spans, as a collector receives them from a real `ratelimit serve`."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.internals import METHODS
from tests.support.listeners import JSON, TAKE, Visitor
from tests.support.network import free_port
from tests.support.polling import PATIENCE
from tests.support.server import ServerProcess

TRACE, HTTP_PARENT, GRPC_PARENTS = "ab" * 16, "02" * 8, {"grpc": "01" * 8, "fast": "04" * 8}


@pytest.fixture
def exports(monkeypatch):
    """What servers have sent to a stand-in collector, by the path that they sent it to."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append((self.path, ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=collector.serve_forever, args=(0.01,)).start()
        yield received
        collector.shutdown()


def child_of(parent, sampled=True):
    return {"traceparent": f"00-{TRACE}-{parent}-{sampled:02x}"}


def serve_calls(directory, setting):
    """Run a server through a few calls, and stop it, which sends what spans are left."""
    config, (address, fast) = directory / "limits.yaml", (f"127.0.0.1:{free_port()}" for _ in range(2))
    config.write_text(f"limiters: {{api: 9/hour}}\n{setting}")
    with ServerProcess("--config", str(config), "--http-listen", address, "--fast-listen", fast) as server:
        visitor = Visitor({"listen": server.address, "http_listen": address, "fast_listen": fast})
        request = METHODS[TAKE].request(limiter="api", key="personal").SerializeToString()
        malformed = {"tracestate": "not a pair", "baggage": "not a pair"}
        for way, parent in GRPC_PARENTS.items():
            with visitor.channel(way) as channel:
                for headers in (child_of(parent) | malformed, child_of("03" * 8, sampled=False)):
                    channel.unary_unary(TAKE)(request, PATIENCE, tuple(headers.items()))
        assert visitor.http(TAKE, {"limiter": "personal", "key": "k"}, JSON | child_of(HTTP_PARENT))[0] == 404
    assert server.process.returncode == 0
    return server


def attributes_of(item):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in item.attributes}


def test_each_sampled_call_sends_a_span_under_the_callers(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "limits")
    server = serve_calls(tmp_path, "tracing: true")

    assert {path for path, _ in exports} == {"/v1/traces"}
    batches = [batch for _, export in exports for batch in export.resource_spans]
    assert {attributes_of(batch.resource)["service.name"] for batch in batches} == {"limits"}
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    assert [span.parent_span_id.hex() for span in spans] == [*GRPC_PARENTS.values(), HTTP_PARENT]
    for span, code in zip(spans, (0, 0, 5), strict=True):
        assert (span.trace_id.hex(), span.name, span.kind) == (TRACE, TAKE[1:], Span.SPAN_KIND_SERVER)
        assert span.start_time_unix_nano < span.end_time_unix_nano
        assert attributes_of(span) == {
            "rpc.system": "grpc",
            "rpc.service": "ratelimit.v1.KeyedResultLimiterService",
            "rpc.method": "Take",
            "rpc.grpc.status_code": code,
        }
    assert "personal" not in str(exports)
    assert server.errors == "", "a caller's malformed headers could fill the log"


def test_with_tracing_off_opentelemetry_is_not_imported(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imports = serve_calls(tmp_path, "").errors
    assert "ratelimit_server._calls.dispatcher" in imports
    assert "opentelemetry" not in imports
    assert exports == []
