"""An HTTP listener for a table of routes, on the server's own event loop."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Final

import uvicorn
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Mount
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from ratelimit_server._config import Certificates, client_names
from ratelimit_server._listeners.connections import CONNECTIONS, Acceptor, Client
from ratelimit_server._listeners.sockets import listening, with_port

READ_TIMEOUT: Final = 10.0
_MAX_HEAD_BYTES: Final = 256 * 1024
"""A gateway's question carries all of a visitor's headers, with cookies of any size that a browser keeps."""


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Signals are for the process, which stops its listeners in order."""
        return nullcontext()


class _Protocol(H11Protocol, Client):
    _received = 0
    """This many bytes have come since the last response."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Gives each request its client's certificate, as `request.state.certificate`."""
        self.app_state = {"certificate": client_names(transport)}
        super().connection_made(transport)
        self._shared = CONNECTIONS.get()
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
        self._shared.leave(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)
        self._shared.weigh(self)

    def on_response_complete(self) -> None:
        self._received = len(self.conn.trailing_data[0])
        super().on_response_complete()  # type: ignore[no-untyped-call,unused-ignore]
        self._shared.note_use(self)
        self._shared.weigh(self)

    def is_busy(self) -> bool:
        cycle = self.cycle
        return bool(cycle) and not (cycle.more_body or cycle.response_complete or self.flow.write_paused)

    def held_bytes(self) -> int:
        unfinished = len(self.conn.trailing_data[0]) if self.is_busy() else self._received
        return unfinished + self.transport.get_write_buffer_size()

    def hang_up(self) -> None:
        self.transport.abort()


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
        self._shares_port, self._tls = shares_port, tls
        config = uvicorn.Config(
            _app_of(routes),
            http=_Protocol,
            h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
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
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))
        connect = partial(_Protocol, self._server.config, self._server.server_state, {})
        self._acceptor = Acceptor(
            sockets, connect, self._tls.reloading_context("http/1.1") if self._tls else None
        )
        return with_port(address, sockets[0].getsockname()[1])

    async def stop(self, grace: float) -> None:
        await self._acceptor.close()
        self._server.config.timeout_graceful_shutdown = math.ceil(grace)
        self._server.should_exit = True
        await self._serving
