"""Redis through a redis-py client that the user made, and so owns and routes."""

import secrets
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import redis
import redis.asyncio
from redis.client import NEVER_DECODE

from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime
from ratelimit.redis._transport.compat import classified, resends
from ratelimit.redis._transport.link import LINK_ERRORS, MAX_THREADS, Command, Link
from ratelimit.redis._transport.node import Node
from ratelimit.redis._transport.topology import Probe, Standalone

Client: TypeAlias = redis.Redis | redis.asyncio.Redis | redis.RedisCluster | redis.asyncio.RedisCluster


class _ClientLink(Link):
    def __init__(self, client: Any, timeout: float, **options: object) -> None:
        pool = getattr(client, "connection_pool", None)
        super().__init__("the given client", timeout, pool.max_connections if pool else MAX_THREADS)
        self._client = client
        self._options = {NEVER_DECODE: True, **options}
        self.background = BLOCKING if isinstance(client, redis.Redis | redis.RedisCluster) else ASYNCIO

    async def _exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]:
        replies = []
        for name, *arguments in commands:
            try:
                text = name.decode() if isinstance(name, bytes) else name  # A client looks it up as text.
                reply = self._client.execute_command(text, *arguments, **self._options)
                reply = reply if runtime.blocking else await reply
                if name == b"SCAN" and isinstance(reply[0], dict):  # A Cluster client names the node.
                    reply = *reply[0].values(), reply[1]
                replies.append(reply)
            except redis.ResponseError as error:
                replies.append(classified(error))
        return replies


class GivenClient(Standalone):
    def __init__(self, client: Client, probe: Probe, timeout: float) -> None:
        link = _ClientLink(client, timeout)
        super().__init__(link, probe)
        self._client: Any = client
        self.blocking = link.background.blocking
        self._is_cluster = isinstance(client, redis.RedisCluster | redis.asyncio.RedisCluster)
        self.sharded = self._is_cluster or None
        if resends(client):
            warnings.warn(
                "ratelimit: this Redis client re-sends a command whose reply was lost, which charges it "
                "again; give the store a URL, or the client retry=Retry(NoBackoff(), 0)",
                RuntimeWarning,
                stacklevel=4,
            )

    def _key_on(self, node: Node) -> str:
        """One breaker stands for all of a Cluster's nodes, so no one dead node may get every probe."""
        return secrets.token_hex(4)

    async def primaries(self, runtime: Runtime) -> list[Node]:
        if not self._is_cluster:
            return await super().primaries(runtime)
        link = self._node.link
        try:
            client = self._client if runtime.blocking else await self._client.initialize()
        except LINK_ERRORS as cause:
            raise link.failure(cause) from cause
        links = [_ClientLink(client, link.timeout, target_nodes=node) for node in client.get_primaries()]
        return [Node(link, self._probe_for) for link in links]
