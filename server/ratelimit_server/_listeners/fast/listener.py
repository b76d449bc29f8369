"""The listener of `--fast-listen`."""

import asyncio
from functools import partial
from typing import Final

from ratelimit_server._calls import Dispatcher
from ratelimit_server._config import Settings, certificates_of
from ratelimit_server._listeners.fast.calls import Calls
from ratelimit_server._listeners.fast.connection import GREETING_TIMEOUT, Connection
from ratelimit_server._listeners.fast.decisions import Decisions
from ratelimit_server._listeners.health import Health
from ratelimit_server._listeners.sockets import is_local, listening, with_port

MAX_CONNECTIONS: Final = 16_384
_BACKLOG: Final = 4096


class FastListener:
    def __init__(self, dispatcher: Dispatcher, settings: Settings, health: Health) -> None:
        self._dispatcher, self._settings, self._health = dispatcher, settings, health
        self._decisions = Decisions(dispatcher)
        self._connections: set[Connection] = set()
        self._servers: list[asyncio.Server] = []

    async def start(self, address: str) -> str:
        calls = partial(Calls, self._dispatcher, self._decisions, self._health)
        connect = partial(Connection, self._dispatcher, calls, is_local(address), self._enlist)
        tls = (
            certificates.reloading_context("h2")
            if (certificates := certificates_of(self._settings))
            else None
        )
        sockets = listening(address, shared=self._settings.shares_ports)
        serve = partial(
            asyncio.get_running_loop().create_server,
            connect,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=GREETING_TIMEOUT if tls else None,
        )
        for socket in sockets:
            self._servers.append(await serve(sock=socket))
        return with_port(address, sockets[0].getsockname()[1])

    def _enlist(self, connection: Connection) -> bool:
        if len(self._connections) >= MAX_CONNECTIONS or not self._servers:
            return False
        self._connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._connections.discard(connection))
        return True

    async def stop(self, grace: float) -> None:
        while self._servers:
            self._servers.pop().close()
        if not (connections := list(self._connections)):
            return
        for connection in connections:
            connection.drain()
        await asyncio.wait([connection.closed for connection in connections], timeout=grace)
        for connection in connections:
            connection.abort()
