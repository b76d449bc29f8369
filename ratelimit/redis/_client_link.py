"""A link through a redis-py client that the user made, and so owns."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import redis
import redis.asyncio
from redis.client import NEVER_DECODE

from ratelimit.redis._link import Command, Link

Client: TypeAlias = redis.Redis | redis.asyncio.Redis


class ClientLink(Link):
    def __init__(self, client: Client, timeout: float) -> None:
        super().__init__("the given client", timeout, client.connection_pool.max_connections)
        self._client: Any = client
        self._options = {NEVER_DECODE: True}
        self.blocking = isinstance(client, redis.Redis)
        if (retry := client.get_retry()) is not None and retry.get_retries():
            warnings.warn(
                "ratelimit: this Redis client re-sends a command whose reply was lost, which charges it "
                "again; give the store a URL, or the client retry=Retry(NoBackoff(), 0)",
                RuntimeWarning,
                stacklevel=4,
            )

    def _exchange_blocking(self, commands: Sequence[Command]) -> list[Any]:
        replies = []
        for command in commands:
            try:
                replies.append(self._client.execute_command(*_named(command), **self._options))
            except redis.ResponseError as error:
                replies.append(error)
        return replies

    async def _exchange_async(self, commands: Sequence[Command]) -> list[Any]:
        replies = []
        for command in commands:
            try:
                replies.append(await self._client.execute_command(*_named(command), **self._options))
            except redis.ResponseError as error:
                replies.append(error)
        return replies


def _named(command: Command) -> tuple[object, ...]:
    """A client looks a command up by its name as text."""
    name, *arguments = command
    return name.decode() if isinstance(name, bytes) else name, *arguments
