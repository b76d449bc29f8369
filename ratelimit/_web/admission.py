"""Admits a piece of work: a request to a route, a middleware or an interceptor, a call, or a request to send.

It is charged to all of its limits or to none, may wait for room, and holds its slots until it is settled.
Limits in one engine are one group. Where there are several groups, all but the last are reserved, so that
they can be given back if a later one denies.
"""

import asyncio
import logging
import math
import time
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from ratelimit._base import (
    SECOND,
    BadValueError,
    ExceedsLimitError,
    InvalidRequestError,
    StoreError,
    WaitTimeoutError,
)
from ratelimit._core import LOOK, TAKE, UNLIMITED, Limit, Mode, MultiResult, Ticket, Verdict, verdict_of
from ratelimit._engine import CallOptions, Cost, Engine, GroupCall, ReservationId, name_of
from ratelimit._engine.waiting import Ask, ask_once, wait
from ratelimit._runtime import BLOCKING, Runtime, Signal, run_sync
from ratelimit._web.headers import Quota
from ratelimit._web.user_input import is_async, outcome, own_limiter, takes_tiers

T = TypeVar("T")

_TTL: Final = 600 * SECOND
"""Work that runs for longer keeps its charge, whatever `count_if` says, unless it has a slot to renew."""
_RENEWALS_PER_TTL: Final = 3  # One can then fail without the reservation expiring.

_log = logging.getLogger("ratelimit")


def check_blocking(engine: Engine) -> None:
    if not engine.serves(BLOCKING):
        raise BadValueError("sync code cannot use a store with an async Redis client; give the store a URL")


def _run(
    runtime: Runtime, engine: Engine, verb: Callable[..., Coroutine[Any, Any, T]], *arguments: object
) -> Coroutine[Any, Any, T]:
    """Call a function of a runtime that uses this engine, in a thread if it would block the loop."""
    if runtime.blocking:
        check_blocking(engine)
    elif not engine.serves(runtime):
        return asyncio.to_thread(lambda: run_sync(verb(BLOCKING, *arguments)))
    return verb(runtime, *arguments)


@dataclass(slots=True)
class Claim:
    """One limit's part in an admission."""

    cost: Cost
    name: str = ""
    window: int = 0
    count_if: Callable[[Any], Any] | None = None
    in_flight: "Claim | None" = None
    """This one counts the attempts on the same limit that are not settled yet."""
    shown: bool = True
    rolls: bool = False
    """Whether it counts in a trailing window, and so has all back one window after this request."""
    verdict: Verdict | None = None
    spent: int | None = None
    """What it turned out to cost, if that is not the estimate."""


class _Group:
    """Claims that one engine decides together."""

    def __init__(self, engine: Engine, options: CallOptions, instrumented: Any) -> None:
        self.engine, self.options, self.instrumented = engine, options, instrumented
        self.claims: list[Claim] = []
        self.reservation: ReservationId | str = ""
        self.ended: Signal | None = None
        """It is there while the reservation is being renewed."""

    def _call(self, runtime: Runtime) -> GroupCall:
        return GroupCall(runtime, self.engine, [claim.cost for claim in self.claims], self.options)

    def limits(self) -> list[Limit | None]:
        return [self.engine.limit_of(*claim.cost[:2], self.options.tier) for claim in self.claims]

    async def ask(
        self, runtime: Runtime, mode: Mode, ticket: Ticket | None, ttl: int, holds: bool
    ) -> Sequence[Verdict]:
        """A reserve suits every limit, and its reply tells a client what a server's limit is."""
        call = self._call(runtime)
        if mode is LOOK:
            return await call.verdicts(LOOK, ticket)
        if not holds and all(limit and not limit.is_concurrency for limit in self.limits()):
            try:
                return await call.verdicts(TAKE, ticket)
            except InvalidRequestError:
                # A reload may have changed the limit since we heard of it. A mistake is raised again below.
                pass
        verdicts, self.reservation, _ = await call.reserve(ttl, ticket)
        return verdicts

    async def end(self, runtime: Runtime, *, cancels: bool = False) -> None:
        """Settle the reservation, or give all of it back. That goes on if this task is cancelled."""
        reservation, self.reservation, engine = self.reservation, "", self.engine
        if self.ended:
            self.ended.set()
        if not reservation:
            return
        spent = [0 if cancels else claim.spent for claim in self.claims]
        costs = {index: n for index, n in enumerate(spent) if n is not None}
        ending = _run(runtime, engine, engine.settle, reservation, None if cancels else costs)
        if await (asyncio.shield(ending) if engine.suspends and not runtime.blocking else ending):
            for index, n in costs.items():  # The headers must tell what is left now.
                if (verdict := (claim := self.claims[index]).verdict) and verdict.allowed:
                    claim.verdict = verdict._replace(left=verdict.left + claim.cost[2] - n)

    async def renew(self, runtime: Runtime, ttl: int, ended: Signal, owner: weakref.ref[Any]) -> None:
        """The owner is held weakly, so that work that is dropped unsettled does not keep a slot for ever."""
        try:
            while not ended.raised:
                await ended.wait(ttl / SECOND / _RENEWALS_PER_TTL)
                if owner() is None:
                    await self.end(runtime)
                elif reservation := self.reservation:
                    await _run(runtime, self.engine, self.engine.renew, reservation, ttl)
        except Exception:
            _log.warning("could not renew a reservation", exc_info=True)


class _Foreign:
    """A limiter of the user's own. It takes no ticket and gives nothing back, so it is asked last."""

    def __init__(self, runtime: Runtime, limiter: Any, key: str, n: int, tier: str | None) -> None:
        self._runtime, self._limiter, self.claim = runtime, limiter, Claim(("", key, n))
        self._arguments = (key, n) if key else (n,)
        self._options = {"tier": tier} if tier and takes_tiers(limiter) else {}
        self._retry_after = 0.0

    async def call(self, verb: str, **options: object) -> MultiResult:
        method, options = getattr(self._limiter, verb), options | self._options
        if self._runtime.blocking or is_async(method):
            result = await outcome(self._runtime, method(*self._arguments, **options))
        else:
            result = await asyncio.to_thread(method, *self._arguments, **options)
        self._retry_after = result.retry_after
        return MultiResult([""], [verdict_of(result)])

    async def ask(self, mode: Mode, _: Ticket | None) -> MultiResult:
        return await self.call("check" if mode is LOOK else "take")

    async def wait_for(self, ask: Ask[MultiResult], timeout: float, priority: int, _: None) -> MultiResult:
        """It does not say how fast it refills, but its last denial gives a hint."""
        _name, key, n = self.claim.cost
        counter = id(self._limiter), key, *self._options.values()
        return await wait(self._runtime, [(counter, n)], ask, lambda: [self._retry_after], timeout, priority)


class Admission:
    def __init__(self, runtime: Runtime, *, patience: float = 0, priority: int = 0, ttl: int = _TTL) -> None:
        """`patience` is the seconds for which it may wait for room."""
        self.patience, self._runtime, self._priority, self._ttl = patience, runtime, priority, ttl
        self._groups: dict[object, _Group] = {}
        self._foreign: list[_Foreign] = []
        self._claims: list[Claim] = []
        self.allowed, self.has_slots = True, False

    def add(
        self,
        limiter: Any,
        key: str,
        n: int,
        tier: str | None = None,
        count_if: Callable[[Any], Any] | None = None,
        in_flight: Claim | None = None,
    ) -> None:
        """Claim n units of each limit behind a limiter."""
        if (own := own_limiter(limiter)) is None:
            self._foreign.append(foreign := _Foreign(self._runtime, limiter, key, n, tier))
            self._claims.append(foreign.claim)
            return
        call = own._charge(key, n, tier)
        for cost in call.costs:
            window = 0 if isinstance(limit := cost[0], str) else limit.rule.refill_time
            claim = Claim(cost, name_of(limit), window, count_if, in_flight)
            self.claim(call.engine, call.options, claim, limiter)

    def claim(self, engine: Engine, options: CallOptions, claim: Claim, limiter: Any = None) -> None:
        """An instrumented limiter is a group of its own, so that it counts only its own answers."""
        instrumented = limiter if hasattr(limiter, "_metered") else None
        if (group := self._groups.get(place := (engine, options, instrumented))) is None:
            group = self._groups[place] = _Group(*place)
        group.claims.append(claim)
        self._claims.append(claim)

    async def decide(self, *, holds: bool = False, raises: bool = False) -> None:
        """Set `allowed`. With `raises`, a wait that fails raises as a limiter's `wait` does.

        With `holds`, all of it stays reserved, so that `release` can give it back.
        """
        deadline, groups = time.monotonic() + self.patience, self._groups.values()
        try:
            for index, group in enumerate(groups, 1):
                is_last = index == len(groups) and not self._foreign
                may_return = (
                    holds or not is_last or any(one.count_if or not one.shown for one in group.claims)
                )
                if not await self._charge(group, may_return, deadline, raises):
                    return await self._deny()
            for foreign in self._foreign if len(self._foreign) > 1 and not self.patience else ():
                if not _note([foreign.claim], await foreign.ask(LOOK, None)):
                    return await self._deny()
            for foreign in self._foreign:
                if raises:
                    answer = await foreign.call(
                        "wait", timeout=None if deadline == math.inf else self.patience
                    )
                else:
                    answer = await self._answer(foreign, foreign.ask, deadline)
                if not _note([foreign.claim], answer):
                    return await self._deny()
        except BaseException:
            await self.release(self._runtime)
            raise

    async def _charge(self, group: _Group, holds: bool, deadline: float, raises: bool) -> bool:
        runtime, names = self._runtime, [claim.name for claim in group.claims]

        async def ask(mode: Mode, ticket: Ticket | None) -> MultiResult:
            verdicts = await _run(runtime, group.engine, group.ask, mode, ticket, self._ttl, holds)
            return MultiResult(names, verdicts)

        async def answer() -> MultiResult:
            if raises:
                timeout = max(deadline - time.monotonic(), 0)
                return await group._call(runtime).wait_for(ask, timeout, self._priority, None)
            return await self._answer(group._call(runtime), ask, deadline)

        metered = (
            group.instrumented._metered("wait" if raises else "take", answer)
            if group.instrumented
            else answer
        )
        allowed = _note(group.claims, await metered())
        held = zip(group.claims, group.limits(), strict=True) if group.reservation else ()
        if any(claim.shown and limit and limit.is_concurrency for claim, limit in held):
            self.has_slots = True
            self.keep_open()
        return allowed

    async def _answer(
        self, line: GroupCall | _Foreign, ask: Ask[MultiResult], deadline: float
    ) -> MultiResult:
        """Take, or wait until the deadline. Work that gets no room in time is given a denial of its own."""
        if (patience := deadline - time.monotonic()) <= 0 or any(one.cost[2] < 0 for one in self._claims):
            return await ask(TAKE, None)
        denial, room_at = None, 0.0

        async def ask_and_note(mode: Mode, ticket: Ticket | None) -> MultiResult:
            nonlocal denial, room_at
            answer = await ask(mode, ticket)
            if mode is TAKE or not ticket:  # A look with a ticket only leaves the line.
                denial, room_at = None if answer else answer, time.monotonic() + answer.retry_after
            return answer

        try:
            return await line.wait_for(ask_and_note, patience, self._priority, None)
        except (ExceedsLimitError, StoreError):
            if denial is None:
                raise
            return denial
        except WaitTimeoutError:
            if denial is not None and room_at > deadline:
                return denial
        # Its time ran out behind other waiters, so it has no answer of its own, or only a stale one.
        if (answer := await ask_once(ask, self._priority)) and answer.degraded:  # It would outrun their pace.
            late = [one._replace(allowed=False, wait=SECOND, reason="outage") for one in answer._verdicts]
            return MultiResult(answer._limiters, late)
        return answer

    async def _deny(self) -> None:
        self.allowed = False
        await self.release(self._runtime)
        for claim in self._claims:
            verdict, others = claim.verdict, claim.in_flight and claim.in_flight.verdict
            # Those attempts may turn out not to count, and then there is room.
            unsettled = others.limit - others.left if others and not others.failure else 0
            if verdict and verdict.reason == "limit" and 0 < claim.cost[2] - verdict.left <= unsettled:
                claim.verdict = verdict._replace(wait=min(verdict.wait, SECOND), reset=0)

    def keep_open(self) -> None:
        """Renew what is reserved, in the background, until it is settled or this object is dropped."""
        for group in self._groups.values():
            if group.reservation and not group.ended:
                group.ended = self._runtime.signal()
                self._runtime.spawn(group.renew(self._runtime, self._ttl, group.ended, weakref.ref(self)))

    async def release(self, runtime: Runtime) -> None:
        """Give back all that is still reserved."""
        for group in self._groups.values():
            await group.end(runtime, cancels=True)

    async def settle(self, response: object = None) -> None:
        """Free the slots, and give back what `count_if` says does not count. With no response, all counts."""
        counts: dict[object, bool] = {}
        for group in self._groups.values():
            for claim in group.claims if group.reservation and response is not None else ():
                if claim.count_if and claim.count_if not in counts:
                    counts[claim.count_if] = await self._counts(claim.count_if, response)
                if not counts.get(claim.count_if, True):
                    claim.spent = 0
            await group.end(self._runtime)

    async def _counts(self, count_if: Callable[[Any], Any], response: object) -> bool:
        try:
            return bool(await outcome(self._runtime, count_if(response)))
        except Exception:
            _log.exception("count_if failed, so the request counts")
            return True

    @property
    def is_open(self) -> bool:
        """Whether `settle` has anything to do."""
        return any(group.reservation for group in self._groups.values())

    def __iter__(self) -> Iterator[Quota]:
        """The quotas, as they stand now."""
        return (Quota(one.verdict, one.name, one.window) for one in self._claims if one.verdict and one.shown)

    def result(self) -> MultiResult:
        quotas = list(self) or [Quota(Verdict(True, UNLIMITED, UNLIMITED))]
        return MultiResult([quota.name for quota in quotas], [quota.verdict for quota in quotas])


def _note(claims: Sequence[Claim], answer: MultiResult) -> bool:
    for claim, verdict in zip(claims, answer._verdicts, strict=True):
        rolls = claim.rolls and verdict.allowed
        claim.verdict = verdict._replace(reset=time.time_ns() // 1000 + claim.window) if rolls else verdict
    return answer.allowed
