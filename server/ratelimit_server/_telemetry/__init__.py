"""What a server counts, and where that goes: Prometheus, statsd, traces and logs."""

from ratelimit_server._telemetry.exposition import CONTENT_TYPE, Exposition
from ratelimit_server._telemetry.logs import start_logging
from ratelimit_server._telemetry.metrics import Metrics, stat_name
from ratelimit_server._telemetry.statsd import Statsd

__all__ = ["CONTENT_TYPE", "Exposition", "Metrics", "Statsd", "start_logging", "stat_name"]
