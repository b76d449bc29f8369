"""The API as JSON, probes and metrics, over HTTP."""

from ratelimit_server._listeners.http.api import api_routes, metrics_route
from ratelimit_server._listeners.http.listener import HttpListener
from ratelimit_server._listeners.http.sites import sites_route

__all__ = ["HttpListener", "api_routes", "metrics_route", "sites_route"]
