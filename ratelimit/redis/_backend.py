"""Counts in Redis."""

import time
from collections.abc import Awaitable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Final

import redis

from ratelimit._base import (
    SECOND,
    BadValueError,
    Duration,
    ManualClock,
    ResetAllUnsupportedError,
    StoreError,
    nanoseconds_of,
    positive_microseconds,
)
from ratelimit._core import BUCKET, UNBLOCK, Charge, Group, Limit, Outcome
from ratelimit._runtime import ASYNCIO, BLOCKING, PerLoop, Runtime
from ratelimit._stores import MAX_BATCH, Backend, DenialCache, ErrorHandler, MemoryBackend, Queue, Reporter
from ratelimit.redis import _script as script
from ratelimit.redis._cross_slot import decide_across_slots
from ratelimit.redis._eviction import eviction_warning
from ratelimit.redis._history import SharedHistory
from ratelimit.redis._keyspace import Keyspace, key_of_group, key_of_stored
from ratelimit.redis._overrides import SharedOverrides
from ratelimit.redis._transport import (
    Client,
    Cluster,
    Command,
    GivenClient,
    Node,
    Router,
    Sentinel,
    SocketLink,
    Standalone,
    Topology,
    error_code,
    parse_location,
    slot_of,
)

_SCAN_STEP: Final = 500
_NO_SUCH_COMMAND: Final = ("NOPERM", None)


class RedisBackend(Backend):
    def __init__(
        self,
        redis: str | Client,
        prefix: str,
        timeout: Duration,
        on_error: ErrorHandler | None,
        max_keys: int,
    ) -> None:
        self._keyspace = Keyspace(prefix)
        seconds = positive_microseconds(timeout, "timeout") / SECOND
        self._topology = _topology_of(redis, self._keyspace, seconds)
        self._router = Router(self._topology, seconds)
        # Two batches of groups across slots would race each other.
        self.batches_in_flight = 1 if self._topology.sharded else 2
        self._report = Reporter(on_error)
        self.fallback = MemoryBackend(max_keys)
        self.queue: PerLoop[Queue] = PerLoop(lambda: Queue(self))
        self.clock: ManualClock | None = None  # Only tests take the time away from Redis.
        self.overrides = SharedOverrides(self._router, self._keyspace, self._test_time)
        background = BLOCKING if self.serves(BLOCKING) else ASYNCIO
        self.history = SharedHistory(self.overrides.now, self._router, self._keyspace, background)

    def _test_time(self) -> int:
        return nanoseconds_of(self.clock)() // 1000 if self.clock else 0

    async def close(self, runtime: Runtime) -> None:
        await self._topology.close(runtime)

    async def reachable(self, runtime: Runtime) -> bool:
        try:
            nodes = await self._topology.primaries(runtime)
        except StoreError:
            return False
        return all(await runtime.gather([node.is_healthy(runtime) for node in nodes]))

    async def warning(self, runtime: Runtime) -> str | None:
        return await eviction_warning(runtime, self._topology)

    def report(self, error: StoreError) -> None:
        self._report(error)

    def occupancy(self) -> tuple[int, int]:
        return self.fallback.occupancy()

    def sweep(self) -> bool:
        return self.fallback.sweep()

    def breakers(self) -> dict[str, bool]:
        return {node.link.name: node.breaker.get().is_open for node in self._topology.nodes()}

    def serves(self, runtime: Runtime) -> bool:
        return not isinstance(self._topology, GivenClient) or self._topology.blocking == runtime.blocking

    def check(self, limit: Limit, runtime: Runtime) -> None:
        if not limit.name:
            raise BadValueError("a limiter on Redis needs a name=, under which processes share it")
        if limit.rule.algorithm is not BUCKET and 0 < limit.rule.period < SECOND // 1000:
            raise BadValueError("a window on Redis must be at least 1 ms long")
        if not self.serves(runtime):
            kind = "async" if runtime.blocking else "sync"
            raise BadValueError(f"a store whose client is {kind} serves only {kind} limiters")

    def decide(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        return self.decide_together(runtime, groups) if runtime.blocking else self.queue.get().decide(groups)

    def decide_together(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        if self.denials and not runtime.blocking:
            return self.denials.decide(groups, partial(self._ask_redis, runtime))
        return self._ask_redis(runtime, groups)

    def remember_denials(self, most_charges: int) -> None:
        self.denials = DenialCache(most_charges, lambda: self._test_time() or time.monotonic_ns() // 1000)

    async def send_denied_hits(self, runtime: Runtime) -> None:
        if self.denials:
            await self.denials.catch_up(partial(self._ask_redis, runtime))

    def _ask_redis(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        if self._topology.sharded:
            place_of = self._topology.place_of
            return decide_across_slots(groups, place_of, partial(self._decide_by_slot, runtime))
        return self._run_scripts(runtime, [(0, load) for load in _loads(groups)], mixed=True)

    def _shows_shards(self, error: StoreError) -> bool:
        """Whether Redis refused keys of several slots, and so ran nothing. From then on it gets none."""
        if crossed := isinstance(error.__cause__, redis.exceptions.ClusterCrossSlotError):
            self._topology.sharded, self.batches_in_flight = True, 1
        return crossed

    async def _decide_by_slot(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        """Each group lies within one slot."""
        places = self._by_place(map(key_of_group, groups))
        loads = [(slot, load) for slot, own in places for load in _loads([groups[i] for i in own])]
        order = chain.from_iterable([own for _, own in places])
        outcomes = dict(zip(order, await self._run_scripts(runtime, loads), strict=True))
        return [outcomes[index] for index in range(len(groups))]

    def _by_place(self, keys: Iterable[str]) -> list[tuple[int, list[int]]]:
        """The slot and the indexes of each set of keys that one command may name."""
        places: dict[Hashable, tuple[int, list[int]]] = {}
        for index, key in enumerate(keys):
            if (place := self._topology.place_of(key)) not in places:
                places[place] = slot_of(key), []
            places[place][1].append(index)
        return list(places.values())

    async def _run_scripts(
        self,
        runtime: Runtime,
        loads: Sequence[tuple[int, Sequence[Group]]],
        *,
        patient: bool = False,
        mixed: bool = False,
    ) -> list[Outcome]:
        """One script call for each (slot, groups). If `mixed`, their keys may lie in any slots."""
        if (
            self.fallback.counters.size
        ):  # Once Redis is back, no call reaches the keys that an outage has left.
            self.sweep()
        test_time = self._test_time()
        calls = [(slot, script.call(groups, self._keyspace, test_time)) for slot, groups in loads]
        outcomes: list[Outcome] = []
        replies = await self._router.send(runtime, calls, patient=patient)
        for (slot, groups), reply in zip(loads, replies, strict=True):
            if not isinstance(reply, StoreError):
                outcomes += script.outcomes(groups, reply, self.fall_back)
            elif mixed and self._shows_shards(reply):
                outcomes += await self._ask_redis(runtime, groups)
            elif isinstance(reply.__cause__, redis.exceptions.TryAgainError) and not patient:
                # A migration has parted the keys of this call, but seldom those of any one group.
                outcomes += await self._run_scripts(runtime, [(slot, [one]) for one in groups], patient=True)
            else:
                outcomes += [self.fall_back(group, reply) for group in groups]
        return outcomes

    def fall_back(self, group: Group, error: StoreError) -> Outcome:
        self._report(error)
        return self.fallback.fall_back(group, error)

    async def reset(self, runtime: Runtime, limit: Limit, key: str | None) -> None:
        if limit.fallback:
            await self.fallback.reset(runtime, limit.fallback, key)
        try:
            if key is None:
                await self._forget_all(runtime, limit)
            else:
                await self._forget(runtime, limit, [self._keyspace.counter(limit, key)])
        except StoreError as error:
            self._report(error)
            raise
        finally:
            if self.denials:
                self.denials.note_reset(limit, key)

    async def _forget(self, runtime: Runtime, limit: Limit, names: Sequence[bytes]) -> None:
        if limit.is_concurrency:  # What reservations hold stays theirs.
            groups = [Group([Charge(limit, key_of_stored(name), 0, UNBLOCK)]) for name in names]
            for outcome in await self.decide_together(runtime, groups) if groups else ():
                if outcome.error:
                    raise outcome.error
            return
        mixed = not self._topology.sharded and len(names) > 1
        places = [(0, range(len(names)))] if mixed else self._by_place(map(key_of_stored, names))
        commands = [(slot, (b"UNLINK", *(names[index] for index in own))) for slot, own in places]
        for reply in await self._router.send(runtime, commands):
            if isinstance(reply, StoreError):
                if not (mixed and self._shows_shards(reply)):
                    raise reply
                await self._forget(runtime, limit, names)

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
            if isinstance(reply, redis.ResponseError) and error_code(reply) in _NO_SUCH_COMMAND:
                raise ResetAllUnsupportedError(f"reset_all needs SCAN: {reply}") from reply
            if isinstance(reply, Exception):
                raise reply if isinstance(reply, StoreError) else node.link.failure(reply)
            if len(reply) != 2:  # Envoy joins replies of several shards, and may miss one for another.
                raise ResetAllUnsupportedError("reset_all needs a SCAN that walks every shard of the proxy")
            cursor = int(reply[0])
            await self._forget(runtime, limit, reply[1])


def _loads(groups: Sequence[Group]) -> list[Sequence[Group]]:
    """The groups in order, in runs that are small enough for one script call."""
    if len(groups) == 1 or sum([len(group.charges) for group in groups]) <= MAX_BATCH:
        return [groups]
    return _loads(groups[: len(groups) // 2]) + _loads(groups[len(groups) // 2 :])


def _topology_of(target: str | Client, keyspace: Keyspace, timeout: float) -> Topology:
    def probe(key: str) -> Command:
        return script.probe(keyspace.probe(key))

    if isinstance(target, Client):
        return GivenClient(target, probe, timeout)
    if not isinstance(target, str):
        kind = type(target).__name__
        raise BadValueError(f"RedisStore needs a URL or a redis-py client, not {kind}")
    location = parse_location(target)
    topology: Topology
    if location.kind == "standalone":
        topology = Standalone(SocketLink(location.addresses[0], location.settings, timeout), probe)
    else:
        topology = (Cluster if location.kind == "cluster" else Sentinel)(location, probe, timeout)
    if location.sharded:  # A proxy has a hash of its own, so two keys of one slot may lie apart.
        topology.sharded, topology.place_of = True, str
    return topology
