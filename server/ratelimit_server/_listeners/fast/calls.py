"""Answers the calls of one connection. Those of one read are decided together."""

import hmac
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Final

from google.protobuf.message import Message
from grpc import StatusCode

from ratelimit._base import quoted
from ratelimit._engine import Plan
from ratelimit._runtime import ASYNCIO
from ratelimit._stores import Answer
from ratelimit_server._calls import CallError, Dispatcher, Scope, Task, decoded, refusal_of, too_late
from ratelimit_server._config import Caller
from ratelimit_server._listeners.fast.call import LEFT, Answers, Call, Send
from ratelimit_server._listeners.fast.decisions import Decision
from ratelimit_server._listeners.fast.framing import (
    CONTENT_TYPE,
    FIELD_OVERHEAD,
    MAX_HEADER_BYTES,
    Headers,
    check_is_grpc,
    unframed,
)
from ratelimit_server._listeners.fast.streams import REFLECTION_PATH, WATCH_PATH
from ratelimit_server._listeners.health import Health
from ratelimit_server._listeners.timeouts import seconds_of
from ratelimit_server._services import METHODS

_BY_PATH: Final = {path.encode(): method for path, method in METHODS.items()}
_HEALTH_PATHS: Final = (b"/grpc.health.v1.Health/Check", WATCH_PATH)


class Calls:
    def __init__(
        self,
        dispatcher: Dispatcher,
        on_decided: Callable[[list[tuple[Decision, Answer]]], None],
        health: Health,
        caller: Caller,
        send: Send,
    ) -> None:
        self._dispatcher, self._on_decided, self._health = dispatcher, on_decided, health
        self._caller, self._send = caller, send
        self._token = b""
        self._scope: Scope | None = None
        """What the last call's token meant. Most callers repeat theirs."""

    def admit(self, call: Call, sent: Headers, now: float) -> None:
        """Judge a call by its headers, before any of its message is kept."""
        headers = call.headers
        call.method = _BY_PATH.get(path := headers.get(b":path", b""))
        call.overhead += (size := len(b"".join(chain(*sent))) + FIELD_OVERHEAD * len(sent))
        if size > MAX_HEADER_BYTES:
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, f"the headers are over {MAX_HEADER_BYTES:,} bytes")
        if headers.get(b"content-type") != CONTENT_TYPE or headers[b":method"] != b"POST":
            check_is_grpc(headers)
        call.deadline = now + seconds_of(headers.get(b"grpc-timeout"))
        if call.method is None:
            if path in _HEALTH_PATHS:
                return
            if path == REFLECTION_PATH:
                if self._dispatcher.settings.tls_client_ca and self._caller.certificate is None:
                    raise CallError(StatusCode.UNAUTHENTICATED, "this server needs a client certificate")
                return
            name = quoted(path.decode(errors="replace"))
            raise CallError(StatusCode.UNIMPLEMENTED, f"this server does not serve {name}")
        token, scope = headers.get(b"authorization", b""), self._scope
        # A proxy's connection carries many callers' tokens, so this must take constant time.
        if not (
            scope and scope.settings is self._dispatcher.settings and hmac.compare_digest(token, self._token)
        ):
            scope = self._dispatcher.scope(self._caller._replace(authorization=token.decode("latin-1")))
            self._token, self._scope = token, scope
        call.scope = scope

    def answer(self, calls: Sequence[Call], answers: Answers) -> None:
        """Answer calls whose requests have ended. `answers` holds those that were already refused."""
        deciding, now = [], time.monotonic()
        on_decided, finish = self._on_decided, self._finish
        for call in calls:
            try:
                if call.deadline <= now:
                    raise too_late()
                payload, call.body = unframed(call.body, call.headers), b""
                if (method := call.method) is None or call.scope is None:
                    answers.append((call, self._health.check(payload)))
                    continue
                plan = method.plan(
                    call.scope, decoded(method.read_as, payload), response := method.response()
                )
                if isinstance(plan, Plan):
                    deciding.append(
                        Decision(plan.groups, call.deadline, on_decided, call, plan, response, finish)
                    )
                else:
                    ASYNCIO.spawn(self._run(call, plan, response))
            except Exception as error:
                answers.append((call, refusal_of(error)))
        if answers:
            self._finish(answers)
        if deciding:
            self._dispatcher.engine.submit(deciding)

    async def _run(self, call: Call, task: Task, reply: Message | CallError) -> None:
        try:
            await self._dispatcher.run(task)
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
                dispatcher.observe(
                    call.method, None if call.deadline == LEFT else reply, call.started, headers
                )
            elif call.method is method and call.started == started:
                streak += 1
            else:
                dispatcher.observe_many(method, started, streak)
                method, started, streak = call.method, call.started, 1
        dispatcher.observe_many(method, started, streak)
