"""What a service is made of. A service only translates between messages and the engine."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from ratelimit._engine import Plan, Planner, StoreEngine
from ratelimit_server._calls.errors import CallError, invalid
from ratelimit_server._config import Settings, Token
from ratelimit_server._telemetry import Metrics

M = TypeVar("M", bound=Message)


@dataclass(frozen=True, slots=True, eq=False)
class Scope:
    """What a call can see. One call sees one version of the settings."""

    settings: Settings
    token: Token
    metrics: Metrics
    engine: StoreEngine

    @property
    def planner(self) -> Planner:
        return self.engine.planner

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


Task: TypeAlias = Coroutine[Any, Any, None]
Handler: TypeAlias = Callable[[Scope, Any, Any], Plan[Any] | Task]
"""Gets a request and its empty response, which the plan's answer or the task fills in.

A decision is a plan, so that many can go to the store together. A task's StoreError becomes UNAVAILABLE.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    service: str
    name: str
    request: type[Message]
    response: type[Message]
    plan: Handler
    label: str
    """Metrics show the method under this name."""
    read_as: type[Message]
    """The handler gets its request as this type. It is `request`, or another that reads the same bytes."""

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
            GetMessageClass(method.input_type),
        )
        for method in service.methods
    ]
