"""Counts in this process's memory."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain, product
from typing import Final, NamedTuple, NoReturn

from ratelimit._base import OverloadedError, StoreError
from ratelimit._core import (
    BLOCK,
    FORCE,
    LATEST,
    LOOK,
    LOWER,
    MAX_CHARGES,
    REQUIRED,
    RESET_TAGS,
    SLIDING_LOG,
    TAKE,
    UNBLOCK,
    BareVerdict,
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
    named,
    never,
    whole,
)
from ratelimit._runtime import Runtime, fork_safe_lock
from ratelimit._stores.backend import Backend, Shortcut
from ratelimit._stores.fail_policy import fall_back, refusal
from ratelimit._stores.history import History
from ratelimit._stores.memory.groups import Record, Step, decide_group, decide_with_record
from ratelimit._stores.memory.lines import Turn
from ratelimit._stores.memory.table import Table
from ratelimit._stores.overrides import Overrides

MAX_HELD: Final = 1_000_000
"""Open reservations and the keys on which they hold units. These are never evicted, so more are refused."""


class _Ledger(NamedTuple):
    """What a store keeps beside its counters."""

    blocks: Table
    answers: Table
    held: Table
    lines: Table


class MemoryBackend(Backend):
    def __init__(self, max_keys: int, nanoseconds: Callable[[], int] = time.time_ns) -> None:
        self._max_keys = whole(max_keys, "max_keys")
        self.counters = Table(self._max_keys)
        self.nanoseconds = nanoseconds
        self.lock = fork_safe_lock()  # Only its owner can release it, which `shortcut` relies on.
        self.overrides = Overrides(nanoseconds)
        self.history = History(self.overrides.now)
        self._blocked_until = 0
        """From then on no key is blocked, so no call need look."""

    @cached_property
    def _ledger(self) -> _Ledger:
        most = self._max_keys
        return _Ledger(Table(most), Table(most), Table(MAX_HELD + MAX_CHARGES + 1), Table(most))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "ratelimit: a limiter or store in memory cannot be pickled, because each copy would count alone; "
            "to share a limit between processes, use store=RedisStore(URL), or a server"
        )

    def step(self, now: int, charge: Charge, n: int, mode: Mode) -> Verdict:
        """Apply one charge, with that n and mode. The caller holds the lock."""
        limit, key = charge.limit, charge.key
        if mode is LOWER:
            n = max(named(self._count(limit, key, 0, LOOK, charge.at, now)).left - n, 0)
            mode = FORCE if n else LOOK
        if (now >= self._blocked_until and not mode.is_about_block) or not limit.block_prefix:
            return named(self._count(limit, key, n, mode, charge.at, now))
        blocked_for = self._block(now, charge, mode)
        if mode.is_about_block:
            _, capacity, left, _, reset, _, _ = self._count(limit, key, 0, LOOK, charge.at, now)
            return Verdict(
                not blocked_for, capacity, left, blocked_for, reset, "blocked" if blocked_for else None
            )
        verdict = named(
            self._count(limit, key, n, LOOK if blocked_for and mode is TAKE else mode, charge.at, now)
        )
        if not blocked_for or mode.gives_back or verdict.reason == "never":
            return verdict
        wait = max(verdict.wait, blocked_for)
        reset = now + wait if limit.rule.algorithm is SLIDING_LOG else verdict.reset
        return Verdict(False, verdict.limit, min(verdict.left, 0), wait, reset, "blocked")

    def _block(self, now: int, charge: Charge, mode: Mode) -> int:
        """Returns for how long the key is blocked, after any change that the mode asks for."""
        blocks, slot = self._ledger.blocks, charge.limit.block_prefix + charge.key
        until = int.from_bytes(blocks.pop(slot) or b"")
        if mode is BLOCK:
            until = max(until, now + charge.block_for)
        if until <= now or mode is UNBLOCK:
            return 0
        blocks.put(slot, until.to_bytes(8), now)
        self._blocked_until = max(self._blocked_until, until)
        return until - now

    def _count(self, limit: Limit, key: str, n: int, mode: Mode, at: int, now: int) -> BareVerdict:
        table, rule = self._ledger.held if limit.is_concurrency else self.counters, limit.rule
        if now >= table.sweep_due:
            self._sweep(now)
        slot = limit.key_prefix + key
        shard = table.shards[hash(slot) & table.mask]
        if limit.former and slot not in shard:
            self._take_over(limit, limit.former, key, now)
        old = shard.pop(slot, None)
        possible = n <= rule.capacity or not mode.asks
        verdict, new = (
            rule.algorithm.step(rule, old, now, n, mode, at) if possible else (never(rule.capacity), None)
        )
        if old is not None:
            shard[slot] = new or old
        elif new is not None:
            _, capacity, left, _, _, _, _ = verdict
            if left < capacity:
                table.rules[limit.key_prefix] = rule
                table.put(slot, new, now)
        return verdict

    def _take_over(self, limit: Limit, former: Limit, key: str, now: int) -> None:
        if state := self.counters.pop(former.key_prefix + key):
            (_, capacity, left, _, _, _, _), _ = former.rule.algorithm.step(
                former.rule, state, now, 0, LOOK, LATEST
            )
            self._count(limit, key, capacity - left, FORCE, 0, now)

    def shortcut(self, limit: Limit) -> Shortcut:
        """A take in process lasts about a microsecond, in which each call frame and object would show."""
        table, nanoseconds, new_object = self.counters, self.nanoseconds, object.__new__
        acquire, release = self.lock.acquire, self.lock.release
        prefix, rule, shards, mask = limit.key_prefix, limit.rule, table.shards, table.mask
        capacity, step, names = rule.capacity, rule.algorithm.step, (limit.name,)

        def decide(key: str, n: int, mode: Mode) -> Result:
            result = new_object(Result)
            result._names = names
            try:  # `with` costs twice as much. An interrupt just after `acquire` still releases.
                acquire()
                now = nanoseconds() // 1000
                if now < self._blocked_until:
                    charge = Charge(limit, check_key(key), cost_of(n), mode)
                    result._verdict = self.step(now, charge, charge.n, mode)
                    return result
                if (
                    type(key) is str
                    and key
                    and type(n) is int
                    and 0 < n <= capacity
                    and now < table.sweep_due
                ):
                    slot = prefix + key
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

    def decide_now(self, groups: Sequence[Group]) -> list[Outcome]:
        outcomes = []
        with self.lock:
            now = self.nanoseconds() // 1000
            for group in groups:
                if (
                    group.record
                    or group.ticket
                    or len(charges := group.charges) != 1
                    or (charge := charges[0]).count_if_denied
                ):
                    outcomes.append(self._decide_group(group, now))
                else:
                    verdict = self.step(now, charge, charge.n, charge.mode)
                    admitted = verdict.allowed if charge.vote is REQUIRED else admits(charges, [verdict])
                    outcomes.append(Outcome(admitted, [verdict], now))
        return outcomes

    def _decide_group(self, group: Group, now: int) -> Outcome:
        step: Step = partial(self.step, now)
        if turn := group.ticket and Turn(self._ledger.lines, group.ticket, group.charges, step, now):
            step = turn.step
        if group.record:
            outcome = self._decide_with_record(group, group.record, step, now)
        else:
            outcome = decide_group(group.charges, step, now)
        if turn:
            turn.finish()
        return outcome

    def _decide_with_record(self, group: Group, request: RecordRequest, step: Step, now: int) -> Outcome:
        _, answers, held, _ = self._ledger
        if now >= min(answers.sweep_due, held.sweep_due):
            self._sweep(now)
        record = Record.read(held.pop(request.name) or answers.pop(request.name), now)
        if record is None and request.ttl and request.op is RecordOp.ISSUE and held.size >= MAX_HELD:
            return refusal(group, OverloadedError("too many reservations are open"))
        outcome, record = decide_with_record(group.charges, request, record, step, now)
        if record and max(record.open_until, record.remembered_until) > now:
            (held if record.open_until > now else answers).put(request.name, record.packed(), now)
        return outcome

    def fall_back(self, group: Group, error: StoreError) -> Outcome:
        return fall_back(group, error, self.decide_now)

    async def decide(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        return self.decide_now(groups)

    def _tables(self) -> list[Table]:
        """The counters first, and then the blocks."""
        return [self.counters, *vars(self).get("_ledger", ())]

    async def reset(self, runtime: Runtime, limit: Limit, key: str | None) -> None:
        tables = self._tables()[:2]
        if key is not None:
            with self.lock:
                for table, tag in product(tables, RESET_TAGS):
                    table.pop(f"{limit.stem}:{tag}:{key}")
            return
        shards = chain.from_iterable(table.discard_under(f"{limit.stem}:") for table in tables)
        while True:
            with self.lock:
                seen = next(shards, None)
            if seen is None:
                return
            if seen > 256:
                await runtime.sleep(0)

    def occupancy(self) -> tuple[int, int]:
        return sum(table.size for table in self._tables()), sum(table.evictions for table in self._tables())

    def sweep(self) -> bool:
        with self.lock:
            return self._sweep(self.nanoseconds() // 1000)

    def _sweep(self, now: int) -> bool:
        return any([table.sweep(now) for table in self._tables()])  # noqa: C419 - each must be swept.
