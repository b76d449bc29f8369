"""The store that counts in Redis."""

from collections.abc import Sequence
from typing import Any, Final

import redis

from ratelimit._charges import Group, Limit, Outcome
from ratelimit._clock import ManualClock
from ratelimit._errors import ResetAllUnsupportedError, StoreError
from ratelimit._local import PerLoop
from ratelimit._memory import MemoryStore
from ratelimit._policy import ErrorHandler, Reporter, fall_back
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, finish
from ratelimit._store import Store
from ratelimit._time import SECOND, Duration, positive_microseconds
from ratelimit.redis import _script as script
from ratelimit.redis._batcher import Batcher
from ratelimit.redis._client_link import Client, ClientLink
from ratelimit.redis._keyspace import Keyspace
from ratelimit.redis._link import Command, Link, SocketLink
from ratelimit.redis._node import Node
from ratelimit.redis._url import connection_settings

_SCAN_STEP: Final = 500


class RedisStore(Store):
    """Counts in Redis, on Redis's clock, with one atomic script for each decision.

    `redis` is a URL, or a redis-py client, which then serves only limiters of its own kind, sync or
    async. Nothing connects until the first call. When Redis fails or takes longer than `timeout`,
    `on_error` gets a `StoreError` and the limiter's `fail` policy answers.
    """

    def __init__(
        self,
        redis: str | Client,
        *,
        prefix: str = "ratelimit",
        timeout: Duration = 0.25,
        on_error: ErrorHandler | None = None,
    ) -> None:
        self._keyspace = Keyspace(prefix)
        self._node = Node(_link_to(redis, positive_microseconds(timeout, "timeout") / SECOND))
        self._report = Reporter(on_error)
        self._local = MemoryStore()
        self._batcher = PerLoop(lambda: Batcher(lambda groups: self._decide_together(ASYNCIO, groups)))
        self._clock: ManualClock | None = None  # Only tests take the time away from Redis.

    def close(self) -> None:
        finish(self._node.close(BLOCKING))

    async def aclose(self) -> None:
        await self._node.close(ASYNCIO)

    def _check(self, limit: Limit, runtime: Runtime) -> None:
        if not limit.name:
            raise ValueError("ratelimit: a limiter on Redis needs a name=, under which processes share it")
        if limit.rule.algorithm.tag != "tb" and limit.rule.period < SECOND // 1000:
            raise ValueError("ratelimit: a window on Redis must be at least 1 ms long")
        link = self._node.link
        if isinstance(link, ClientLink) and link.blocking != runtime.blocking:
            kind = "sync" if link.blocking else "async"
            raise ValueError(f"ratelimit: a store with a {kind} client serves only {kind} limiters")

    async def _decide(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        if runtime.blocking:
            return await self._decide_together(runtime, groups)
        return await self._batcher.get().submit(groups)

    async def _decide_together(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        test_time = self._clock._now if self._clock else 0
        reply = await self._send(runtime, script.call(groups, self._keyspace, test_time))
        answers = [reply] * len(groups) if isinstance(reply, StoreError) else script.outcomes(groups, reply)
        return [
            answer if isinstance(answer, Outcome) else self._fall_back(group, answer)
            for group, answer in zip(groups, answers, strict=True)
        ]

    def _fall_back(self, group: Group, error: StoreError) -> Outcome:
        self._report(error)
        return fall_back(group, error, self._local)

    async def _send(self, runtime: Runtime, command: Command) -> Any:
        (reply,) = await self._node.exchange(runtime, [command])
        if isinstance(reply, redis.exceptions.NoScriptError):
            (reply,) = await self._node.exchange(runtime, [script.with_source(command)])
        return self._node.failure(reply) if isinstance(reply, redis.ResponseError) else reply

    async def _reset(self, runtime: Runtime, limit: Limit, key: str | None) -> StoreError | None:
        if limit.local:
            await self._local._reset(runtime, limit.local, key)
        try:
            if key is None:
                await self._delete_matching(runtime, self._keyspace.pattern(limit))
            else:
                await self._delete(runtime, [self._keyspace.counter(limit, key)])
        except StoreError as error:
            self._report(error)
            return error
        return None

    async def _delete(self, runtime: Runtime, keys: Sequence[bytes]) -> None:
        if keys and isinstance(reply := await self._send(runtime, (b"UNLINK", *keys)), StoreError):
            raise reply

    async def _delete_matching(self, runtime: Runtime, pattern: bytes) -> None:
        cursor = 0
        while True:
            reply = await self._send(runtime, (b"SCAN", cursor, b"MATCH", pattern, b"COUNT", _SCAN_STEP))
            if isinstance(reply, StoreError):
                if isinstance(reply.__cause__, redis.ResponseError):
                    raise ResetAllUnsupportedError(f"reset_all needs SCAN: {reply.__cause__}") from reply
                raise reply
            await self._delete(runtime, reply[1])
            if not (cursor := int(reply[0])):
                return


def _link_to(target: str | Client, timeout: float) -> Link:
    if isinstance(target, str):
        return SocketLink(connection_settings(target), timeout)
    if isinstance(target, Client):
        return ClientLink(target, timeout)
    raise ValueError(f"ratelimit: RedisStore needs a URL or a redis-py client, not {type(target).__name__}")
