"""From a request or a function call to a key and an answer, for any framework."""

from ratelimit._web.admission import Admission, check_blocking
from ratelimit._web.decorator import limited
from ratelimit._web.headers import (
    Headers,
    HeaderStyle,
    Quota,
    asgi_headers,
    check_style,
    noted_on,
    quota_headers,
    with_earlier,
)
from ratelimit._web.key_functions import by_address, by_forwarded, by_header, by_path, combine, host_of
from ratelimit._web.paths import PathTable, resolved
from ratelimit._web.request import ASGIRequest, ForwardedRequest, Request, WSGIRequest, as_request, budget_of
from ratelimit._web.request_limiter import Hook, RequestLimiter, outcome
from ratelimit._web.route_limits import AppRouteLimits, BaseRouteLimits, RouteOptions, open_route_store
from ratelimit._web.route_rules import (
    NEEDS_A_LIMIT,
    UNAPPLIED,
    Marks,
    PlacedRules,
    RouteRule,
    check_marks,
    handlers_of,
    inside,
    mark,
    marks_of,
    placed,
    read_methods,
)
from ratelimit._web.user_input import Key, check_function, check_limiter, fit_key, is_async, own_limiter

__all__ = [
    "NEEDS_A_LIMIT", "UNAPPLIED", "ASGIRequest", "Admission", "AppRouteLimits", "BaseRouteLimits",
    "ForwardedRequest", "HeaderStyle", "Headers", "Hook", "Key", "Marks", "PathTable", "PlacedRules", "Quota",
    "Request", "RequestLimiter", "RouteOptions", "RouteRule", "WSGIRequest", "as_request", "asgi_headers",
    "budget_of", "by_address", "by_forwarded", "by_header", "by_path", "check_blocking", "check_function",
    "check_limiter", "check_marks", "check_style", "combine", "fit_key", "handlers_of", "host_of", "inside",
    "is_async", "limited", "mark", "marks_of", "noted_on", "open_route_store", "outcome", "own_limiter",
    "placed", "quota_headers", "read_methods", "resolved", "with_earlier",
]  # fmt: skip
