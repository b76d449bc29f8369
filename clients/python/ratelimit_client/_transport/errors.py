"""What a gRPC status means to a caller: a mistake, which is raised, or a failure, which a policy answers."""

from typing import Final

from grpc import StatusCode

from ratelimit import RateLimitError, ResetAllUnsupportedError, StoreError
from ratelimit._base import AccessDeniedError, InvalidRequestError, OverloadedError, UnknownLimiterError
from ratelimit._wire import SCAN_UNSUPPORTED


class UnreachableError(StoreError):
    """The server could not be reached, or did not answer in time."""


_MISTAKES: Final[dict[StatusCode, type[RateLimitError]]] = {
    StatusCode.NOT_FOUND: UnknownLimiterError,
    StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    StatusCode.FAILED_PRECONDITION: InvalidRequestError,
    StatusCode.UNAUTHENTICATED: AccessDeniedError,
    StatusCode.PERMISSION_DENIED: AccessDeniedError,
}


def error_for(target: str, code: StatusCode, details: str, cause: str | bytes | None) -> RateLimitError:
    if mistake := _MISTAKES.get(code):
        return mistake(details)
    if code is StatusCode.UNIMPLEMENTED:
        return RateLimitError(f"{target} is not a rate-limit server, or too old for this call: {details}")
    if code is StatusCode.RESOURCE_EXHAUSTED:
        return OverloadedError(f"the rate-limit server at {target} is overloaded: {details}")
    if cause is not None:
        return (ResetAllUnsupportedError if cause == SCAN_UNSUPPORTED else StoreError)(details)
    return UnreachableError(f"cannot reach the rate-limit server at {target}: {code.name}: {details}")
