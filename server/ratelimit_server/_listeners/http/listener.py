"""An HTTP listener for a table of routes, on the server's own event loop."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Final

import uvicorn
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from ratelimit_server._config import Certificates, client_names
from ratelimit_server._listeners.sockets import listening, with_port

_MAX_CONNECTIONS: Final = 4096
READ_TIMEOUT: Final = 10.0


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
        """Drop a connection whose request head never ends. Uvicorn would keep it for ever."""
        before, idle = self.cycle, self.cycle is None or self.cycle.response_complete

        def check() -> None:
            if idle and self.cycle is before:
                self.transport.abort()
            else:
                self._await_head()

        self._head_timer = self.loop.call_later(READ_TIMEOUT, check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_timer.cancel()
        super().connection_lost(exc)


def _app_of(routes: Sequence[BaseRoute]) -> ASGIApp:
    """A mounted app is called directly, with the whole path: Starlette costs more than a decision does."""
    mounts = [(f"{route.path}/", route.app) for route in routes if isinstance(route, Mount)]
    others = Starlette(routes=[route for route in routes if not isinstance(route, Mount)])

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        for prefix, mounted in mounts:
            if scope["path"].startswith(prefix):
                return await mounted(scope, receive, send)
        return await others(scope, receive, send)

    return app


class HttpListener:
    def __init__(
        self, routes: Sequence[BaseRoute], *, shares_port: bool, tls: Certificates | None = None
    ) -> None:
        self._shares_port = shares_port
        config = uvicorn.Config(
            _app_of(routes),
            http=_Protocol,
            ssl_context_factory=(lambda *_: tls.reloading_context("http/1.1")) if tls else None,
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
