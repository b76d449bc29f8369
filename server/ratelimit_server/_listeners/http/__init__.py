"""The API as JSON, probes, metrics and the page, over HTTP."""

from ratelimit_server._listeners.http.api import api_routes, metrics_route
from ratelimit_server._listeners.http.listener import HttpListener
from ratelimit_server._listeners.http.sites import sites_route
from ratelimit_server._listeners.http.ui import ui_routes

__all__ = ["HttpListener", "api_routes", "metrics_route", "sites_route", "ui_routes"]
