"""The header `grpc-timeout`, by which a caller says how long it will wait."""

import math
import re
from typing import Final

from grpc import StatusCode

from ratelimit_server._calls import CallError

_TIMEOUT: Final = re.compile(rb"\d{1,8}[HMSmun]")
_SECONDS: Final = dict(zip(b"HMSmun", (3600, 60, 1, 1e-3, 1e-6, 1e-9), strict=True))


def seconds_of(timeout: bytes | None, if_malformed: StatusCode = StatusCode.INTERNAL) -> float:
    if timeout is None:
        return math.inf
    if not _TIMEOUT.fullmatch(timeout):
        raise CallError(if_malformed, "grpc-timeout must be at most 8 digits and a unit")
    return int(timeout[:-1]) * _SECONDS[timeout[-1]]
