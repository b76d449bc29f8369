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
    DecisionPlan,
    Method,
    Planner,
    Scope,
    StoreTask,
    checked,
    invalid,
    methods_of,
    refusal_of,
    too_late,
    unavailable,
)

__all__ = [
    "MAX_MESSAGE_BYTES", "MAX_STREAMS", "MAX_WAITING", "CallError", "DecisionPlan", "Dispatcher", "Method",
    "Planner", "Scope", "StoreTask", "checked", "decoded", "invalid", "methods_of", "refusal_of", "too_late",
    "unavailable",
]  # fmt: skip
