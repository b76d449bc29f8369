"""What a service is made of. A service does no I/O: it turns a request into a plan for the store."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from ratelimit._core import Group, Outcome
from ratelimit._engine import Plan, Planner
from ratelimit._stores import Backend
from ratelimit_server._calls.errors import CallError
from ratelimit_server._config import Settings, Token
from ratelimit_server._telemetry import Metrics

T = TypeVar("T")


@dataclass(slots=True)
class DecisionPlan:
    """Groups for the store to decide, and a function that turns their outcomes into the response."""

    groups: Sequence[Group]
    respond: Callable[[Sequence[Outcome]], Message]


StoreTask: TypeAlias = Callable[[Backend], Awaitable[Message]]
"""Any other work for the store. Its StoreError becomes UNAVAILABLE."""


def responding(plan: Plan[T], response: Message, write: Callable[[Any, T], object]) -> DecisionPlan:
    """Wrap one of the engine's plans. `write` puts the plan's answer into the response."""

    def respond(outcomes: Sequence[Outcome]) -> Message:
        write(response, plan.answer(outcomes[0]))
        return response

    return DecisionPlan((plan.group,), respond)


@dataclass(frozen=True, slots=True)
class Scope:
    """What a call can see. One call sees one version of the settings."""

    settings: Settings
    token: Token
    metrics: Metrics
    planner: Planner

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


Handler: TypeAlias = Callable[[Scope, Any, Any], DecisionPlan | StoreTask]
"""(scope, request, empty response to fill) -> plan. It raises before anything is charged."""


@dataclass(frozen=True, slots=True)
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
