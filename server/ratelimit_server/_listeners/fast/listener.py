"""The listener of `--transport fast` and of `--fast-listen`."""

import asyncio
from contextlib import ExitStack
from functools import partial

from ratelimit_server._calls import Dispatcher
from ratelimit_server._config import Settings, certificates_of
from ratelimit_server._listeners.connections import Acceptor
from ratelimit_server._listeners.fast.calls import Calls
from ratelimit_server._listeners.fast.connection import Connection
from ratelimit_server._listeners.fast.decisions import answer_decisions
from ratelimit_server._listeners.health import Health
from ratelimit_server._listeners.sockets import is_local, listening, listening_on_path, with_port


class FastListener:
    def __init__(
        self, dispatcher: Dispatcher, settings: Settings, health: Health, *, demands_certificate: bool
    ) -> None:
        self._demands_certificate = demands_certificate
        self._socket_file = ExitStack()
        self._dispatcher, self._settings, self._health = dispatcher, settings, health
        self._on_decided = partial(answer_decisions, dispatcher)
        self._connections: set[Connection] = set()

    async def start(self, address: str) -> str:
        calls = partial(Calls, self._dispatcher, self._on_decided, self._health)
        connect = partial(
            Connection,
            self._dispatcher,
            calls,
            self._health,
            self._enlist,
            on_loopback=is_local(address),
        )
        tls = (
            certificates.reloading_context("h2", demands_certificate=self._demands_certificate)
            if (certificates := certificates_of(self._settings))
            else None
        )
        if is_unix := address.startswith("unix:"):
            sockets = [self._socket_file.enter_context(listening_on_path(address))]
        else:
            sockets = listening(address, shared=self._settings.shares_ports)
        self._acceptor = Acceptor(sockets, connect, tls)
        return address if is_unix else with_port(address, sockets[0].getsockname()[1])

    def _enlist(self, connection: Connection) -> None:
        self._connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._connections.discard(connection))

    async def stop(self, grace: float) -> None:
        await self._acceptor.close()
        self._socket_file.close()
        if not (connections := list(self._connections)):
            return
        for connection in connections:
            connection.drain()
        await asyncio.wait([connection.closed for connection in connections], timeout=grace)
        for connection in connections:
            connection.abort()
