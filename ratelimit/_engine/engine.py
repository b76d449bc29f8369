"""A gate is what stands behind a limiter's methods: limits in a store, or a server's."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from ratelimit._base import BadValueError, Duration, quoted
from ratelimit._core import (
    SHARED_KEY,
    Charge,
    Group,
    Limit,
    Mode,
    MultiResult,
    Result,
    Rule,
    Verdict,
    check_group_size,
    check_key,
    cost_of,
    result_of,
    tightest,
)
from ratelimit._engine.waiting import R, wait
from ratelimit._runtime import BLOCKING, Runtime, run_sync
from ratelimit._stores import MemoryStore, Store, decide_across


class Gate(ABC):
    names: Sequence[str]
    """One for each of its limits."""

    @abstractmethod
    async def charge(self, runtime: Runtime, costs: Sequence[tuple[str, int]], mode: Mode) -> list[Verdict]:
        """Look or take, all or nothing, with a caller's unchecked key and n for each limit."""

    @abstractmethod
    async def reset(self, runtime: Runtime, key: str | None) -> None:
        """Forget one key, or all of them for None."""

    @abstractmethod
    def place(self, keys: Sequence[str]) -> Hashable:
        """Equal for all gates in this process that would charge the same counters."""

    async def decide(self, runtime: Runtime, key: str, n: int, mode: Mode) -> Result:
        return result_of(tightest(await self.charge(runtime, [(key, n)] * len(self.names), mode)))

    def decider(self) -> Callable[[str, int, Mode], Result]:
        """`decide` for threads."""
        return lambda key, n, mode: run_sync(self.decide(BLOCKING, key, n, mode))

    async def wait(
        self, runtime: Runtime, key: str, n: int, timeout: Duration | None, cancel: threading.Event | None
    ) -> Result:
        costs = [(check_key(key), n)] * len(self.names)
        return await self.wait_for(runtime, partial(self.decide, runtime, key, n), costs, timeout, cancel)

    async def wait_for(
        self,
        runtime: Runtime,
        ask: Callable[[Mode], Awaitable[R]],
        costs: Sequence[tuple[str, int]],
        timeout: Duration | None,
        cancel: threading.Event | None,
    ) -> R:
        keys, sizes = zip(*costs, strict=True)
        return await wait(runtime, self.place(keys), ask, sizes, timeout, cancel)


class GroupCall(NamedTuple):
    """A key and a cost for each limit of a gate: what `take_all` and its kin act on."""

    runtime: Runtime
    gate: Gate
    costs: Sequence[tuple[str, int]]

    async def decide(self, mode: Mode) -> MultiResult:
        return MultiResult(self.gate.names, await self.gate.charge(self.runtime, self.costs, mode))

    async def wait(self, timeout: Duration | None, cancel: threading.Event | None = None) -> MultiResult:
        return await self.gate.wait_for(self.runtime, self.decide, self.costs, timeout, cancel)


class Member(NamedTuple):
    store: Store
    limit: Limit
    keyed: bool

    def key_for(self, key: str) -> str:
        return key if self.keyed else SHARED_KEY


def check_counters(members: Sequence[Member], keys: Sequence[str]) -> None:
    """Refuse two rules on one counter, where each would expire or spend what the other had counted."""
    rules: dict[Hashable, Rule] = {}
    for member, key in zip(members, keys, strict=True):
        limit = member.limit
        other = rules.setdefault((member.store, limit.key_prefix, member.key_for(key)), limit.rule)
        if other is not limit.rule and _terms(other) != _terms(limit.rule):
            raise BadValueError(
                f"two different limits in this group are named {quoted(limit.name)} in one store, "
                "so they would share one counter; give each its own name="
            )


def _terms(rule: Rule) -> object:
    return rule.capacity, Fraction(rule.period, rule.count), rule.calendar


class StoreGate(Gate):
    """One or more limits, all or nothing: in memory, or together in one other store."""

    def __init__(self, members: Sequence[Member], *, keyed: bool) -> None:
        check_group_size(len(members))
        self.members = members
        self.names = [member.limit.name for member in members]
        stores = [member.store for member in members]
        self._in_memory = [store for store in stores if isinstance(store, MemoryStore)]
        self._one_store = all(store is stores[0] for store in stores)
        if not self._one_store and len(self._in_memory) < len(stores):
            raise BadValueError("limiters in a group must all be in memory, or share one RedisStore")
        alone = len(members) == 1 and self._in_memory and members[0].keyed == keyed
        self._shortcut = self._in_memory[0]._decider(members[0].limit) if alone else None

    async def charge(self, runtime: Runtime, costs: Sequence[tuple[str, int]], mode: Mode) -> list[Verdict]:
        charges = [
            Charge(member.limit, member.key_for(check_key(key)), cost_of(n), mode)
            for member, (key, n) in zip(self.members, costs, strict=True)
        ]
        if not self._one_store:
            return decide_across(self._in_memory, charges).verdicts
        return (await self.members[0].store._decide(runtime, [Group(charges)]))[0].verdicts

    async def decide(self, runtime: Runtime, key: str, n: int, mode: Mode) -> Result:
        if self._shortcut:
            return self._shortcut(key, n, mode)
        if len(self.members) > 1:
            return await super().decide(runtime, key, n, mode)
        store, limit, keyed = self.members[0]
        charge = Charge(limit, check_key(key) if keyed else SHARED_KEY, cost_of(n), mode)
        return result_of((await store._decide(runtime, [Group([charge])]))[0].verdicts[0])

    def decider(self) -> Callable[[str, int, Mode], Result]:
        return self._shortcut or super().decider()

    async def reset(self, runtime: Runtime, key: str | None) -> None:
        for store, limit, keyed in self.members:
            # One key's reset spares a limit that all keys share.
            if keyed or key is None or key is SHARED_KEY:
                await store._reset(runtime, limit, key if keyed else SHARED_KEY)

    def place(self, keys: Sequence[str]) -> Hashable:
        pairs = zip(self.members, keys, strict=True)
        return frozenset(
            (member.store, member.limit.key_prefix, member.key_for(key)) for member, key in pairs
        )
