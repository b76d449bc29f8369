"""The store that counts in this process's memory."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from typing import Final, NamedTuple, NoReturn

from ratelimit._base import BadValueError, ManualClock, StoreError
from ratelimit._core import (
    BLOCK,
    FORCE,
    LATEST,
    LOOK,
    MAX_CHARGES,
    REQUIRED,
    SLIDING_LOG,
    TAKE,
    Charge,
    Group,
    Limit,
    Mode,
    Outcome,
    RecordOp,
    RecordRequest,
    Result,
    Verdict,
    admits,
    check_key,
    cost_of,
    never,
    whole,
)
from ratelimit._runtime import Runtime, fork_safe_lock
from ratelimit._stores.fail_policy import fall_back
from ratelimit._stores.memory.groups import Record, decide_group, decide_with_record
from ratelimit._stores.memory.table import Table
from ratelimit._stores.overrides import Overrides
from ratelimit._stores.store import Store

MAX_HELD: Final = 1_000_000
"""Open reservations and the keys on which they hold units. These are never evicted, so more are refused."""


class _Ledger(NamedTuple):
    """What a store keeps beside its counters."""

    blocks: Table
    answers: Table
    held: Table


class MemoryStore(Store):
    """Counts in this process. Thread-safe and bounded; `len(store)` is the number of keys held.

    Keys that have fully recovered are dropped during later calls. At `max_keys`, a new key replaces
    one of the least recently used, and a denied call counts as a use.
    """

    def __init__(self, *, max_keys: int = 1_000_000, clock: ManualClock | None = None) -> None:
        if clock is not None and not isinstance(clock, ManualClock):
            raise BadValueError(f"clock must be a ManualClock, not {clock!r}")
        self._max_keys = whole(max_keys, "max_keys")
        self._table = Table(self._max_keys)
        self._nanoseconds: Callable[[], int] = time.time_ns if clock is None else clock._nanoseconds
        self._lock = fork_safe_lock()  # Only its owner can release it, which `_decider` relies on.
        self._overrides = Overrides(self._nanoseconds)
        self._blocked_until = 0
        """From then on no key is blocked, so no call need look."""

    @cached_property
    def _ledger(self) -> _Ledger:
        return _Ledger(Table(self._max_keys), Table(self._max_keys), Table(MAX_HELD + MAX_CHARGES + 1))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "ratelimit: a limiter or store in memory cannot be pickled, because each copy would count alone; "
            "to share a limit between processes, use store=RedisStore(URL), or a server"
        )

    def __len__(self) -> int:
        return self._table.size

    def __bool__(self) -> bool:
        return True

    def _step(self, now: int, charge: Charge, n: int, mode: Mode) -> Verdict:
        """Apply one charge, with that n and mode. The caller holds the lock."""
        if mode < BLOCK and now >= self._blocked_until:
            return self._count(charge.limit, charge.key, n, mode, charge.at, now)
        limit, blocks = charge.limit, self._ledger.blocks
        slot = limit.key_prefix + charge.key
        until = int.from_bytes(blocks.pop(slot) or b"")
        if mode >= BLOCK:
            until = max(until, now + n) if mode is BLOCK else 0
        if until > now:
            blocks.put(slot, until.to_bytes(8), now)
            self._blocked_until = max(self._blocked_until, until)
        if mode >= BLOCK:
            _, capacity, left, _, reset, _ = self._count(limit, charge.key, 0, LOOK, charge.at, now)
            return until <= now, capacity, left, max(until - now, 0), reset, None
        verdict = self._count(
            limit, charge.key, n, LOOK if until > now and mode is TAKE else mode, charge.at, now
        )
        allowed, capacity, left, wait, reset, _ = verdict
        if until <= now or mode > FORCE or not (allowed or wait):
            return verdict
        wait = max(wait, until - now)
        return (
            False,
            capacity,
            min(left, 0),
            wait,
            now + wait if limit.rule.algorithm is SLIDING_LOG else reset,
            None,
        )

    def _count(self, limit: Limit, key: str, n: int, mode: Mode, at: int, now: int) -> Verdict:
        table, rule = self._ledger.held if limit.is_concurrency else self._table, limit.rule
        if now >= table.sweep_due:
            table.sweep(now)
        slot = limit.key_prefix + key
        shard = table.shards[hash(slot) & table.mask]
        old = shard.pop(slot, None)
        possible = n <= rule.capacity or mode > TAKE
        verdict, new = (
            rule.algorithm.step(rule, old, now, n, mode, at) if possible else (never(rule.capacity), None)
        )
        if old is not None:
            shard[slot] = new or old
        elif new is not None and verdict[2] < rule.capacity:
            table.make_room(shard, now)
            shard[slot] = new
        return verdict

    def _decider(self, limit: Limit) -> Callable[[str, int, Mode], Result]:
        """A shortcut for the library's groups of one charge, where each call frame and object would show.

        Only a server blocks keys, and it has its store to itself.
        """
        table, nanoseconds, new_object = self._table, self._nanoseconds, object.__new__
        acquire, release = self._lock.acquire, self._lock.release
        space, rule, shards, mask = limit.key_prefix, limit.rule, table.shards, table.mask
        capacity, step = rule.capacity, rule.algorithm.step

        def decide(key: str, n: int, mode: Mode) -> Result:
            result = new_object(Result)
            try:  # `with` costs twice as much. An interrupt just after `acquire` still releases.
                acquire()
                now = nanoseconds() // 1000
                plain = type(key) is str and key and type(n) is int and 0 < n <= capacity
                if plain and now < table.sweep_due:
                    slot = space + key
                    shard = shards[hash(slot) & mask]
                    if old := shard.pop(slot, None):  # A key that is held has passed `check_key` before.
                        result._verdict, new = step(rule, old, now, n, mode, LATEST)
                        shard[slot] = new or old
                        return result
                result._verdict = self._count(limit, check_key(key), cost_of(n), mode, LATEST, now)
                return result
            finally:
                release()

        return decide

    def _decide_now(self, groups: Sequence[Group]) -> list[Outcome]:
        outcomes = []
        with self._lock:
            now = self._nanoseconds() // 1000
            for group in groups:
                if group.record:
                    outcomes.append(self._decide_with_record(group, group.record, now))
                elif len(charges := group.charges) == 1 and not (charge := charges[0]).count_if_denied:
                    if (mode := charge.mode) < BLOCK and now >= self._blocked_until:
                        verdict = self._count(charge.limit, charge.key, charge.n, mode, charge.at, now)
                    else:
                        verdict = self._step(now, charge, charge.n, mode)
                    admitted = verdict[0] if charge.vote is REQUIRED else admits(charges, [verdict])
                    outcomes.append(Outcome(admitted, [verdict], now))
                else:
                    outcomes.append(decide_group(charges, partial(self._step, now), now))
        return outcomes

    def _decide_with_record(self, group: Group, request: RecordRequest, now: int) -> Outcome:
        _, answers, held = self._ledger
        record = Record.read(held.pop(request.name) or answers.pop(request.name), now)
        if record is None and request.ttl and request.op is RecordOp.ISSUE and held.size >= MAX_HELD:
            return self._fall_back(group, StoreError("too many reservations are open"))
        outcome, record = decide_with_record(group.charges, request, record, partial(self._step, now), now)
        if record and max(record.open_until, record.remembered_until) > now:
            (held if record.open_until > now else answers).put(request.name, record.packed(), now)
        return outcome

    def _fall_back(self, group: Group, error: StoreError) -> Outcome:
        return fall_back(group, error, self._decide_now)

    async def _decide(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        return self._decide_now(groups)

    def _tables(self) -> list[Table]:
        """The counters first, and then the blocks."""
        return [self._table, *vars(self).get("_ledger", ())]

    async def _reset(self, runtime: Runtime, limit: Limit, key: str | None) -> None:
        tables = self._tables()[:2]
        if key is not None:
            with self._lock:
                for table in tables:
                    table.pop(limit.key_prefix + key)
            return
        shards = chain.from_iterable(table.discard_under(limit.key_prefix) for table in tables)
        while True:
            with self._lock:
                seen = next(shards, None)
            if seen is None:
                return
            if seen > 256:
                await runtime.sleep(0)

    def _occupancy(self) -> tuple[int, int]:
        return sum(table.size for table in self._tables()), sum(table.evictions for table in self._tables())

    def _sweep(self) -> bool:
        """Drop some of what has expired even though no call has come. Returns whether more is due."""
        with self._lock:
            now = self._nanoseconds() // 1000
            for table in self._tables():
                table.sweep(now)
            return any(table.sweep_due <= now for table in self._tables())


def decide_across(stores: Sequence[MemoryStore], charges: Sequence[Charge]) -> Outcome:
    """Decide a group whose charges each have their own store."""
    store_of = {id(charge): store for charge, store in zip(charges, stores, strict=True)}

    def step(charge: Charge, n: int, mode: Mode) -> Verdict:
        store = store_of[id(charge)]
        return store._step(times[store], charge, n, mode)

    with ExitStack() as locks:
        times = {}
        # One order for everyone, so nobody deadlocks.
        for store in sorted(set(stores), key=lambda store: id(store._lock)):
            locks.enter_context(store._lock)
            times[store] = store._nanoseconds() // 1000
        return decide_group(
            charges, step, times[stores[0]], lambda one: (store_of[id(one)], one.limit.key_prefix, one.key)
        )
