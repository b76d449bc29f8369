"""From a request or a function call to a key and an answer, for any framework."""

from ratelimit._adapters.admission import Admission
from ratelimit._adapters.decorator import limited
from ratelimit._adapters.headers import (
    Headers,
    HeaderStyle,
    Quota,
    asgi_headers,
    check_style,
    quota_headers,
    with_earlier,
)
from ratelimit._adapters.key_functions import by_address, by_forwarded, by_header, by_path, combine, host_of
from ratelimit._adapters.paths import resolved
from ratelimit._adapters.request import ASGIRequest, Request, WSGIRequest, as_request, budget_of
from ratelimit._adapters.request_limiter import Hook, RequestLimiter, outcome
from ratelimit._adapters.route_limits import AppRouteLimits, BaseRouteLimits, RouteOptions, open_route_store
from ratelimit._adapters.route_rules import (
    Marks,
    RouteRule,
    check_marks,
    handlers_of,
    mark,
    marks_of,
    read_methods,
)
from ratelimit._adapters.user_input import Key, check_function, check_limiter, fit_key, is_async, own_limiter

__all__ = [
    "ASGIRequest", "Admission", "AppRouteLimits", "BaseRouteLimits", "HeaderStyle", "Headers", "Hook", "Key",
    "Marks", "Quota", "Request", "RequestLimiter", "RouteOptions", "RouteRule", "WSGIRequest", "as_request",
    "asgi_headers", "budget_of", "by_address", "by_forwarded", "by_header", "by_path", "check_function",
    "check_limiter", "check_marks", "check_style", "combine", "fit_key", "handlers_of", "host_of", "is_async",
    "limited", "mark", "marks_of", "open_route_store", "outcome", "own_limiter", "quota_headers",
    "read_methods", "resolved", "with_earlier",
]  # fmt: skip
