"""The life of one call, whichever listener it came through."""

from ratelimit_server._calls.dispatcher import (
    MAX_MESSAGE_BYTES,
    MAX_STREAMS,
    MAX_WAITING,
    Dispatcher,
    decoded,
)
from ratelimit_server._calls.method import (
    CallError,
    Decision,
    Errand,
    Method,
    Planner,
    Scope,
    checked,
    invalid,
    methods_of,
    refusal_of,
    too_late,
    unavailable,
)

__all__ = [
    "MAX_MESSAGE_BYTES", "MAX_STREAMS", "MAX_WAITING", "CallError", "Decision", "Dispatcher", "Errand",
    "Method", "Planner", "Scope", "checked", "decoded", "invalid", "methods_of", "refusal_of", "too_late",
    "unavailable",
]  # fmt: skip
