"""How a call ends when it does not succeed."""

import logging
from collections.abc import Sequence
from typing import Final

from grpc import StatusCode

from ratelimit._base import (
    AccessDeniedError,
    BadValueError,
    InvalidRequestError,
    NeedsReservationError,
    ResetAllUnsupportedError,
    StoreError,
    UnknownLimiterError,
    problem_of,
)
from ratelimit._wire import CAUSE_TRAILER, SCAN_UNSUPPORTED, STORE_FAILED

_MISTAKES: Final = (
    (NeedsReservationError, StatusCode.FAILED_PRECONDITION),
    (InvalidRequestError, StatusCode.INVALID_ARGUMENT),
    (BadValueError, StatusCode.INVALID_ARGUMENT),
    (UnknownLimiterError, StatusCode.NOT_FOUND),
    (AccessDeniedError, StatusCode.PERMISSION_DENIED),
)

_log = logging.getLogger("ratelimit")


class CallError(Exception):
    """Ends a call with a gRPC status other than OK."""

    def __init__(self, code: StatusCode, message: str, trailers: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.code = code
        self.trailers = tuple(trailers)


def refusal_of(error: Exception) -> CallError:
    """The status for any error. A fault of ours is logged, and ends the one call as INTERNAL."""
    if isinstance(error, CallError):
        # A traceback would form a reference cycle with the frame that keeps this refusal.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return error
    if isinstance(error, StoreError):
        return unavailable(error)
    for kind, code in _MISTAKES:
        if isinstance(error, kind):
            return CallError(code, problem_of(error))
    _log.error("a call failed", exc_info=error)
    return CallError(StatusCode.INTERNAL, "the server failed; its log says why")


def unavailable(error: StoreError) -> CallError:
    cause = SCAN_UNSUPPORTED if isinstance(error, ResetAllUnsupportedError) else STORE_FAILED
    return CallError(StatusCode.UNAVAILABLE, str(error), [(CAUSE_TRAILER, cause)])


def too_late() -> CallError:
    return CallError(StatusCode.DEADLINE_EXCEEDED, "the deadline passed before the decision")


def invalid(problem: str) -> CallError:
    return CallError(StatusCode.INVALID_ARGUMENT, problem)
