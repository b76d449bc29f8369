"""The middleware for ASGI."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Final, TypeAlias

from ratelimit._limiters.aio_protocols import KeyedResultLimiter
from ratelimit._runtime import ASYNCIO
from ratelimit._web import ASGIRequest, Request, asgi_headers
from ratelimit.middleware._core import Decision, Middleware

# Frameworks type these in ways that exclude each other, so only Any suits them all.
_Message: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[Any]]
_Send: TypeAlias = Callable[[Any], Awaitable[None]]
_App: TypeAlias = Callable[[Any, Any, Any], Awaitable[None]]

_MAX_READ_AHEAD: Final = 65_536
_MAX_MESSAGES_AHEAD: Final = 64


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


class ASGIMiddleware(Middleware[_App, KeyedResultLimiter]):
    """Limits the HTTP requests of an ASGI app, with an async keyed limiter. Other events pass through."""

    _runtime = ASYNCIO

    async def __call__(self, scope: Any, receive: _Receive, send: _Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = ASGIRequest(scope)
        # A read would answer `Expect` with 100 Continue, and invite a body that may yet be denied.
        if not self._request_limiter.patience or request.header("expect"):
            return await self._answer(request, await self._decide(request), receive, send)

        client, decision = _ReadAhead(receive), asyncio.create_task(self._decide(request))
        try:
            if not await client.leaves_before(decision):
                await self._answer(request, await decision, client.receive, send)
        finally:
            decision.cancel()
            client.close()

    async def _answer(
        self, request: Request, decision: Decision | None, receive: _Receive, send: _Send
    ) -> None:
        if decision is None:
            return await self.app(request.raw, receive, send)
        result, quotas = decision
        if not result:
            status, headers, body = await self._refusal(request, result, quotas)
            await send({"type": "http.response.start", "status": status, "headers": asgi_headers(headers)})
            return await send({"type": "http.response.body", "body": body})

        quota_headers = self._admit(request, quotas)

        async def send_with_quota(message: _Message) -> None:
            if message["type"] == "http.response.start":
                own = list(message.get("headers", ()))
                added = quota_headers(name.decode("latin-1") for name, _ in own)
                message = {**message, "headers": own + asgi_headers(added)}
            await send(message)

        return await self.app(request.raw, receive, send_with_quota)
