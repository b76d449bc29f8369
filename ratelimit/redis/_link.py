"""Sends commands to one Redis and reads the replies. Nothing here ever sends a command twice."""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Final, Self, TypeAlias

import hiredis
import redis
import redis.asyncio

from ratelimit._local import PerLoop, PerProcess
from ratelimit._runtime import Runtime

Command: TypeAlias = tuple[bytes | int, ...]

_MAX_THREADS: Final = 32
_TIMEOUT_SLICES: Final = 10


class _Patience:
    """Like `asyncio.timeout`, but a blocked event loop uses up only one slice of it.

    A reply that lies unread while this process is busy says nothing against Redis.
    """

    def __init__(self, seconds: float) -> None:
        self._slice = seconds / _TIMEOUT_SLICES
        self._timeout = asyncio.timeout(None)
        self._loop = asyncio.get_running_loop()

    def _tick(self, slices_left: int) -> None:
        if slices_left:
            self._timer = self._loop.call_later(self._slice, self._tick, slices_left - 1)
        else:
            self._timeout.reschedule(self._loop.time())

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._tick(_TIMEOUT_SLICES)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, trace)


class Link(ABC):
    def __init__(self, name: str, timeout: float, max_threads: int = _MAX_THREADS) -> None:
        self.name = name
        self.timeout = timeout
        self.turns = PerProcess(lambda: threading.Semaphore(min(max_threads, _MAX_THREADS)))
        """Threads take one for each exchange, so that a burst of them queues instead of failing."""

    async def exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]:
        """Return a reply for each command, an error reply as its exception. Raise if the link fails."""
        if runtime.blocking:
            return self._exchange_blocking(commands)
        try:
            async with _Patience(self.timeout):
                return await self._exchange_async(commands)
        except TimeoutError:
            raise redis.TimeoutError(f"no answer within {self.timeout:g} s") from None

    @abstractmethod
    def _exchange_blocking(self, commands: Sequence[Command]) -> list[Any]: ...

    @abstractmethod
    async def _exchange_async(self, commands: Sequence[Command]) -> list[Any]: ...

    async def disconnect(self, runtime: Runtime) -> None:  # noqa: B027
        """Close the idle connections that `runtime` can reach. The next exchange opens a new one."""


class SocketLink(Link):
    """Uses redis-py's connections directly, without the client's retries and its cost for each call."""

    def __init__(self, settings: dict[str, Any], timeout: float) -> None:
        """`settings` are redis-py's connection arguments, with `connection_class` as `parse_url` gives it."""
        super().__init__(settings.get("path") or f"{settings['host']}:{settings['port']}", timeout)
        settings = {"protocol": 2, "driver_info": None, **settings}
        kind = settings.pop("connection_class", redis.Connection)
        async_kind = getattr(redis.asyncio.connection, kind.__name__)

        def timed(seconds: float | None) -> dict[str, Any]:
            return {**settings, "socket_timeout": seconds, "socket_connect_timeout": seconds}

        self._new: Callable[[], Any] = lambda: kind(**timed(timeout))
        self._new_async: Callable[[], Any] = lambda: async_kind(**timed(None))
        self._idle: PerProcess[list[Any]] = PerProcess(list)
        self._idle_async: PerLoop[list[Any]] = PerLoop(list)

    def _exchange_blocking(self, commands: Sequence[Command]) -> list[Any]:
        idle = self._idle.get()
        try:
            connection = idle.pop()
            connection.can_read()  # Raises if Redis has closed it, while nothing has been sent yet.
        except (IndexError, redis.ConnectionError):
            connection = self._new()
        connection.send_packed_command([_packed(commands)], check_health=False)
        replies = []
        for _ in commands:
            try:
                replies.append(connection.read_response())
            except redis.ResponseError as error:
                replies.append(error)
        idle.append(connection)
        return replies

    async def _exchange_async(self, commands: Sequence[Command]) -> list[Any]:
        idle = self._idle_async.get()
        connection = idle.pop() if idle else self._new_async()
        try:
            if connection.is_connected:
                await connection.can_read()
        except redis.ConnectionError:
            await connection.disconnect(nowait=True)
        await connection.send_packed_command([_packed(commands)], check_health=False)
        replies = []
        for _ in commands:
            try:
                replies.append(await connection.read_response())
            except redis.ResponseError as error:
                replies.append(error)
        idle.append(connection)
        return replies

    async def disconnect(self, runtime: Runtime) -> None:
        for connection in self._idle.pop() or ():
            connection.disconnect()
        if not runtime.blocking:
            for connection in self._idle_async.pop() or ():
                with contextlib.suppress(redis.RedisError):
                    await connection.disconnect(nowait=True)


def _packed(commands: Sequence[Command]) -> bytes:
    return b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
