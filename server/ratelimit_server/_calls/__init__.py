"""The life of one call, whichever listener it came through."""

from ratelimit_server._calls.anonymous import block_length, bounded
from ratelimit_server._calls.dispatcher import MAX_MESSAGE_BYTES, MAX_STREAMS, MAX_WAITING, Dispatcher
from ratelimit_server._calls.errors import CallError, invalid, refusal_of, too_late, unavailable
from ratelimit_server._calls.method import CallName, Handler, Method, Scope, Task, decoded, methods_of

__all__ = [
    "MAX_MESSAGE_BYTES", "MAX_STREAMS", "MAX_WAITING", "CallError", "CallName", "Dispatcher", "Handler",
    "Method", "Scope", "Task", "block_length", "bounded", "decoded", "invalid", "methods_of", "refusal_of",
    "too_late", "unavailable",
]  # fmt: skip
