"""What a service is made of. A service does no I/O: it turns a request into a plan for the store."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from ratelimit._base import ResetAllUnsupportedError, StoreError, problem_of, quoted
from ratelimit._config import LimiterConfig
from ratelimit._core import Group, Limit, Outcome
from ratelimit._stores import Overrides, Store
from ratelimit._wire import CAUSE_TRAILER, SCAN_UNSUPPORTED, STORE_FAILED
from ratelimit_server._config import Settings, Token
from ratelimit_server._telemetry import Metrics

T = TypeVar("T")
U = TypeVar("U")

_log = logging.getLogger("ratelimit")


class CallError(Exception):
    """Ends a call with a gRPC status other than OK."""

    def __init__(self, code: StatusCode, message: str, trailers: Sequence[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.code = code
        self.trailers = tuple(trailers)


def refusal_of(error: Exception) -> CallError:
    """A fault of ours is logged, and ends the one call as INTERNAL."""
    if isinstance(error, CallError):
        # Their frames may hold the list that it is about to join.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return error
    _log.error("a call failed", exc_info=error)
    return CallError(StatusCode.INTERNAL, "the server failed; its log says why")


def unavailable(error: StoreError) -> CallError:
    cause = SCAN_UNSUPPORTED if isinstance(error, ResetAllUnsupportedError) else STORE_FAILED
    return CallError(StatusCode.UNAVAILABLE, str(error), [(CAUSE_TRAILER, cause)])


@dataclass(slots=True)
class DecisionPlan:
    """Groups for the store to decide, perhaps along with other calls', and the way to a response."""

    groups: Sequence[Group]
    respond: Callable[[Sequence[Outcome]], Message]


StoreTask: TypeAlias = Callable[[Store], Awaitable[Message]]
"""Any other work for the store. Its StoreError becomes UNAVAILABLE."""

Plan: TypeAlias = DecisionPlan | StoreTask


@dataclass(frozen=True, slots=True)
class Scope:
    """What a call can see. One call sees one version of the settings."""

    settings: Settings
    token: Token
    metrics: Metrics
    overrides: Overrides

    def limiter(self, name: str) -> LimiterConfig:
        # Refused first, so that a token cannot find out which other limiters exist.
        if not self.token.reaches(name):
            raise CallError(StatusCode.PERMISSION_DENIED, f"this token is not for the limiter {quoted(name)}")
        if (limiter := self.settings.limiters.get(name)) is None:
            raise CallError(StatusCode.NOT_FOUND, f"no limiter is named {quoted(name)}")
        return limiter

    def require_admin(self) -> None:
        if self.token.admin:
            return
        problem = "this call needs a token with `role: admin`"
        if not self.settings.tokens:
            problem += (
                ": add one under `tokens` in the server's configuration. Without tokens, it works only "
                "on a listener that is bound to loopback or to a Unix socket"
            )
        raise CallError(StatusCode.PERMISSION_DENIED, problem)

    def limit(self, name: str, key: str, tier: str = "") -> Limit:
        """What judges this key. Most calls have nothing to choose between, and return at once."""
        limiter = self.settings.limiters.get(name)
        if limiter is None or tier or self.token.narrowed or name in self.overrides.by_limiter:
            return self.in_force(self.limiter(name), key, tier).limit
        return limiter.limit

    def in_force(self, limiter: LimiterConfig, key: str, tier: str = "") -> LimiterConfig:
        """The key's override, or else the tier, or else the limiter itself."""
        name = limiter.limit.name
        if (chosen := limiter.tiers.get(tier) if tier else limiter) is None:
            known = f"use one of: {', '.join(limiter.tiers)}" if limiter.tiers else "it has none"
            raise invalid(f"the limiter {quoted(name)} has no tier {quoted(tier)}; {known}")
        if name in self.overrides.by_limiter and (override := self.overrides.get(name, key)):
            return limiter.overridden(override.terms) or chosen
        return chosen


def too_late() -> CallError:
    return CallError(StatusCode.DEADLINE_EXCEEDED, "the deadline passed before the decision")


def invalid(problem: str) -> CallError:
    return CallError(StatusCode.INVALID_ARGUMENT, problem)


def checked(check: Callable[[T], U], value: T) -> U:
    """Run one of the library's checks on a caller's value."""
    try:
        return check(value)
    except ValueError as error:
        raise invalid(problem_of(error)) from None


Planner: TypeAlias = Callable[[Scope, Any, Any], Plan]
"""(scope, request, empty response to fill) -> plan. Raises CallError before anything is charged."""


@dataclass(frozen=True, slots=True)
class Method:
    service: str
    name: str
    request: type[Message]
    response: type[Message]
    plan: Planner
    label: str
    """In metrics."""

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


def methods_of(service: ServiceDescriptor, **planners: Planner) -> list[Method]:
    """Pair each method of a service, by name, with its planner."""
    return [
        Method(
            service.full_name,
            method.name,
            GetMessageClass(method.input_type),
            GetMessageClass(method.output_type),
            planners[method.name],
            f"{service.name}/{method.name}",
        )
        for method in service.methods
    ]
