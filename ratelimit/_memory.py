"""The store that counts in this process's memory."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ratelimit._algorithms.step import FORCE, LATEST, LOOK, TAKE, Mode
from ratelimit._charges import REQUIRED, Charge, Group, Limit, Outcome, admits
from ratelimit._clock import ManualClock
from ratelimit._keys import check_key, cost_of
from ratelimit._local import fork_safe_lock
from ratelimit._result import Result, Verdict, never
from ratelimit._rule import whole
from ratelimit._runtime import Runtime
from ratelimit._store import Store
from ratelimit._table import Table


class MemoryStore(Store):
    """Counts in this process. Thread-safe and bounded; `len(store)` is the number of keys held.

    Keys that have fully recovered are dropped during later calls. At `max_keys`, a new key replaces
    one of the least recently used, and a denied call counts as a use.
    """

    def __init__(self, *, max_keys: int = 1_000_000, clock: ManualClock | None = None) -> None:
        if clock is not None and not isinstance(clock, ManualClock):
            raise ValueError(f"ratelimit: clock must be a ManualClock, not {clock!r}")
        self._table = Table(whole(max_keys, "max_keys"))
        self._nanoseconds: Callable[[], int] = time.time_ns if clock is None else clock._nanoseconds
        self._lock = fork_safe_lock()  # Only its owner can release it, which `_decider` relies on.

    def __len__(self) -> int:
        return self._table.size

    def __bool__(self) -> bool:
        return True

    def _step(self, limit: Limit, key: str, n: int, mode: Mode, at: int, now: int) -> Verdict:
        """Apply one charge. The caller holds the lock."""
        table, rule = self._table, limit.rule
        if now >= table.sweep_due:
            table.sweep(now)
        slot = limit.space + key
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
        """A shortcut for a group of one charge, where each call frame and object would show."""
        table, nanoseconds, new_object = self._table, self._nanoseconds, object.__new__
        acquire, release = self._lock.acquire, self._lock.release
        space, rule, shards, mask = limit.space, limit.rule, table.shards, table.mask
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
                result._verdict = self._step(limit, check_key(key), cost_of(n), mode, LATEST, now)
                return result
            finally:
                release()

        return decide

    def _decide_now(self, groups: Sequence[Group]) -> list[Outcome]:
        outcomes = []
        with self._lock:
            now = self._nanoseconds() // 1000
            for group in groups:
                if len(charges := group.charges) == 1 and not charges[0].spills:
                    charge = charges[0]
                    verdict = self._step(charge.limit, charge.key, charge.n, charge.mode, charge.at, now)
                    admitted = verdict[0] if charge.vote is REQUIRED else admits(charges, [verdict])
                    outcomes.append(Outcome(admitted, [verdict], now))
                else:
                    outcomes.append(_decide_group(charges, [(self, now)] * len(charges)))
        return outcomes

    async def _decide(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        return self._decide_now(groups)

    async def _reset(self, runtime: Runtime, limit: Limit, key: str | None) -> None:
        if key is not None:
            with self._lock:
                self._table.discard(limit.space + key)
            return
        shards = self._table.discard_under(limit.space)
        while True:
            with self._lock:
                seen = next(shards, None)
            if seen is None:
                return
            if seen > 256:
                await runtime.sleep(0)

    def _occupancy(self) -> tuple[int, int]:
        return self._table.size, self._table.evictions

    def _sweep(self) -> None:
        """Drop recovered keys even though no call has come."""
        with self._lock:
            self._table.sweep(self._nanoseconds() // 1000)


def decide_across(stores: Sequence[MemoryStore], charges: Sequence[Charge]) -> Outcome:
    """Decide a group whose charges each have their own store."""
    with ExitStack() as locks:
        times = {}
        for store in sorted(
            set(stores), key=lambda store: id(store._lock)
        ):  # One order for everyone, so nobody deadlocks.
            locks.enter_context(store._lock)
            times[store] = store._nanoseconds() // 1000
        return _decide_group(charges, [(store, times[store]) for store in stores])


def _decide_group(charges: Sequence[Charge], places: Sequence[tuple[MemoryStore, int]]) -> Outcome:
    """The twin of `decide_group` in decide.lua. Each charge comes with its store and that store's time."""

    def step(index: int, n: int, mode: Mode) -> Verdict:
        charge, (store, now) = charges[index], places[index]
        return store._step(charge.limit, charge.key, n, mode, charge.at, now)

    landed = {i: step(i, charge.n, charge.mode) for i, charge in enumerate(charges) if charge.mode > TAKE}
    claimed: dict[tuple[MemoryStore, str], int] = {}
    verdicts = []
    for index, charge in enumerate(charges):
        if (verdict := landed.get(index)) is None:
            slot = places[index][0], charge.limit.space + charge.key
            claimed[slot] = claimed.get(slot, 0) + charge.n
            verdict = step(index, claimed[slot], LOOK)
        verdicts.append(verdict)
    admitted = admits(charges, verdicts)
    for index, charge in enumerate(charges):
        if charge.mode is TAKE and (admitted if (fits := verdicts[index][0]) else charge.spills):
            # A spill alone may fit where the charges before it on its key would not have let it.
            verdicts[index] = (fits, *step(index, charge.n, TAKE if fits else FORCE)[1:])
    return Outcome(admitted, verdicts, places[0][1])
