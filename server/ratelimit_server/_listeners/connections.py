"""Shares a process's descriptors and buffers among its connections, so that none can shut the others out.

When connections run short, the one that has been idle longest goes. When buffers do, the one that holds the
most gives some up. A newcomer is never refused: if every connection is busy, it waits to be accepted.
"""

import asyncio
import socket
import ssl
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Final

from ratelimit._runtime import PerLoop

if sys.platform != "win32":
    import resource

MAX_CONNECTIONS: Final = 32_768
MAX_HELD_BYTES: Final = 64 * 1024 * 1024
"""The limit on unfinished requests and unsent replies, on all connections together."""
GREETING_TIMEOUT: Final = 10.0

_BACKLOG: Final = 4096
_ACCEPTS_A_TURN: Final = 128
_FEWEST_SPARE: Final = 64
SHORTEST_IDLE: Final = 0.25
"""A connection has this long to send its request, once it has been accepted or answered."""
_TURNS_TO_READ: Final = 5
"""Within so many turns of the loop, a new connection has read what was waiting for it."""
_PAUSE: Final = 0.01


def raise_descriptor_limit() -> None:
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in hard, max(soft, 10_240):  # macOS may refuse its own hard limit.
            with suppress(ValueError, OSError):
                return resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return None


def _descriptors_for_clients() -> int:
    """The rest are spared for the store's connections, and for files."""
    if sys.platform == "win32" or (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 0:
        return 2**30
    return max(limit - max(limit // 8, _FEWEST_SPARE), 4)


class Client(asyncio.Protocol):
    """A connection, as `Connections` sees it. It must `leave` when it is lost."""

    def is_busy(self) -> bool:
        """Whether a whole request waits for its answer."""
        raise NotImplementedError

    def held_bytes(self) -> int:
        raise NotImplementedError

    def hang_up(self) -> None:
        raise NotImplementedError

    def give_up_bytes(self) -> bool:
        """Returns whether it could do so and stay open."""
        return False


class Connections:
    def __init__(self) -> None:
        self.descriptors = _descriptors_for_clients()
        """How many these connections may take. grpcio, which accepts its own, deducts its share."""
        self._idle_since: OrderedDict[Client, float] = OrderedDict()
        self._sockets: dict[Client, socket.socket] = {}
        self._opening: set[Client] = set()
        self._held: dict[Client, int] = {}
        self._total, self._relieving = 0, False

    def leave(self, client: Client) -> None:
        self._idle_since.pop(client, None)
        self._sockets.pop(client, None)
        self._total -= self._held.pop(client, 0)

    def note_use(self, client: Client) -> None:
        if client in self._idle_since:
            self._idle_since[client] = monotonic()
            self._idle_since.move_to_end(client)

    def weigh(self, client: Client) -> None:
        """Call this whenever a connection may have come to hold more."""
        self._total -= self._held.pop(client, 0)
        if (held := client.held_bytes()) and client in self._idle_since:
            self._held[client] = held
            self._total += held
        if self._total > MAX_HELD_BYTES and not self._relieving:
            self._relieve()

    def _relieve(self) -> None:
        self._relieving = True
        try:
            while self._total > MAX_HELD_BYTES:
                largest = max(self._held, key=self._held.__getitem__)
                # It may have sent some replies since it was weighed.
                if largest.held_bytes() < self._held[largest] or largest.give_up_bytes():
                    self.weigh(largest)
                else:
                    self.shed(largest)
        finally:
            self._relieving = False

    async def make_room(self) -> None:
        while len(self._idle_since) >= min(self.descriptors, MAX_CONNECTIONS):
            await self.shed_one()

    async def shed_one(self) -> None:
        """Close the connection that has been idle longest, or pause if none is idle."""
        horizon = monotonic() - SHORTEST_IDLE
        for _ in range(_TURNS_TO_READ):  # On a busy loop, a request can lie unread for long.
            await asyncio.sleep(0)
        while self._idle_since and self._idle_since[client := next(iter(self._idle_since))] <= horizon:
            if not client.is_busy():
                return self.shed(client)
            self.note_use(client)
        return await asyncio.sleep(_PAUSE)

    def shed(self, client: Client) -> None:
        if accepted := self._sockets.get(client):
            self.leave(client)
            if client not in self._opening:
                client.hang_up()
            # This also ends a TLS handshake, and a transport that is closing, which uvloop cannot abort.
            with suppress(OSError):
                accepted.shutdown(socket.SHUT_RDWR)

    def open(self, client: Client, accepted: socket.socket, tls: ssl.SSLContext | None) -> asyncio.Task[None]:
        async def connect() -> None:
            try:
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: client, accepted, ssl=tls, ssl_handshake_timeout=GREETING_TIMEOUT if tls else None
                )
            except OSError:
                self.leave(client)
            finally:
                self._opening.remove(client)

        self._idle_since[client], self._sockets[client] = monotonic(), accepted
        self._opening.add(client)
        return asyncio.create_task(connect())


CONNECTIONS: Final = PerLoop(Connections)


class Acceptor:
    """Accepts a listener's connections. An event loop's own server would use up every descriptor."""

    def __init__(
        self, sockets: Sequence[socket.socket], new_client: Callable[[], Client], tls: ssl.SSLContext | None
    ) -> None:
        self._sockets, self._new_client, self._tls = sockets, new_client, tls
        self._connections = CONNECTIONS.get()
        self._opening: dict[asyncio.Task[None], Client] = {}
        for listening in sockets:
            listening.setblocking(False)
            listening.listen(_BACKLOG)
        self._tasks = [asyncio.create_task(self._accept_all(listening)) for listening in sockets]

    async def _accept_all(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted = await _accept(listening)
            except ConnectionError:
                continue
            except OSError:  # Something else has taken the descriptors, or the kernel is short of memory.
                await self._connections.shed_one()
                continue
            try:
                await self._connections.make_room()
            except asyncio.CancelledError:
                accepted.close()
                raise
            opening = self._connections.open(client := self._new_client(), accepted, self._tls)
            self._opening[opening] = client
            opening.add_done_callback(self._opening.pop)
            if len(self._opening) % _ACCEPTS_A_TURN == 0:
                await asyncio.sleep(0)

    async def close(self) -> None:
        """Connections that are open stay so."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        for listening in self._sockets:
            listening.close()
        for opening, client in list(self._opening.items()):
            if not opening.done():
                self._connections.shed(client)
        await asyncio.gather(*self._opening)


async def _accept(listening: socket.socket) -> socket.socket:
    try:  # uvloop's `sock_accept` always waits for a turn of the loop, which is long under load.
        return listening.accept()[0]
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listening))[0]
