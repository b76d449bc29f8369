"""What a server counts, and where that goes: Prometheus, traces and logs."""

from ratelimit_server._telemetry.exposition import CONTENT_TYPE, Exposition
from ratelimit_server._telemetry.logs import start_logging
from ratelimit_server._telemetry.metrics import Metrics

__all__ = ["CONTENT_TYPE", "Exposition", "Metrics", "start_logging"]
