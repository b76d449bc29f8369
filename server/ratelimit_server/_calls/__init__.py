"""The life of one call, whichever listener it came through."""

from ratelimit_server._calls.dispatcher import MAX_MESSAGE_BYTES, MAX_STREAMS, MAX_WAITING, Dispatcher
from ratelimit_server._calls.errors import CallError, invalid, refusal_of, too_late, unavailable
from ratelimit_server._calls.method import (
    CallName,
    DecisionPlan,
    Handler,
    Method,
    Scope,
    StoreTask,
    decoded,
    methods_of,
    responding,
)

__all__ = [
    "MAX_MESSAGE_BYTES", "MAX_STREAMS", "MAX_WAITING", "CallError", "CallName", "DecisionPlan", "Dispatcher",
    "Handler", "Method", "Scope", "StoreTask", "decoded", "invalid", "methods_of", "refusal_of", "responding",
    "too_late", "unavailable",
]  # fmt: skip
