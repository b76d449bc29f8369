"""Carries out a call, whichever listener it came through."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Final, TypeVar

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from ratelimit._base import StoreError
from ratelimit._core import Group, Outcome
from ratelimit._engine import Observer, Planner, conclude
from ratelimit._runtime import ASYNCIO, Runtime
from ratelimit._stores import Backend
from ratelimit_server._calls.errors import CallError, invalid, unavailable
from ratelimit_server._calls.method import DecisionPlan, Method, Scope, StoreTask
from ratelimit_server._config import Caller, Settings, Token, bears_name, find_token
from ratelimit_server._telemetry import Metrics

if TYPE_CHECKING:
    from ratelimit_server._telemetry.tracing import Tracing

M = TypeVar("M", bound=Message)

MAX_WAITING: Final = 10_000
"""Decisions that may wait for the store. Past that, their limiters' failure policies answer at once."""

_OVERLOADED: Final = f"the server is overloaded: {MAX_WAITING:,} calls are waiting for its store"

MAX_MESSAGE_BYTES: Final = 4 * 1024 * 1024
MAX_STREAMS: Final = 1024
"""Calls at once on one connection."""


def decoded(kind: type[M], payload: bytes) -> M:
    try:
        return kind.FromString(payload)
    except DecodeError:
        problem = f"not a valid {kind.__name__}; text fields must be UTF-8"
        raise invalid(problem) from None


class Dispatcher:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._backend = backend
        self.waiting = 0
        """Groups and tasks on their way to the store. A listener adds those in a queue of its own."""
        self.metrics = Metrics()
        self.observers: list[Observer] = [self.metrics.count_decisions]
        self.tracing: Tracing | None = None
        if settings.tracing:
            from ratelimit_server._telemetry import tracing as _tracing

            self.tracing = _tracing.Tracing()
        self._mutual_tls, self._client_name = settings.tls_client_ca is not None, settings.tls_client_san
        self.apply(settings)

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def batches_in_flight(self) -> int:
        return self._backend.batches_in_flight

    @property
    def is_overloaded(self) -> bool:
        return self.waiting >= MAX_WAITING

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        self._tokenless = {
            on_loopback: self._scope_of(Token(b"", admin=on_loopback)) for on_loopback in (False, True)
        }
        self._by_digest = {token.digest: self._scope_of(token) for token in settings.tokens}
        for name in settings.limiters:
            # This creates the series. A rate misses the first events of one that did not start at 0.
            self.metrics.decisions[name]

    def _scope_of(self, token: Token) -> Scope:
        reach = (token.limiters or ()) if token.narrowed else None
        planner = Planner(self._settings.limiters, self._backend.overrides, token.digest.hex(), reach)
        return Scope(self._settings, token, self.metrics, planner)

    def scope(self, caller: Caller) -> Scope:
        """Authenticate a call, which a listener does before it parses the request."""
        if self._mutual_tls:
            self._check_certificate(caller.certificate)
        if not (tokens := self._settings.tokens):
            return self._tokenless[caller.on_loopback]
        if token := find_token(tokens, caller.authorization):
            return self._by_digest[token.digest]
        problem = "the token is not known" if caller.authorization else "send `authorization: Bearer TOKEN`"
        raise CallError(StatusCode.UNAUTHENTICATED, problem)

    def _check_certificate(self, names: Sequence[str] | None) -> None:
        if names is None:
            raise CallError(StatusCode.UNAUTHENTICATED, "this server needs a client certificate")
        if self._client_name and not bears_name(names, self._client_name):
            raise CallError(StatusCode.UNAUTHENTICATED, "the client's certificate lacks the required name")

    async def call(self, method: Method, scope: Scope, request: Message) -> Message:
        plan = method.plan(scope, request, method.response())
        if isinstance(plan, DecisionPlan):
            return plan.respond(await self.decide(plan.groups) if plan.groups else ())
        return await self.run(plan)

    def observe(self, method: Method, code: StatusCode, started: float, headers: Mapping[str, str]) -> None:
        """Note the end of a call that began at that `perf_counter`. Only tracing reads its headers."""
        seconds = perf_counter() - started
        self.metrics.call_time[method.label].observe(seconds)
        if code is not StatusCode.OK:
            self.metrics.refusals[method.label, code] += 1
        if self.tracing:
            self.tracing.record(method.service, method.name, code, seconds, headers)

    def observe_many(self, method: Method | None, started: float, count: int) -> None:
        """`observe`, for untraced calls that began together and succeeded."""
        if method:
            self.metrics.call_time[method.label].observe(perf_counter() - started, count)

    async def decide(self, groups: Sequence[Group]) -> list[Outcome]:
        """Under overload it sheds them, without suspending."""
        if not self.is_overloaded:
            return await self._ask(self._backend.decide, groups)
        self.metrics.shed += len(groups)
        outcomes = [self._backend.fall_back(group, StoreError(_OVERLOADED)) for group in groups]
        conclude(groups, outcomes, self.observers)
        return outcomes

    def decide_gathered(self, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        """For a listener that queues, sheds and batches calls itself."""
        return self._ask(self._backend.decide_together, groups)

    async def _ask(
        self, decide: Callable[[Runtime, Sequence[Group]], Awaitable[list[Outcome]]], groups: Sequence[Group]
    ) -> list[Outcome]:
        self.waiting += len(groups)
        started = perf_counter()
        try:
            outcomes = await decide(ASYNCIO, groups)
        finally:
            self.waiting -= len(groups)
        self.metrics.store_time.observe(perf_counter() - started, len(groups))
        self.metrics.store_errors += len([outcome for outcome in outcomes if outcome.error])
        conclude(groups, outcomes, self.observers)
        return outcomes

    async def run(self, task: StoreTask) -> Message:
        if self.is_overloaded:
            self.metrics.shed += 1
            raise unavailable(StoreError(_OVERLOADED))
        self.waiting += 1
        try:
            return await task(self._backend)
        except StoreError:
            self.metrics.store_errors += 1
            raise
        finally:
            self.waiting -= 1
