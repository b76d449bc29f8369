"""Carries out a call, whichever listener it came through."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeVar

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit._base import StoreError
from ratelimit._core import Group, Outcome
from ratelimit._engine import Observers, Planner
from ratelimit._runtime import ASYNCIO, Runtime
from ratelimit._stores import Backend
from ratelimit_server._calls.errors import CallError, refusal_of, unavailable
from ratelimit_server._calls.method import CallName, DecisionPlan, Method, Scope, StoreTask
from ratelimit_server._calls.plan_cache import PlanCache
from ratelimit_server._config import Caller, Settings, Token, bears_name, find_token
from ratelimit_server._telemetry import Metrics

if TYPE_CHECKING:
    from ratelimit_server._telemetry.tracing import Tracing

C = TypeVar("C")

MAX_WAITING: Final = 10_000
"""Decisions that may wait for the store. Past that, their limiters' failure policies answer at once."""

_OVERLOADED: Final = f"the server is overloaded: {MAX_WAITING:,} calls are waiting for its store"

MAX_MESSAGE_BYTES: Final = 4 * 1024 * 1024
MAX_STREAMS: Final = 1024
"""Calls at once on one connection."""


class Upload(Protocol):
    """A request whose body is not read until its caller has been authenticated."""

    async def parse(self, kind: type[Message]) -> Message: ...
    async def while_connected(self, work: Coroutine[Any, Any, Message]) -> Message: ...


class Dispatcher:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.backend = backend
        self.waiting = 0
        """Groups and tasks on their way to the store. A listener adds those in a queue of its own."""
        self.metrics = Metrics()
        self.history = backend.history if settings.top_keys else None
        self.observers = Observers(self.history, self.metrics.count_decisions)
        self.tracing: Tracing | None = None
        if settings.tracing:
            from ratelimit_server._telemetry import tracing as _tracing

            self.tracing = _tracing.Tracing()
        self._mutual_tls, self._client_name = settings.tls_client_ca is not None, settings.tls_client_san
        self.apply(settings)

    @property
    def room(self) -> int:
        """How many more may wait before the server is overloaded."""
        return MAX_WAITING - self.waiting

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self.plans = PlanCache(self.backend.overrides)
        self.observers.expect(settings.limiters)
        self._tokenless = {
            on_loopback: self._scope_of(Token(b"", admin=on_loopback)) for on_loopback in (False, True)
        }
        self._by_digest = {token.digest: self._scope_of(token) for token in settings.tokens}
        for name in settings.limiters:
            # Create the series at 0, or Prometheus would leave its first events out of a rate.
            self.metrics.decisions[name]

    def _scope_of(self, token: Token) -> Scope:
        reach = (token.limiters or ()) if token.narrowed else None
        planner = Planner(self.settings.limiters, self.backend.overrides, token.digest.hex(), reach)
        return Scope(self.settings, token, self.metrics, planner, self.history)

    def scope(self, caller: Caller) -> Scope:
        """Authenticate a call. This comes before its request is parsed."""
        if self._mutual_tls:
            self._check_certificate(caller.certificate)
        if not (tokens := self.settings.tokens):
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

    async def serve(
        self,
        method: Method,
        identify: Callable[[C], Caller],
        context: C,
        body: bytes | Upload,
        headers: Mapping[str, str],
    ) -> Message | CallError:
        """Authenticate, decode, run and record one call. `identify(context)` may refuse it by raising."""
        started = perf_counter()
        reply: Message | CallError | None = None
        try:
            scope = self.scope(identify(context))
            if isinstance(body, bytes):
                reply = await self._carry_out(method, self.plans.plan_for(scope, method, body))
            else:
                plan = method.plan(scope, await body.parse(method.request))
                reply = await body.while_connected(self._carry_out(method, plan))
        except Exception as error:
            reply = refusal_of(error)
        finally:
            self.observe(method, reply, started, headers)
        return reply

    async def _carry_out(self, method: Method, plan: DecisionPlan | StoreTask) -> Message:
        if not isinstance(plan, DecisionPlan):
            return await self.run(method, plan)
        plan.respond(response := method.response(), await self.decide(plan.groups) if plan.groups else ())
        return response

    def observe(
        self, method: Method | CallName, reply: object, started: float, headers: Mapping[str, str]
    ) -> None:
        """Record a call that began at the `perf_counter` time `started`. No reply means it was cancelled."""
        seconds, code = perf_counter() - started, StatusCode.OK
        self.metrics.call_time[method.label].observe(seconds)
        if reply is None or isinstance(reply, CallError):
            code = StatusCode.CANCELLED if reply is None else reply.code
            self.metrics.refusals[method.label, code] += 1
        if self.tracing:
            self.tracing.record(method.service, method.name, code, seconds, headers)

    def observe_many(self, method: Method | None, started: float, count: int) -> None:
        """`observe`, for untraced calls that began together and succeeded."""
        if method:
            self.metrics.call_time[method.label].observe(perf_counter() - started, count)

    async def decide(self, groups: Sequence[Group]) -> list[Outcome]:
        """Under overload, the failure policies answer instead, and this does not suspend."""
        if self.room > 0:
            return await self._ask(self.backend.decide, groups)
        self.metrics.shed += len(groups)
        outcomes = [self.backend.fall_back(group, StoreError(_OVERLOADED)) for group in groups]
        self.observers.conclude(groups, outcomes)
        return outcomes

    def decide_gathered(self, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        """For a listener that queues, sheds and batches calls itself."""
        return self._ask(self.backend.decide_together, groups)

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
        self.observers.conclude(groups, outcomes)
        return outcomes

    async def run(self, method: Method, task: StoreTask) -> Message:
        if self.room <= 0:
            self.metrics.shed += 1
            raise unavailable(StoreError(_OVERLOADED))
        self.waiting += 1
        try:
            await task(response := method.response(), self.backend)
            return response
        except StoreError:
            self.metrics.store_errors += 1
            raise
        finally:
            self.waiting -= 1
