"""Answers the calls of one connection. Those of one read are decided together, with no task each."""

import hmac
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit._charges import ABANDONED, Group, Outcome
from ratelimit._runtime import ASYNCIO, finish
from ratelimit._text import quoted
from ratelimit_server._access import Caller
from ratelimit_server._dispatcher import Dispatcher, decoded
from ratelimit_server._fast.framing import CONTENT_TYPE, Headers, check_is_grpc, seconds_of, unframed
from ratelimit_server._health import Health
from ratelimit_server._method import CallError, Decision, Errand, Method, Scope, too_late
from ratelimit_server._services import METHODS

_BY_PATH: Final = {path.encode(): method for path, method in METHODS.items()}
_HEALTH_PATH: Final = b"/grpc.health.v1.Health/Check"
_LEFT: Final = -math.inf
"""The deadline of a call whose caller has cancelled it or hung up."""

_log = logging.getLogger("ratelimit")


@dataclass(slots=True)
class Call:
    stream: int
    headers: dict[bytes, bytes]
    method: Method | None = None
    scope: Scope | None = None
    """None for a health check, which needs no token."""
    deadline: float = math.inf
    body: bytes | bytearray = b""
    decision: Decision | None = None

    def abandon(self) -> None:
        """Charge nothing that has not reached the store."""
        self.deadline = _LEFT
        for group in self.decision.groups if self.decision else ():
            group.deadline = _LEFT


Answers = list[tuple[Call, Message | CallError]]
Precedent = tuple[Headers | None, dict[bytes, bytes], Method | None, Scope | None, float]
"""Headers as they were sent and by name, and the method, scope and timeout that they gave."""
_NO_PRECEDENT: Final[Precedent] = None, {}, None, None, 0.0


class Calls:
    def __init__(
        self, dispatcher: Dispatcher, health: Health, caller: Caller, send: Callable[[Answers], None]
    ) -> None:
        self._dispatcher = dispatcher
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

    def answer(self, calls: Sequence[Call], answers: Answers, started: float) -> None:
        """Take calls whose requests have ended. `answers` starts with those refused meanwhile, and grows."""
        groups: list[Group] = []
        deciding, now, at_once = [], time.monotonic(), self._dispatcher.decides_at_once
        for call in calls:
            try:
                if call.deadline <= now:
                    raise too_late()
                payload, call.body = unframed(call.body, call.headers), b""
                if (method := call.method) is None or call.scope is None:
                    answers.append((call, self._health.check(payload)))
                elif (
                    type(plan := method.plan(call.scope, decoded(method.request, payload), method.response()))
                    is not Decision
                ):
                    ASYNCIO.spawn(self._run(call, plan, started))  # type: ignore[arg-type]
                else:
                    call.decision = plan
                    deciding.append((call, plan))
                    groups += plan.groups
                    for group in () if at_once else plan.groups:
                        group.deadline = call.deadline
            except Exception as error:
                answers.append((call, refusal_of(error)))
        if deciding and at_once:
            finish(self._decide(deciding, groups, answers, started))
            return
        self._finish(answers, started)
        if deciding:
            ASYNCIO.spawn(self._decide(deciding, groups, [], started))

    async def _decide(
        self,
        calls: Sequence[tuple[Call, Decision]],
        groups: Sequence[Group],
        answers: Answers,
        started: float,
    ) -> None:
        outcomes: Sequence[Outcome] = ()
        try:
            outcomes = await self._dispatcher.decide(groups) if groups else ()
        except Exception as error:
            refusal = refusal_of(error)
            self._finish(answers + [(call, refusal) for call, _ in calls], started)
            return
        end = 0
        for call, decision in calls:
            own = outcomes[end : (end := end + len(decision.groups))]
            try:
                if own and own[-1] is ABANDONED:
                    raise too_late()
                answers.append((call, decision.respond(own)))
            except Exception as error:
                answers.append((call, refusal_of(error)))
        self._finish(answers, started)

    async def _run(self, call: Call, errand: Errand, started: float) -> None:
        try:
            reply: Message | CallError = await self._dispatcher.run(errand)
        except Exception as error:
            reply = refusal_of(error)
        self._finish([(call, reply)], started)

    def _finish(self, answers: Answers, started: float) -> None:
        self._send(answers)
        dispatcher, method, streak = self._dispatcher, None, 0
        for call, reply in answers:
            if call.method is None:
                continue
            if dispatcher.tracing or isinstance(reply, CallError):
                headers = {
                    name.decode("latin-1"): value.decode("latin-1") for name, value in call.headers.items()
                }
                dispatcher.observe(call.method, _code_of(call, reply), started, headers)
            elif call.method is method:
                streak += 1
            else:
                dispatcher.observe_many(method, started, streak)
                method, streak = call.method, 1
        dispatcher.observe_many(method, started, streak)


def _code_of(call: Call, reply: Message | CallError) -> StatusCode:
    if not isinstance(reply, CallError):
        return StatusCode.OK
    return StatusCode.CANCELLED if call.deadline == _LEFT else reply.code


def refusal_of(error: Exception) -> CallError:
    """A fault of ours ends the one call, and not the others that came with it."""
    if isinstance(error, CallError):
        # Their frames hold the list that it is about to join.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return error
    _log.error("a call failed", exc_info=error)
    return CallError(StatusCode.INTERNAL, "the server failed; its log says why")
