"""What a server counts, and where that goes: Prometheus, traces and logs."""

from ratelimit_server._telemetry.exposition import CONTENT_TYPE, Exposition
from ratelimit_server._telemetry.logs import start_logging
from ratelimit_server._telemetry.metrics import ALLOWED, DEGRADED, DENIED, SHADOW_DENIED, Metrics

__all__ = [
    "ALLOWED", "CONTENT_TYPE", "DEGRADED", "DENIED", "SHADOW_DENIED", "Exposition", "Metrics",
    "start_logging",
]  # fmt: skip
