"""One call on the fast listener."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit_server._method import CallError, Method, Scope

LEFT: Final = -math.inf
"""The deadline of a call whose caller has cancelled it or hung up."""

_log = logging.getLogger("ratelimit")


@dataclass(slots=True)
class Call:
    stream: int
    started: float
    """By `time.perf_counter`."""
    headers: dict[bytes, bytes]
    method: Method | None = None
    scope: Scope | None = None
    """None for a health check, which needs no token."""
    deadline: float = math.inf
    """By `time.monotonic`."""
    body: bytes | bytearray = b""


Answers: TypeAlias = list[tuple[Call, Message | CallError]]
Send: TypeAlias = Callable[[Answers], None]


def refusal_of(error: Exception) -> CallError:
    """A fault of ours ends the one call, and not the others that came with it."""
    if isinstance(error, CallError):
        # Their frames hold the list that it is about to join.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return error
    _log.error("a call failed", exc_info=error)
    return CallError(StatusCode.INTERNAL, "the server failed; its log says why")
