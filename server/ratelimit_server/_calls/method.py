"""What a service is made of. A service does no I/O: it turns a request into a plan for the store."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from ratelimit._core import Group, Outcome
from ratelimit._engine import Plan, Planner
from ratelimit._stores import Backend, History
from ratelimit_server._calls.errors import CallError, invalid
from ratelimit_server._config import Settings, Token
from ratelimit_server._telemetry import Metrics

T = TypeVar("T")
M = TypeVar("M", bound=Message)


@dataclass(slots=True)
class DecisionPlan:
    """Groups for the store to decide, and what writes their outcomes into an empty response.

    Calls that repeat a request may share one plan, so neither is changed by its use.
    """

    groups: Sequence[Group]
    respond: Callable[[Any, Sequence[Outcome]], object]
    worth_keeping: bool = True


StoreTask: TypeAlias = Callable[[Any, Backend], Awaitable[None]]
"""Any other work for the store, which fills in an empty response. Its StoreError becomes UNAVAILABLE."""


def responding(plan: Plan[T], write: Callable[[Any, T], object]) -> DecisionPlan:
    """Wrap one of the engine's plans. `write` puts the plan's answer into the response."""
    return DecisionPlan((plan.group,), lambda response, outcomes: write(response, plan.answer(outcomes[0])))


@dataclass(frozen=True, slots=True, eq=False)
class Scope:
    """What a call can see. One call sees one version of the settings."""

    settings: Settings
    token: Token
    metrics: Metrics
    planner: Planner
    history: History | None
    """None if top keys are off."""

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


Handler: TypeAlias = Callable[[Scope, Any], DecisionPlan | StoreTask]
"""(scope, request) -> plan. It has no effect of its own, so it raises before anything is charged."""


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    service: str
    name: str
    request: type[Message]
    response: type[Message]
    plan: Handler
    label: str
    """In metrics."""

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


class CallName(NamedTuple):
    """What metrics and traces know of a call that is no method of a service."""

    service: str
    name: str
    label: str


def decoded(kind: type[M], payload: bytes) -> M:
    try:
        return kind.FromString(payload)
    except DecodeError:
        problem = f"not a valid {kind.__name__}; text fields must be UTF-8"
        raise invalid(problem) from None


def methods_of(service: ServiceDescriptor, **handlers: Handler) -> list[Method]:
    """Pair each method of a service, by name, with its handler."""
    return [
        Method(
            service.full_name,
            method.name,
            GetMessageClass(method.input_type),
            GetMessageClass(method.output_type),
            handlers[method.name],
            f"{service.name}/{method.name}",
        )
        for method in service.methods
    ]
