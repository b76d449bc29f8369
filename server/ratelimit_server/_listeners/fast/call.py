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
    """This time is by `time.perf_counter`."""
    headers: dict[bytes, bytes]
    method: Method | None = None
    scope: Scope | None = None
    """It is None for health checks and reflection, which need no token."""
    deadline: float = math.inf
    """This time is by `time.monotonic`."""
    body: bytes | bytearray = b""
    overhead: int = CALL_BYTES
    """The call holds about this many bytes beside its body."""


Answers: TypeAlias = list[tuple[Call, Message | CallError]]
Send: TypeAlias = Callable[[Answers], None]
