"""An HTTP listener for a table of routes, on the server's own event loop."""

import asyncio
import math
from collections.abc import Coroutine, Sequence
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any, Final, TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from uvicorn.protocols.http.h11_impl import H11Protocol

from ratelimit_server._config import Certificates, client_names
from ratelimit_server._listeners.sockets import listening, with_port

MAX_BODY_BYTES: Final = 1024 * 1024
_MAX_CONNECTIONS: Final = 4096
_BODY_TIMEOUT: Final = 10.0

_T = TypeVar("_T")


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"the body is over {MAX_BODY_BYTES:,} bytes")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "the body did not arrive in time") from None
    return bytes(body)


async def while_connected(request: Request, work: Coroutine[Any, Any, _T]) -> _T:
    """Cancel `work` if the caller hangs up, which is how HTTP says that a deadline has passed.

    The body must have been read, so that the only message left is the disconnection.
    """
    hang_up, working = asyncio.ensure_future(request.receive()), asyncio.create_task(work)
    try:
        await asyncio.wait([hang_up, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "the caller hung up")
    finally:
        hang_up.cancel()
        working.cancel()
        del working  # Its exception's traceback holds this frame, which would make a cycle.


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Signals are for the process, which stops its listeners in order."""
        return nullcontext()


class _Protocol(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Gives each request its client's certificate, as `request.state.certificate`."""
        self.app_state = {"certificate": client_names(transport)}
        super().connection_made(transport)
        self._await_head()

    def _await_head(self) -> None:
        """Uvicorn would wait for ever for the rest of a request's head, while that holds a connection."""
        before, idle = self.cycle, self.cycle is None or self.cycle.response_complete

        def check() -> None:
            if idle and self.cycle is before:
                self.transport.abort()
            else:
                self._await_head()

        self._head_timer = self.loop.call_later(_BODY_TIMEOUT, check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        super().connection_lost(exc)


class HttpListener:
    def __init__(
        self, routes: Sequence[Route], *, shares_port: bool, tls: Certificates | None = None
    ) -> None:
        self._shares_port = shares_port
        config = uvicorn.Config(
            Starlette(routes=routes),
            http=_Protocol,
            ssl_context_factory=(lambda *_: tls.reloading_context("http/1.1")) if tls else None,
            limit_concurrency=_MAX_CONNECTIONS,
            lifespan="off",
            ws="none",
            log_config=None,
            # Below this level, any caller could fill the log.
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        self._server = _Uvicorn(config)

    async def start(self, address: str) -> str:
        """Listen on HOST:PORT, and return it with its real port."""
        sockets = listening(address, shared=self._shares_port)
        self._serving = asyncio.create_task(self._server.serve(sockets))
        return with_port(address, sockets[0].getsockname()[1])

    async def stop(self, grace: float) -> None:
        self._server.config.timeout_graceful_shutdown = math.ceil(grace)
        self._server.should_exit = True
        await self._serving
