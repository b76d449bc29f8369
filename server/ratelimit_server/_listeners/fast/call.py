"""One call on the fast listener."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeAlias

from google.protobuf.message import Message

from ratelimit_server._calls import CallError, Method, Scope

LEFT: Final = -math.inf
"""The deadline of a call whose caller has cancelled it or hung up."""
CALL_BYTES: Final = 2048


@dataclass(slots=True)
class Call:
    stream: int
    started: float
    """By `time.perf_counter`."""
    headers: dict[bytes, bytes]
    method: Method | None = None
    scope: Scope | None = None
    """None for health checks and reflection, which need no token."""
    deadline: float = math.inf
    """By `time.monotonic`."""
    body: bytes | bytearray = b""
    overhead: int = CALL_BYTES
    """About what it holds beside its body."""


Answers: TypeAlias = list[tuple[Call, Message | CallError]]
Send: TypeAlias = Callable[[Answers], None]
