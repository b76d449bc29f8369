"""The store that counts in Redis."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Final

import redis

from ratelimit._algorithms.step import UNBLOCK
from ratelimit._charges import Charge, Group, Limit, Outcome
from ratelimit._clock import ManualClock
from ratelimit._errors import ResetAllUnsupportedError, StoreError
from ratelimit._local import PerLoop
from ratelimit._memory import MemoryStore
from ratelimit._policy import ErrorHandler, Reporter
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, finish
from ratelimit._store import Store
from ratelimit._time import SECOND, Duration, positive_microseconds
from ratelimit.redis import _script as script
from ratelimit.redis._batcher import MAX_BATCH, Batcher
from ratelimit.redis._client_link import Client, GivenClient
from ratelimit.redis._cross_slot import decide_across_slots
from ratelimit.redis._keyspace import Keyspace, key_of_stored, slot_of_group, slot_of_stored
from ratelimit.redis._link import SocketLink
from ratelimit.redis._node import Node
from ratelimit.redis._overrides import SharedOverrides
from ratelimit.redis._router import Router
from ratelimit.redis._topology import Cluster, Sentinel, Standalone, Topology
from ratelimit.redis._url import parse_location

_SCAN_STEP: Final = 500
_NO_SUCH_COMMAND: Final = ("NOPERM", "ERR", None)


class RedisStore(Store):
    """Counts in Redis, on Redis's clock, with one atomic script for each decision.

    `redis` is a URL, or a redis-py client, which then serves only limiters of its own kind, sync or
    async. Nothing connects until the first call. When Redis fails or takes longer than `timeout`,
    `on_error` gets a `StoreError` and the limiter's `fail` policy answers. Limiters that fail to
    `local` then hold at most `max_keys` keys in this process. A store that has a URL can be pickled.
    """

    def __init__(
        self,
        redis: str | Client,
        *,
        prefix: str = "ratelimit",
        timeout: Duration = 0.25,
        on_error: ErrorHandler | None = None,
        max_keys: int = 1_000_000,
    ) -> None:
        self._target = redis
        self._options: dict[str, Any] = {
            "prefix": prefix,
            "timeout": timeout,
            "on_error": on_error,
            "max_keys": max_keys,
        }
        self._keyspace = Keyspace(prefix)
        seconds = positive_microseconds(timeout, "timeout") / SECOND
        self._topology = _topology_of(redis, seconds)
        self._router = Router(self._topology, seconds)
        # Two batches of groups across slots would race each other.
        self._batches_in_flight = 1 if self._topology.sharded else 2
        self._report = Reporter(on_error)
        self._local = MemoryStore(max_keys=max_keys)
        self._batcher = PerLoop(lambda: Batcher(partial(self._decide_together, ASYNCIO)))
        self._clock: ManualClock | None = None  # Only tests take the time away from Redis.
        self._overrides = SharedOverrides(self._router, self._keyspace, self._test_time)

    def __reduce__(self) -> tuple[Callable[[], "RedisStore"], tuple[()]]:
        if not isinstance(self._target, str):
            raise TypeError("ratelimit: a store with a redis-py client cannot be pickled; give it a URL")
        return partial(RedisStore, self._target, **self._options), ()

    def _test_time(self) -> int:
        return self._clock._now if self._clock else 0

    def close(self) -> None:
        finish(self._topology.close(BLOCKING))

    async def aclose(self) -> None:
        await self._topology.close(ASYNCIO)

    async def _reachable(self, runtime: Runtime) -> bool:
        try:
            nodes = await self._topology.primaries(runtime)
        except StoreError:
            return False
        replies = await runtime.gather([node.exchange(runtime, [script.PROBE]) for node in nodes])
        return not any(isinstance(reply, Exception) for (reply,) in replies)

    def _occupancy(self) -> tuple[int, int]:
        return self._local._occupancy()

    def _sweep(self) -> bool:
        return self._local._sweep()

    def _breakers(self) -> dict[str, bool]:
        return {node.link.name: node.breaker.get().is_open for node in self._topology.nodes()}

    def _check(self, limit: Limit, runtime: Runtime) -> None:
        if not limit.name:
            raise ValueError("ratelimit: a limiter on Redis needs a name=, under which processes share it")
        if limit.rule.algorithm.tag != "tb" and limit.rule.period < SECOND // 1000:
            raise ValueError("ratelimit: a window on Redis must be at least 1 ms long")
        if isinstance(self._topology, GivenClient) and self._topology.blocking != runtime.blocking:
            kind = "sync" if self._topology.blocking else "async"
            raise ValueError(f"ratelimit: a store with a {kind} client serves only {kind} limiters")

    def _decide(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        if runtime.blocking:
            return self._decide_together(runtime, groups)
        # A group across slots may have something to give back.
        return self._batcher.get().submit(groups, interruptible=not self._topology.sharded)

    def _decide_together(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        if self._topology.sharded:
            return decide_across_slots(groups, partial(self._decide_by_slot, runtime))
        if len(groups) == 1 or sum([len(group.charges) for group in groups]) <= MAX_BATCH:
            return self._run_scripts(runtime, [(0, groups)])
        return self._run_scripts(runtime, [(0, load) for load in _loads(groups)])

    async def _decide_by_slot(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        """Each group lies within one slot."""
        by_slot: dict[int, list[int]] = {}
        for index, group in enumerate(groups):
            by_slot.setdefault(slot_of_group(group), []).append(index)
        loads = [(slot, load) for slot, own in by_slot.items() for load in _loads(groups[i] for i in own)]
        outcomes = dict(zip(chain(*by_slot.values()), await self._run_scripts(runtime, loads), strict=True))
        return [outcomes[index] for index in range(len(groups))]

    async def _run_scripts(
        self, runtime: Runtime, loads: Sequence[tuple[int, Sequence[Group]]], patient: bool = False
    ) -> list[Outcome]:
        """One script call for each (slot, groups)."""
        if len(self._local):  # Once Redis is back, no call reaches the keys that an outage has left.
            self._sweep()
        test_time = self._test_time()
        calls = [(slot, script.call(groups, self._keyspace, test_time)) for slot, groups in loads]
        outcomes: list[Outcome] = []
        replies = await self._router.send(runtime, calls, patient=patient)
        for (slot, groups), reply in zip(loads, replies, strict=True):
            if not isinstance(reply, StoreError):
                outcomes += script.outcomes(groups, reply, self._fall_back)
            elif isinstance(reply.__cause__, redis.exceptions.TryAgainError) and not patient:
                # A migration has parted the keys of this call, but seldom those of any one group.
                outcomes += await self._run_scripts(runtime, [(slot, [one]) for one in groups], patient=True)
            else:
                outcomes += [self._fall_back(group, reply) for group in groups]
        return outcomes

    def _fall_back(self, group: Group, error: StoreError) -> Outcome:
        self._report(error)
        return self._local._fall_back(group, error)

    async def _reset(self, runtime: Runtime, limit: Limit, key: str | None) -> StoreError | None:
        if limit.local:
            await self._local._reset(runtime, limit.local, key)
        try:
            if key is None:
                await self._forget_all(runtime, limit)
            else:
                await self._forget(runtime, limit, [self._keyspace.counter(limit, key)])
        except StoreError as error:
            self._report(error)
            return error
        return None

    async def _forget(self, runtime: Runtime, limit: Limit, names: Sequence[bytes]) -> None:
        if limit.holds:  # What reservations hold stays theirs.
            groups = [Group([Charge(limit, key_of_stored(name), 0, UNBLOCK)]) for name in names]
            for outcome in await self._decide_together(runtime, groups) if groups else ():
                if outcome.error:
                    raise outcome.error
            return
        by_slot: dict[int, list[bytes]] = {}
        for name in names:
            by_slot.setdefault(slot_of_stored(name) if self._topology.sharded else 0, []).append(name)
        commands = [(slot, (b"UNLINK", *own)) for slot, own in by_slot.items()]
        for reply in await self._router.send(runtime, commands):
            if isinstance(reply, StoreError):
                raise reply

    async def _forget_all(self, runtime: Runtime, limit: Limit) -> None:
        errors = []
        for node in await self._topology.primaries(runtime):
            try:
                await self._forget_on(runtime, node, limit)
            except StoreError as error:  # One dead primary is no reason to spare the others.
                errors.append(error)
        if errors:
            raise errors[0]

    async def _forget_on(self, runtime: Runtime, node: Node, limit: Limit) -> None:
        """A few keys at a time, so that Redis is never held for long."""
        cursor, pattern = None, self._keyspace.pattern(limit)
        while cursor != 0:
            command = b"SCAN", cursor or 0, b"MATCH", pattern, b"COUNT", _SCAN_STEP
            (reply,) = await node.exchange(runtime, [command])
            if isinstance(reply, redis.ResponseError) and reply.status_code in _NO_SUCH_COMMAND:
                raise ResetAllUnsupportedError(f"reset_all needs SCAN: {reply}") from reply
            if isinstance(reply, Exception):
                raise reply if isinstance(reply, StoreError) else node.link.failure(reply)
            cursor = int(reply[0])
            await self._forget(runtime, limit, reply[1])


def _loads(groups: Iterable[Group]) -> Iterator[list[Group]]:
    """The groups in order, in runs that are small enough for one script call."""
    load: list[Group] = []
    size = 0
    for group in groups:
        if size + len(group.charges) > MAX_BATCH:
            yield load
            load, size = [], 0
        load.append(group)
        size += len(group.charges)
    yield load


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
