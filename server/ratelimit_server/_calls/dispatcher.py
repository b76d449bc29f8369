"""Carries out a call, whichever listener it came through."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeVar

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit._base import OverloadedError, StoreError
from ratelimit._core import Group, Outcome
from ratelimit._engine import Observers, Planner
from ratelimit._runtime import ASYNCIO, run_sync
from ratelimit._stores import Backend, Entry, Queue, overload_answer, shared_out
from ratelimit_server._calls.errors import CallError, refusal_of, too_late
from ratelimit_server._calls.method import CallName, DecisionPlan, Method, Scope, StoreTask
from ratelimit_server._calls.plan_cache import PlanCache
from ratelimit_server._config import Caller, Settings, Token, bears_name, find_token
from ratelimit_server._telemetry import Metrics

if TYPE_CHECKING:
    from ratelimit_server._telemetry.tracing import Tracing

C = TypeVar("C")

MAX_WAITING: Final = 50_000
MAX_WAITING_CHARGES: Final = 250_000
"""These two only protect memory. Past either, a call gets the answer to overload without waiting."""
MAX_TASKS: Final = 16
"""Tasks at the store at once. Each takes a connection, and running out of those would pass for an outage."""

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
        self._queue = backend.queue.get() if backend.queue else None
        self._tasks, self._task_turns = 0, asyncio.Semaphore(MAX_TASKS)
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
    def waiting(self) -> int:
        """How many calls wait for the store, or for its answer."""
        return self._tasks + (len(self._queue.unanswered) if self._queue else 0)

    def _is_full(self, queue: Queue) -> bool:
        return self.waiting >= MAX_WAITING or queue.charges >= MAX_WAITING_CHARGES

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
        timeout: float,
    ) -> Message | CallError:
        """Authenticate, decode, run and record one call. `identify(context)` may refuse it by raising."""
        started, deadline = perf_counter(), monotonic() + timeout
        reply: Message | CallError | None = None
        try:
            if timeout <= 0:
                raise too_late()
            scope = self.scope(identify(context))
            if isinstance(body, bytes):
                reply = await self._carry_out(method, self.plans.plan_for(scope, method, body), deadline)
            else:
                plan = method.plan(scope, await body.parse(method.request))
                reply = await body.while_connected(self._carry_out(method, plan, deadline))
        except Exception as error:
            reply = refusal_of(error)
        finally:
            self.observe(method, reply, started, headers)
        return reply

    async def _carry_out(self, method: Method, plan: DecisionPlan | StoreTask, deadline: float) -> Message:
        if not isinstance(plan, DecisionPlan):
            return await self.run(method, plan)
        plan.respond(response := method.response(), await self.decide(plan.groups, deadline))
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

    async def decide(self, groups: Sequence[Group], deadline: float) -> list[Outcome]:
        """The deadline is by `time.monotonic`."""
        if not groups:
            return []
        started = perf_counter()
        if self._queue and not self._is_full(self._queue):
            outcomes = await self._queue.decide(groups, deadline)
        else:
            outcomes = self._decide_now(groups)
        self.metrics.store_time.observe(perf_counter() - started, len(groups))
        self.conclude(groups, outcomes)
        return outcomes

    def submit(self, entries: Sequence[Entry]) -> None:
        """`decide`, for calls without a task. They share one callback, which must `conclude` them."""
        if self._queue and not self._is_full(self._queue):
            self._queue.submit(entries)
            return
        try:
            outcomes = self._decide_now([group for entry in entries for group in entry.groups])
        except Exception as error:
            entries[0].on_answers([(entry, error) for entry in entries])
        else:
            entries[0].on_answers(shared_out(entries, outcomes))

    def _decide_now(self, groups: Sequence[Group]) -> list[Outcome]:
        """Decide without the queue, because it is full or because the store needs none."""
        if self._queue:
            return overload_answer(self.backend.fall_back, groups)
        return run_sync(self.backend.decide(ASYNCIO, groups))  # type: ignore[arg-type]

    def conclude(self, groups: Sequence[Group], outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.error:
                self._count_failure(outcome.error)
        self.observers.conclude(groups, outcomes)

    def _count_failure(self, error: StoreError) -> None:
        if isinstance(error, OverloadedError):
            self.metrics.shed += 1
        else:
            self.metrics.store_errors += 1

    async def run(self, method: Method, task: StoreTask) -> Message:
        self._tasks += 1
        try:
            if self.waiting > MAX_WAITING:
                raise OverloadedError(f"the server is overloaded: {MAX_WAITING:,} calls wait for its store")
            async with self._task_turns:
                await task(response := method.response(), self.backend)
            return response
        except StoreError as error:
            self._count_failure(error)
            raise
        finally:
            self._tasks -= 1
