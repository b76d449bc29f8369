"""A span for each call. Only a server with `tracing: true` imports this, and so OpenTelemetry."""

import time
from collections.abc import Mapping

from grpc import StatusCode
from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from ratelimit_server._method import Method


class Tracing:
    """The standard OTEL_* variables say where spans go, and which are sampled."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "ratelimit"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("ratelimit")

    def record(self, method: Method, code: StatusCode, seconds: float, headers: Mapping[str, str]) -> None:
        """A call that has just ended. Its span holds no key, which may be personal."""
        attributes = {"rpc.service": method.service, "rpc.method": method.name}
        now = time.time_ns()
        span = self._tracer.start_span(
            method.path[1:],
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            {**attributes, "rpc.system": "grpc", "rpc.grpc.status_code": code.value[0]},
            start_time=now - round(seconds * 1e9),
        )
        if code is StatusCode.UNAVAILABLE:
            span.set_status(trace.StatusCode.ERROR)
        span.end(now)

    def close(self) -> None:
        self._provider.shutdown()
