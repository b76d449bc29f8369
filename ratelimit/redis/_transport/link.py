"""Sends commands to one Redis and reads the replies. Nothing here ever sends a command twice."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from threading import Semaphore
from typing import Any, Final, TypeAlias

import hiredis
import redis
import redis.asyncio
from redis.exceptions import RedisClusterException

from ratelimit._base import StoreError
from ratelimit._runtime import BLOCKING, PerLoop, PerProcess, Runtime
from ratelimit.redis._transport.compat import NO_GREETING, classified, error_code, has_unread
from ratelimit.redis._transport.errors import error_for
from ratelimit.redis._transport.patience import Patience
from ratelimit.redis._transport.url import Address

Command: TypeAlias = tuple[bytes | int, ...]

LINK_ERRORS: Final = (redis.RedisError, RedisClusterException, OSError)

MAX_THREADS: Final = 32


class NotSentError(redis.ConnectionError):
    """No connection could be opened, so the commands surely did not run."""


class Link(ABC):
    background: Runtime = BLOCKING
    """What can use this link when no caller is about."""

    def __init__(self, name: str, timeout: float, max_threads: int = MAX_THREADS) -> None:
        self.name = name
        self.timeout = timeout
        self.turns = PerProcess(lambda: Semaphore(min(max_threads, MAX_THREADS)))
        """Threads take one for each exchange, so that a burst of them queues instead of failing."""
        self._generation = 0

    async def exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]:
        """Return a reply for each command, an error reply as its exception. Raise if the link fails."""
        if runtime.blocking:  # Its socket has the timeout.
            return await self._exchange(runtime, commands)
        with Patience(self.timeout):
            return await self._exchange(runtime, commands)

    @abstractmethod
    async def _exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]: ...

    def failure(self, cause: Exception) -> StoreError:
        code = f"{word} " if (word := error_code(cause)) else ""
        return error_for(f"Redis at {self.name} failed: {code}{str(cause).removeprefix(code)}", cause)

    def retire_connections(self) -> None:
        """Use none of the present connections again, on any event loop."""
        self._generation += 1

    async def disconnect(self, runtime: Runtime) -> None:  # noqa: B027
        """Close the idle connections that `runtime` can reach. The next exchange opens a new one."""


class SocketLink(Link):
    """Uses redis-py's connections directly, without the client's retries and its cost for each call."""

    def __init__(self, address: Address, settings: dict[str, Any], timeout: float) -> None:
        """`settings` are redis-py's connection arguments, with `connection_class` as `parse_url` gives it."""
        host, port = address
        super().__init__(settings.get("path") or f"{host}:{port}", timeout)
        place = {} if "path" in settings else {"host": host, "port": port}
        self._settings = {"protocol": 2, **NO_GREETING, **settings, **place}
        self._kind = self._settings.pop("connection_class", redis.Connection)
        self._password_file = self._settings.pop("password_file", None)
        self._idle: PerProcess[list[tuple[int, Any]]] = PerProcess(list)
        self._idle_async: PerLoop[list[tuple[int, Any]]] = PerLoop(list)

    async def _exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]:
        blocking, generation = runtime.blocking, self._generation
        idle = (self._idle if blocking else self._idle_async).get()
        connection = await self._reusable(blocking, idle) or await self._connect(blocking)
        packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
        # redis-py closes a connection on which anything goes wrong, a cancellation included.
        sending = connection.send_packed_command([packed], check_health=False)
        if not blocking:
            await sending
        replies = []
        for _ in commands:
            try:
                replies.append(connection.read_response() if blocking else await connection.read_response())
            except redis.ResponseError as error:
                replies.append(classified(error))
        idle.append((generation, connection))
        return replies

    async def _reusable(self, blocking: bool, idle: list[tuple[int, Any]]) -> Any:
        while True:
            try:
                generation, connection = idle.pop()
            except IndexError:
                return None
            try:
                spoilt = connection.can_read() if blocking else await has_unread(connection)
            except redis.ConnectionError:  # Redis has closed it, while nothing has been sent yet.
                spoilt = True
            if generation == self._generation and not spoilt:
                return connection
            await _close(connection, blocking)

    async def _connect(self, blocking: bool) -> Any:
        kind = self._kind if blocking else getattr(redis.asyncio.connection, self._kind.__name__)
        timeout = self.timeout if blocking else None
        settings = self._settings | self._present_password()
        connection = kind(**settings, socket_timeout=timeout, socket_connect_timeout=timeout)
        try:
            connecting = connection.connect()
            if not blocking:
                await connecting
        except LINK_ERRORS as error:
            await _close(connection, blocking)
            raise NotSentError(str(error)) from error
        return connection

    def _present_password(self) -> dict[str, bytes]:
        if not self._password_file:
            return {}
        try:
            return {"password": Path(self._password_file).read_bytes().rstrip(b"\r\n")}
        except OSError as error:
            raise NotSentError(f"its password file cannot be read: {error.strerror}") from None

    async def disconnect(self, runtime: Runtime) -> None:
        for _, connection in self._idle.pop() or ():
            await _close(connection, blocking=True)
        for _, connection in (None if runtime.blocking else self._idle_async.pop()) or ():
            await _close(connection, blocking=False)


async def _close(connection: Any, blocking: bool) -> None:
    with contextlib.suppress(*LINK_ERRORS):
        if blocking:
            connection.disconnect()
        else:
            await connection.disconnect(nowait=True)
