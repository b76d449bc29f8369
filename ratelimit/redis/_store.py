"""The store that counts in Redis."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import repeat
from typing import Final, TypeAlias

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
from ratelimit.redis._batcher import MAX_BATCH, Batcher
from ratelimit.redis._client_link import Client, GivenClient
from ratelimit.redis._cross_slot import decide_across_slots
from ratelimit.redis._keyspace import Keyspace, slot_of, slot_of_stored
from ratelimit.redis._link import SocketLink
from ratelimit.redis._router import Router
from ratelimit.redis._topology import Cluster, Sentinel, Standalone, Topology
from ratelimit.redis._url import parse_location

_SCAN_STEP: Final = 500
_NO_SUCH_COMMAND: Final = ("NOPERM", "ERR", None)

_Load: TypeAlias = tuple[int, dict[int, Group]]
"""The slot and the groups, by index, of one script call."""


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
        seconds = positive_microseconds(timeout, "timeout") / SECOND
        self._topology = _topology_of(redis, seconds)
        self._router = Router(self._topology, seconds)
        self._report = Reporter(on_error)
        self._local = MemoryStore()
        self._batcher = PerLoop(lambda: Batcher(lambda groups: self._decide_together(ASYNCIO, groups)))
        self._clock: ManualClock | None = None  # Only tests take the time away from Redis.

    def close(self) -> None:
        finish(self._topology.close(BLOCKING))

    async def aclose(self) -> None:
        await self._topology.close(ASYNCIO)

    def _check(self, limit: Limit, runtime: Runtime) -> None:
        if not limit.name:
            raise ValueError("ratelimit: a limiter on Redis needs a name=, under which processes share it")
        if limit.rule.algorithm.tag != "tb" and limit.rule.period < SECOND // 1000:
            raise ValueError("ratelimit: a window on Redis must be at least 1 ms long")
        if isinstance(self._topology, GivenClient) and self._topology.blocking != runtime.blocking:
            kind = "sync" if self._topology.blocking else "async"
            raise ValueError(f"ratelimit: a store with a {kind} client serves only {kind} limiters")

    async def _decide(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        if runtime.blocking:
            return await self._decide_together(runtime, groups)
        return await self._batcher.get().submit(groups)

    async def _decide_together(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        if self._topology.sharded:
            return await decide_across_slots(groups, lambda parts: self._run_scripts(runtime, parts))
        return await self._run_scripts(runtime, groups)

    async def _run_scripts(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        """Each group lies within one slot."""
        answers = await self._ask(runtime, self._loads(groups), patient=False)
        # A migration has parted the keys of these script calls, but seldom those of any one group.
        parted = [
            (slot_of(groups[index].charges[0].key), {index: groups[index]})
            for index, answer in answers.items()
            if isinstance(answer, StoreError) and isinstance(answer.__cause__, redis.exceptions.TryAgainError)
        ]
        if parted:
            answers |= await self._ask(runtime, parted, patient=True)
        return [
            answer if isinstance(answer := answers[index], Outcome) else self._fall_back(group, answer)
            for index, group in enumerate(groups)
        ]

    async def _ask(
        self, runtime: Runtime, loads: Sequence[_Load], *, patient: bool
    ) -> dict[int, Outcome | StoreError]:
        test_time = self._clock._now if self._clock else 0
        calls = [(slot, script.call(load.values(), self._keyspace, test_time)) for slot, load in loads]
        answers: dict[int, Outcome | StoreError] = {}
        replies = await self._router.send(runtime, calls, patient=patient)
        for (_, load), reply in zip(loads, replies, strict=True):
            failed = isinstance(reply, StoreError)
            answers.update(
                zip(load, repeat(reply) if failed else script.outcomes(load.values(), reply), strict=False)
            )
        return answers

    def _loads(self, groups: Sequence[Group]) -> list[_Load]:
        sharded = self._topology.sharded
        loads: list[_Load] = []
        filling: dict[int, tuple[dict[int, Group], int]] = {}
        for index, group in enumerate(groups):
            slot = slot_of(group.charges[0].key) if sharded else 0
            load, size = filling.get(slot) or ({}, MAX_BATCH)
            if (size := size + len(group.charges)) > MAX_BATCH:
                load, size = {}, len(group.charges)
                loads.append((slot, load))
            load[index] = group
            filling[slot] = load, size
        return loads

    def _fall_back(self, group: Group, error: StoreError) -> Outcome:
        self._report(error)
        return fall_back(group, error, self._local)

    async def _reset(self, runtime: Runtime, limit: Limit, key: str | None) -> StoreError | None:
        if limit.local:
            await self._local._reset(runtime, limit.local, key)
        try:
            if key is None:
                async with aclosing(self._scan(runtime, self._keyspace.pattern(limit))) as pages:
                    async for names in pages:
                        await self._delete(runtime, names)
            else:
                await self._delete(runtime, [self._keyspace.counter(limit, key)])
        except StoreError as error:
            self._report(error)
            return error
        return None

    async def _delete(self, runtime: Runtime, names: Sequence[bytes]) -> None:
        by_slot: dict[int, list[bytes]] = {}
        for name in names:
            by_slot.setdefault(slot_of_stored(name) if self._topology.sharded else 0, []).append(name)
        commands = [(slot, (b"UNLINK", *own)) for slot, own in by_slot.items()]
        for reply in await self._router.send(runtime, commands):
            if isinstance(reply, StoreError):
                raise reply

    async def _scan(self, runtime: Runtime, pattern: bytes) -> AsyncGenerator[list[bytes], None]:
        """The matching keys of every primary, a few at a time, so that Redis is never held for long."""
        for node in await self._topology.primaries(runtime):
            cursor = None
            while cursor != 0:
                command = b"SCAN", cursor or 0, b"MATCH", pattern, b"COUNT", _SCAN_STEP
                (reply,) = await node.exchange(runtime, [command])
                if isinstance(reply, redis.ResponseError) and reply.status_code in _NO_SUCH_COMMAND:
                    raise ResetAllUnsupportedError(f"reset_all needs SCAN: {reply}") from reply
                if isinstance(reply, Exception):
                    raise reply if isinstance(reply, StoreError) else node.link.failure(reply)
                cursor = int(reply[0])
                yield reply[1]


def _topology_of(target: str | Client, timeout: float) -> Topology:
    if isinstance(target, Client):
        return GivenClient(target, timeout)
    if not isinstance(target, str):
        kind = type(target).__name__
        raise ValueError(f"ratelimit: RedisStore needs a URL or a redis-py client, not {kind}")
    location = parse_location(target)
    if location.kind == "standalone":
        return Standalone(SocketLink(location.addresses[0], location.settings, timeout))
    return Cluster(location, timeout) if location.kind == "cluster" else Sentinel(location, timeout)
