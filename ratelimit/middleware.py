"""Rate limits for ASGI and WSGI apps. It imports no framework."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from http.client import responses
from typing import Any, ClassVar, Final, Generic, TypeAlias, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratelimit import KeyedResultLimiter, Result, aio
from ratelimit._base import Duration
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync
from ratelimit._web.admission import Admission
from ratelimit._web.headers import (
    Headers,
    HeaderStyle,
    asgi_headers,
    check_style,
    quota_headers,
    with_earlier,
)
from ratelimit._web.keys import by_address, by_forwarded, by_header, by_path, combine
from ratelimit._web.path_limits import PathLimits
from ratelimit._web.request import ASGIRequest, Request, WSGIRequest, budget_of
from ratelimit._web.user_input import Hook, Key, KeyGuard, check_function, outcome

__all__ = [
    "ASGIMiddleware", "Request", "WSGIMiddleware", "by_address", "by_forwarded", "by_header", "by_path",
    "combine",
]  # fmt: skip

App = TypeVar("App")
L = TypeVar("L")

Denial: TypeAlias = tuple[int, Mapping[str, object], str | bytes]
# Frameworks type these in ways that exclude each other, so only Any suits them all.
_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[Any]]
_Send: TypeAlias = Callable[[Any], Awaitable[None]]
_App: TypeAlias = Callable[[Any, Any, Any], Awaitable[None]]

_MAX_READ_AHEAD: Final = 65_536
_MAX_MESSAGES_AHEAD: Final = 64


def _header_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _too_many_requests(request: Request, result: Result) -> Denial:
    return 429, {}, "Too Many Requests\n"


class _Middleware(Generic[App, L]):
    _runtime: ClassVar[Runtime]

    def __init__(
        self,
        app: App,
        limiter: L | None,
        *,
        key: Hook[Request, Key] = by_address,
        cost: Hook[Request, int] | None = None,
        tier: Hook[Request, str | None] | None = None,
        skip: Hook[Request, bool] | None = None,
        paths: Mapping[str, L | None] | None = None,
        denial: Callable[[Request, Result], Denial | Awaitable[Denial]] = _too_many_requests,
        wait: Duration = 0,
        headers: HeaderStyle = "x",
    ) -> None:
        """`paths` maps prefixes to limiters, and `limiter` serves the rest. None is no limit.

        `denial` returns (status, headers, body). `wait` is how long a request may wait for room.
        `headers` chooses `X-RateLimit-*`, the IETF's fields, both or neither.
        """
        check_function(denial, "denial", blocking=self._runtime.blocking)
        self.app = app
        self._denial, self._style = denial, check_style(headers)
        self._limits = PathLimits(
            self._runtime, type(self).__name__, limiter, paths or {}, key, cost, tier, skip, wait, KeyGuard()
        )

    async def _refusal(self, request: Request, admission: Admission) -> tuple[int, Headers, bytes]:
        status, own, content = await outcome(self._runtime, self._denial(request, admission.plain_result()))
        if not isinstance(content, str | bytes):
            raise TypeError(f"ratelimit: a denial's body must be text or bytes, not {type(content).__name__}")
        body = content.encode() if isinstance(content, str) else content
        defaults = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
        taken = set(map(str.lower, own))
        headers = [(name, _header_text(value)) for name, value in own.items()]
        headers += [header for header in defaults if header[0].lower() not in taken]
        headers += quota_headers(self._style, list(admission), own)
        return status, headers, b"" if request.method == "HEAD" else body


class _Body:
    """A WSGI response that keeps its slots until the server closes it."""

    def __init__(self, chunks: Iterable[bytes], admission: Admission) -> None:
        self._chunks, self._admission = chunks, admission

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)

    def close(self) -> None:
        try:
            getattr(self._chunks, "close", lambda: None)()
        finally:
            run_sync(self._admission.settle())


class WSGIMiddleware(_Middleware[WSGIApplication, KeyedResultLimiter]):
    """Limits the requests of a WSGI app, with a sync keyed limiter."""

    _runtime = BLOCKING

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = WSGIRequest(environ)
        admission = run_sync(self._limits.admission(request, budget_of(request)))
        run_sync(admission.decide())
        if not admission.allowed:
            status, headers, body = run_sync(self._refusal(request, admission))
            start_response(f"{status:d} {responses.get(status, 'Denied')}", headers)
            return [body]
        if not (own := list(admission)):
            return self.app(environ, start_response)
        quotas = with_earlier(environ, self, own)

        def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
            added = quota_headers(self._style, quotas, (name for name, _ in headers))
            return start_response(status, [*headers, *added], exc_info)

        try:
            chunks = self.app(environ, start)
        except BaseException:
            run_sync(admission.settle())
            raise
        return _Body(chunks, admission) if admission.is_open else chunks


class _ReadAhead:
    """ASGI tells of a disconnect only after the body, so this reads the body and keeps it for the app."""

    def __init__(self, receive: _Receive) -> None:
        self._receive = receive
        self._reads: deque[asyncio.Future[_Message]] = deque()

    async def leaves_before(self, decision: asyncio.Future[Any]) -> bool:
        size = 0
        while not decision.done() and size < _MAX_READ_AHEAD and len(self._reads) < _MAX_MESSAGES_AHEAD:
            # A read that is still open goes to the app too, because cancelling it could lose a message.
            self._reads.append(read := asyncio.ensure_future(self._receive()))
            await asyncio.wait([decision, read], return_when=asyncio.FIRST_COMPLETED)
            if not decision.done():
                if read.result()["type"] == "http.disconnect":
                    return True
                size += len(read.result().get("body", b""))
        return False

    async def receive(self) -> Any:
        return await (self._reads.popleft() if self._reads else self._receive())

    def close(self) -> None:
        for read in self._reads:
            read.cancel()


class ASGIMiddleware(_Middleware[_App, aio.KeyedResultLimiter]):
    """Limits the HTTP requests of an ASGI app, with an async keyed limiter. Other events pass through."""

    _runtime = ASYNCIO

    async def __call__(self, scope: Any, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = ASGIRequest(scope)
        admission = await self._limits.admission(request, budget_of(request))
        # A read would answer `Expect` with 100 Continue, and invite a body that may yet be denied.
        if not admission.patience or request.header("expect"):
            await admission.decide()
            return await self._answer(request, admission, receive, send)

        client, decision = _ReadAhead(receive), asyncio.create_task(admission.decide())
        try:
            if not await client.leaves_before(decision):
                await decision
                await self._answer(request, admission, client.receive, send)
        finally:
            client.close()
            if not decision.cancel():
                await admission.release(ASYNCIO)  # It holds something only if the app never ran.

    async def _answer(self, request: Request, admission: Admission, receive: _Receive, send: _Send) -> None:
        if not admission.allowed:
            status, headers, body = await self._refusal(request, admission)
            await send({"type": "http.response.start", "status": status, "headers": asgi_headers(headers)})
            return await send({"type": "http.response.body", "body": body})
        if not (own := list(admission)):
            return await self.app(request.raw, receive, send)
        quotas = with_earlier(request.raw, self, own)

        async def send_with_quota(message: _Message) -> None:
            if message["type"] == "http.response.start":
                lines = list(message.get("headers", ()))
                added = quota_headers(self._style, quotas, (name.decode("latin-1") for name, _ in lines))
                message = {**message, "headers": lines + asgi_headers(added)}
            await send(message)

        try:
            return await self.app(request.raw, receive, send_with_quota)
        finally:
            await admission.settle()
