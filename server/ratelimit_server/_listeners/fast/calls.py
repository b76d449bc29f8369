"""Answers the calls of one connection. Those of one read are decided together."""

import hmac
import time
from collections.abc import Sequence
from typing import Final

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit._base import quoted
from ratelimit._runtime import ASYNCIO
from ratelimit_server._calls import (
    CallError,
    DecisionPlan,
    Dispatcher,
    Method,
    Scope,
    StoreTask,
    decoded,
    refusal_of,
    too_late,
)
from ratelimit_server._config import Caller
from ratelimit_server._listeners.fast.call import LEFT, Answers, Call, Send
from ratelimit_server._listeners.fast.decisions import Decisions
from ratelimit_server._listeners.fast.framing import (
    CONTENT_TYPE,
    Headers,
    check_is_grpc,
    seconds_of,
    unframed,
)
from ratelimit_server._listeners.health import Health
from ratelimit_server._services import METHODS

_BY_PATH: Final = {path.encode(): method for path, method in METHODS.items()}
_HEALTH_PATH: Final = b"/grpc.health.v1.Health/Check"

Precedent = tuple[Headers | None, dict[bytes, bytes], Method | None, Scope | None, float]
"""Headers as they were sent and by name, and the method, scope and timeout that they gave."""
_NO_PRECEDENT: Final[Precedent] = None, {}, None, None, 0.0


class Calls:
    def __init__(
        self, dispatcher: Dispatcher, decisions: Decisions, health: Health, caller: Caller, send: Send
    ) -> None:
        self._dispatcher = dispatcher
        self._decisions = decisions
        self._health = health
        self._caller = caller
        self._send = send
        self._scope: Scope | None = None
        self._authorization = b""
        self._precedent: Precedent = _NO_PRECEDENT

    def precedent(self) -> Precedent:
        """How the last call was admitted. Most callers, Envoy among them, send the same headers each time."""
        scope = self._precedent[3]
        return self._precedent if scope and scope.settings is self._dispatcher.settings else _NO_PRECEDENT

    def admit(self, call: Call, sent: Headers, now: float) -> None:
        """Judge a call by its headers, before any of its message is kept."""
        headers = call.headers
        call.method = _BY_PATH.get(path := headers.get(b":path", b""))
        if headers.get(b"content-type") != CONTENT_TYPE or headers[b":method"] != b"POST":
            check_is_grpc(headers)
        call.deadline = now + (timeout := seconds_of(headers.get(b"grpc-timeout")))
        if call.method is None:
            if path == _HEALTH_PATH:
                return
            name = quoted(path.decode(errors="replace"))
            raise CallError(StatusCode.UNIMPLEMENTED, f"the fast listener does not serve {name}")
        scope, authorization = self._scope, headers.get(b"authorization", b"")
        # A proxy's connection carries many callers' tokens, so this comparison too takes constant time.
        if not (
            scope
            and scope.settings is self._dispatcher.settings
            and hmac.compare_digest(authorization, self._authorization)
        ):
            scope = self._dispatcher.scope(
                self._caller._replace(authorization=authorization.decode("latin-1"))
            )
            self._scope, self._authorization = scope, authorization
        call.scope = scope
        if not authorization:  # Comparing headers does not take constant time.
            self._precedent = sent, headers, call.method, scope, timeout

    def answer(self, calls: Sequence[Call], answers: Answers) -> None:
        """Take calls whose requests have ended. `answers` starts with those refused meanwhile, and grows."""
        deciding, now, finish = [], time.monotonic(), self._finish
        for call in calls:
            try:
                if call.deadline <= now:
                    raise too_late()
                payload, call.body = unframed(call.body, call.headers), b""
                if (method := call.method) is None or call.scope is None:
                    answers.append((call, self._health.check(payload)))
                    continue
                plan = method.plan(call.scope, decoded(method.request, payload), method.response())
                if isinstance(plan, DecisionPlan):
                    deciding.append((call, plan, finish))
                else:
                    ASYNCIO.spawn(self._run(call, plan))
            except Exception as error:
                answers.append((call, refusal_of(error)))
        if answers:
            finish(answers)
        if deciding:
            self._decisions.submit(deciding)

    async def _run(self, call: Call, task: StoreTask) -> None:
        try:
            reply: Message | CallError = await self._dispatcher.run(task)
        except Exception as error:
            reply = refusal_of(error)
        self._finish([(call, reply)])

    def _finish(self, answers: Answers) -> None:
        self._send(answers)
        dispatcher, method, started, streak = self._dispatcher, None, 0.0, 0
        for call, reply in answers:
            if call.method is None:
                continue
            if dispatcher.tracing or call.deadline == LEFT or isinstance(reply, CallError):
                headers = {
                    name.decode("latin-1"): value.decode("latin-1") for name, value in call.headers.items()
                }
                dispatcher.observe(call.method, _code_of(call, reply), call.started, headers)
            elif call.method is method and call.started == started:
                streak += 1
            else:
                dispatcher.observe_many(method, started, streak)
                method, started, streak = call.method, call.started, 1
        dispatcher.observe_many(method, started, streak)


def _code_of(call: Call, reply: Message | CallError) -> StatusCode:
    if call.deadline == LEFT:
        return StatusCode.CANCELLED
    return reply.code if isinstance(reply, CallError) else StatusCode.OK
