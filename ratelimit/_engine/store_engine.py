"""The engine over a store."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Final, TypeVar, cast

from ratelimit._base import BadValueError, RateLimitError, StoreError
from ratelimit._core import LOOK, Group, Limit, Mode, Outcome, Result, Verdict, result_of
from ratelimit._engine.calls import BatchItem, CallOptions, Cost, Grant
from ratelimit._engine.engine import Engine
from ratelimit._engine.limiter_config import LimiterConfig
from ratelimit._engine.observers import Observers
from ratelimit._engine.plans import Plan, Planner, plan_batch, verdicts_of
from ratelimit._engine.reservations import plan_renew, plan_reserve, plan_settle
from ratelimit._runtime import Runtime
from ratelimit._stores import Backend, MemoryBackend, Overrides, Shortcut, Store, backend_of, decide_across

T = TypeVar("T")

_OVERRIDE_AGE: Final = 0.5
"""Seconds after which a call first asks the store what has become of the overrides."""

_NO_OVERRIDES: Final = Overrides(time.time_ns)


class StoreEngine(Engine):
    def __init__(
        self,
        store: Store,
        limiters: Mapping[str, LimiterConfig],
        *,
        with_overrides: bool,
        top_keys: bool = False,
    ) -> None:
        """The library's own limiters have their rule in code, and so go without overrides."""
        self._store, self._with_overrides = store, with_overrides
        self.backend = backend_of(store)
        self.suspends = self.backend.queue is not None
        self.planner = Planner(limiters, self.backend.overrides if with_overrides else _NO_OVERRIDES)
        self.history = self.backend.history if top_keys else None
        self.observers = Observers(self.history)
        self.observers.expect(limiters)
        self._overrides_due = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        build = partial(StoreEngine, with_overrides=self._with_overrides, top_keys=self.history is not None)
        return build, (self._store, self.planner.limiters)

    async def catch_up(self, runtime: Runtime) -> None:
        """Keep the overrides fresh with no background task. While the store is away, the known ones stay."""
        if self._with_overrides and (now := time.monotonic()) >= self._overrides_due:
            try:
                await self.planner.overrides.refresh(runtime, _OVERRIDE_AGE / 2)
            except StoreError as error:
                self.backend.report(StoreError(f"cannot follow changes to overrides: {error}"))
            self._overrides_due = now + _OVERRIDE_AGE

    def serves(self, runtime: Runtime) -> bool:
        return self.backend.serves(runtime)

    def _home(self, limit: Limit) -> Backend:
        return self.backend

    async def _run(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        self.observers.conclude(groups, outcomes := await self.backend.decide(runtime, groups))
        if self.history:
            self.history.share_soon()
        return outcomes

    async def carry_out(self, runtime: Runtime, make: Callable[..., Plan[T]], *arguments: object) -> T:
        """Run the plan that `make` gives for this engine's planner and those arguments."""
        await self.catch_up(runtime)
        plan = make(self.planner, *arguments)
        return plan.answer((await self._run(runtime, (plan.group,)))[0])

    async def decide(
        self, runtime: Runtime, name: str, key: str, n: int, mode: Mode, options: CallOptions
    ) -> Result:
        if self._with_overrides:
            await self.catch_up(runtime)
        charge = self.planner.charge(name, key, n, mode, options.tier)
        (outcome,) = await self._run(runtime, (self.planner.decision((charge,), options),))
        return result_of(verdicts_of(outcome)[0], (charge.limit.name,))

    async def decide_all(
        self, runtime: Runtime, costs: Sequence[Cost], mode: Mode, options: CallOptions
    ) -> list[Verdict]:
        await self.catch_up(runtime)
        charges = self.planner.charges(costs, mode, options.tier)
        group = self.planner.decision(charges, options)
        return verdicts_of((await self._run(runtime, (group,)))[0])

    async def batch(self, runtime: Runtime, items: Sequence[BatchItem]) -> list[Result | RateLimitError]:
        await self.catch_up(runtime)
        groups, answers = plan_batch(self.planner, items)
        return [
            result_of(answer, (name,)) if isinstance(answer, Verdict) else cast("RateLimitError", answer)
            for answer, (name, *_) in zip(
                answers(await self._run(runtime, groups) if groups else ()), items, strict=True
            )
        ]

    async def reserve(self, runtime: Runtime, costs: Sequence[Cost], ttl: int, options: CallOptions) -> Grant:
        return await self.carry_out(runtime, plan_reserve, costs, ttl, options)

    async def settle(
        self, runtime: Runtime, reservation: str, costs: Mapping[int, int] | None
    ) -> bool | None:
        with suppress(StoreError):
            return await self.carry_out(runtime, plan_settle, reservation, costs)
        return None

    async def renew(self, runtime: Runtime, reservation: str, ttl: int) -> int | None:
        with suppress(StoreError):
            return await self.carry_out(runtime, plan_renew, reservation, ttl)
        return None

    async def block(self, runtime: Runtime, name: str, key: str, length: int) -> None:
        await self.carry_out(runtime, Planner.block, name, key, length)

    async def lower_remaining(self, runtime: Runtime, name: str, key: str, remaining: int, tier: str) -> int:
        return await self.carry_out(runtime, Planner.lower_remaining, name, key, remaining, tier)

    async def reset(self, runtime: Runtime, name: str, key: str | None) -> None:
        limit = self.planner.limiter(name).limit
        await self._home(limit).reset(runtime, limit, key)

    def counter(self, name: str, key: str, tier: str) -> Hashable:
        limit = self.planner.limiter(name).limit
        return self._home(limit), limit.key_prefix, key, tier

    def limit_of(self, name: str, key: str, tier: str) -> Limit:
        return self.planner.in_force(name, key, tier if self.planner.limiter(name).tiers else "").limit

    def shortcut(self, name: str) -> Shortcut | None:
        if self._with_overrides:
            return None
        limit = self.planner.limiter(name).limit
        return self._home(limit).shortcut(limit)


class SpanningEngine(StoreEngine):
    """Over limiters that each have a memory store of their own."""

    def __init__(self, stores: Mapping[Limit, Store], limiters: Mapping[str, LimiterConfig]) -> None:
        super().__init__(next(iter(stores.values())), limiters, with_overrides=False)
        self._stores = stores

    def _home(self, limit: Limit) -> MemoryBackend:
        return cast("MemoryBackend", backend_of(self._stores[limit]))

    async def _run(self, runtime: Runtime, groups: Sequence[Group]) -> list[Outcome]:
        (group,) = groups
        charges, record = group.charges, group.record
        homes = [self._home(charge.limit) for charge in charges]
        if record is None:
            return [decide_across(homes, charges)]
        if record.memory:
            raise BadValueError(
                "a request_id needs all limiters of the group in one store; give them one store="
            )
        # Each charge is a reservation in its own store. While all are locked, what fits goes on fitting.
        with ExitStack() as locks:
            for home in sorted(set(homes), key=lambda home: id(home.lock)):
                locks.enter_context(home.lock)
            if not record.amends:
                looked = decide_across(homes, [replace(charge, mode=LOOK) for charge in charges])
                if not looked.admitted:
                    return [looked]
            parts = [
                home.decide_now([Group([charge], replace(record, name=f"{record.name}/{index}"))])[0]
                for index, (home, charge) in enumerate(zip(homes, charges, strict=True))
            ]
        worst = min(parts, key=lambda part: (part.admitted, part.error is None))
        return [replace(worst, verdicts=[part.verdicts[0] for part in parts])]
