"""Carries out a call, whichever listener it came through."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeVar

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit._base import OverloadedError, StoreError
from ratelimit._engine import Plan, StoreEngine
from ratelimit._runtime import ASYNCIO
from ratelimit._stores import Store
from ratelimit_server._calls.errors import CallError, refusal_of, too_late
from ratelimit_server._calls.method import CallName, Method, Scope, Task, decoded
from ratelimit_server._config import Caller, Settings, Token, bears_name, find_token
from ratelimit_server._telemetry import Metrics

if TYPE_CHECKING:
    from ratelimit_server._telemetry.tracing import Tracing

C = TypeVar("C")
T = TypeVar("T")

MAX_WAITING: Final = 50_000
MAX_WAITING_CHARGES: Final = 250_000
"""These two only protect memory. Past either, a call gets the answer to overload without waiting."""
MAX_TASKS: Final = 16
"""Tasks at the store at once. Each takes a connection, and running out of those would pass for an outage."""

MAX_MESSAGE_BYTES: Final = 4 * 1024 * 1024
MAX_STREAMS: Final = 1024
"""One connection may have this many calls at once."""


class Upload(Protocol):
    """A request whose body is not read until its caller has been authenticated."""

    async def parse(self, kind: type[Message]) -> Message: ...
    async def while_connected(self, work: Coroutine[Any, Any, object]) -> None: ...


class Dispatcher:
    """Authenticates and times each call. The engine decides it."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self.metrics = Metrics()
        self.engine = StoreEngine(store, top_keys=settings.top_keys, observer=self.metrics.count_decisions)
        self._queue = queue.get() if (queue := self.engine.backend.queue) else None
        if own := self._queue:
            own.is_full = lambda: self.waiting >= MAX_WAITING or own.charges >= MAX_WAITING_CHARGES
        self._tasks, self._task_turns = 0, asyncio.Semaphore(MAX_TASKS)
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

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self._tokenless = {
            on_loopback: self._scope_of(Token(b"", admin=on_loopback)) for on_loopback in (False, True)
        }
        self._by_digest = {token.digest: self._scope_of(token) for token in settings.tokens}
        for name in settings.limiters:
            # Create the series at 0, or Prometheus would leave its first events out of a rate.
            self.metrics.decisions[name]

    def _scope_of(self, token: Token) -> Scope:
        reach = (token.limiters or ()) if token.narrowed else None
        return Scope(
            self.settings,
            token,
            self.metrics,
            self.engine.seen_by(self.settings.limiters, token.digest.hex(), reach),
        )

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
            sent = body if isinstance(body, bytes) else (await body.parse(method.request)).SerializeToString()
            plan = method.plan(scope, decoded(method.read_as, sent), response := method.response())
            work = self.decide(plan, deadline) if isinstance(plan, Plan) else self.run(plan)
            await (work if isinstance(body, bytes) else body.while_connected(work))
            reply = response
        except Exception as error:
            reply = refusal_of(error)
        finally:
            self.observe(method, reply, started, headers)
        return reply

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

    async def decide(self, plan: Plan[T], deadline: float) -> T:
        """The deadline is by `time.monotonic`."""
        started = perf_counter()
        answer = await self.engine.run(ASYNCIO, plan, deadline)
        self.metrics.store_time.observe(perf_counter() - started, len(plan.groups))
        return answer

    async def run(self, task: Task) -> None:
        self._tasks += 1
        try:
            if self.waiting > MAX_WAITING:
                raise OverloadedError(f"the server is overloaded: {MAX_WAITING:,} calls wait for its store")
            async with self._task_turns:
                await task
        except StoreError as error:
            self.metrics.count_failure(error)
            raise
        finally:
            self._tasks -= 1
            task.close()  # It may never have begun.
