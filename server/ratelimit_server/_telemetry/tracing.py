"""A span for each call. Only a server with `tracing: true` imports this, and so OpenTelemetry."""

import logging
import threading
import time
from collections.abc import Mapping
from typing import Final

from grpc import StatusCode
from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

_FLUSH_GRACE: Final = 2.0


class Tracing:
    """The standard OTEL_* variables say where spans go, and which are sampled."""

    def __init__(self) -> None:
        # These warn of each malformed header, so any caller could fill the log.
        for parser in ("trace", "baggage", "propagators"):
            logging.getLogger(f"opentelemetry.{parser}").setLevel(logging.ERROR)
        resource = Resource.create({SERVICE_NAME: "ratelimit"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("ratelimit")

    def record(
        self, service: str, method: str, code: StatusCode, seconds: float, headers: Mapping[str, str]
    ) -> None:
        """Record a call that has just ended. The span leaves out the key, which may be personal data."""
        attributes = {"rpc.service": service, "rpc.method": method}
        now = time.time_ns()
        span = self._tracer.start_span(
            f"{service}/{method}",
            propagate.extract(headers),
            trace.SpanKind.SERVER,
            {**attributes, "rpc.system": "grpc", "rpc.grpc.status_code": code.value[0]},
            start_time=now - round(seconds * 1e9),
        )
        if code in (StatusCode.UNAVAILABLE, StatusCode.INTERNAL):
            span.set_status(trace.StatusCode.ERROR)
        span.end(now)

    def close(self) -> None:
        """Send the last spans. The exporter would wait 10 s or more for a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_GRACE)
