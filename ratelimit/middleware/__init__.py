"""Rate limits for ASGI and WSGI apps. It imports no framework."""

from ratelimit._web import Request, by_address, by_forwarded, by_header, by_path, combine
from ratelimit.middleware._asgi import ASGIMiddleware
from ratelimit.middleware._wsgi import WSGIMiddleware

__all__ = [
    "ASGIMiddleware",
    "Request",
    "WSGIMiddleware",
    "by_address",
    "by_forwarded",
    "by_header",
    "by_path",
    "combine",
]
