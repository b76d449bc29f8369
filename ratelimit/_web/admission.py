"""Charges a request to all of its limits or to none, and corrects that once the response is known.

Limits in one engine are one group. Where there are several groups, all but the last are reserved, so that
they can be given back if a later one denies. A limit with `count_if` stays reserved until the response.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from ratelimit._base import SECOND, BadValueError, InvalidRequestError
from ratelimit._core import TAKE, UNLIMITED, MultiResult, Verdict, verdict_of
from ratelimit._engine import CallOptions, Cost, Engine, ReservationId
from ratelimit._runtime import BLOCKING, Runtime, run_sync
from ratelimit._web.headers import Quota
from ratelimit._web.request_limiter import outcome
from ratelimit._web.user_input import is_async

T = TypeVar("T")

_TTL: Final = 600 * SECOND
"""A view that runs for longer keeps its charge, whatever `count_if` says."""
_SOON: Final = SECOND

_log = logging.getLogger("ratelimit")


def check_blocking(engine: Engine) -> None:
    if not engine.serves(BLOCKING):
        raise BadValueError("sync code cannot use a store with an async Redis client; give the store a URL")


def _run(
    runtime: Runtime, engine: Engine, verb: Callable[..., Coroutine[Any, Any, T]], *arguments: object
) -> Coroutine[Any, Any, T]:
    """Call an engine's method, in a thread if it would block the loop."""
    if runtime.blocking:
        check_blocking(engine)
    elif not engine.serves(runtime):
        return asyncio.to_thread(lambda: run_sync(verb(BLOCKING, *arguments)))
    return verb(runtime, *arguments)


@dataclass(slots=True)
class Claim:
    """One limit's part in a request."""

    cost: Cost
    name: str = ""
    window: int = 0
    count_if: Callable[[Any], Any] | None = None
    in_flight: "Claim | None" = None
    """Counts the attempts on this limit that are not settled yet."""
    shown: bool = True
    rolls: bool = False
    """Whether it counts in a trailing window, and so has all back one window after this request."""
    verdict: Verdict | None = None


class Admission:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._groups: dict[tuple[Engine, CallOptions], list[Claim]] = {}
        self._foreign: list[tuple[Any, dict[str, str], Claim]] = []
        self._claims: list[Claim] = []
        self._held: list[tuple[Engine, ReservationId | str, list[Claim]]] = []
        self.allowed = True

    def add(self, engine: Engine, options: CallOptions, claim: Claim) -> None:
        self._groups.setdefault((engine, options), []).append(claim)
        self._claims.append(claim)

    def add_foreign(self, limiter: Any, options: dict[str, str], claim: Claim) -> None:
        """For a limiter that has only `check` and `take`, and so can give nothing back."""
        self._foreign.append((limiter, options, claim))
        self._claims.append(claim)

    async def decide(self, *, holds: bool = False) -> None:
        """With `holds`, all of it stays reserved, for the sake of a limit that is yet to be asked."""
        try:
            await self._decide(holds)
        except BaseException:
            await self.release(self._runtime)
            raise

    async def _charge(
        self, engine: Engine, options: CallOptions, claims: list[Claim], holds: bool
    ) -> Sequence[Verdict]:
        runtime, costs = self._runtime, [claim.cost for claim in claims]
        if not holds:
            try:
                return await _run(runtime, engine, engine.decide, costs, TAKE, options)
            except InvalidRequestError:
                # A limit on concurrency asks for a reservation. Any other mistake is raised again there.
                pass
        verdicts, reservation, _ = await _run(runtime, engine, engine.reserve, costs, _TTL, options)
        self._held += [(engine, reservation, claims)] if reservation else []
        return verdicts

    async def _decide(self, holds: bool) -> None:
        for index, ((engine, options), claims) in enumerate(self._groups.items(), 1):
            may_return = (
                holds
                or index < len(self._groups)
                or bool(self._foreign)
                or any(one.count_if or not one.shown for one in claims)
            )
            verdicts = await self._charge(engine, options, claims, may_return)
            for claim, verdict in zip(claims, verdicts, strict=True):
                if claim.rolls and verdict.allowed:
                    verdict = verdict._replace(reset=time.time_ns() // 1000 + claim.window)  # noqa: PLW2901
                claim.verdict, self.allowed = verdict, self.allowed and verdict.allowed
            if not self.allowed:
                return await self._deny()
        for verb in ("check", "take") if len(self._foreign) > 1 else ("take",) * len(self._foreign):
            for limiter, keywords, claim in self._foreign:
                claim.verdict = verdict_of(await self._ask(getattr(limiter, verb), claim, keywords))
                if not claim.verdict.allowed:
                    return await self._deny()
        return None

    async def _ask(self, method: Callable[..., Any], claim: Claim, keywords: dict[str, str]) -> Any:
        _, key, n = claim.cost
        arguments = (key, n) if key else (n,)
        if self._runtime.blocking or is_async(method):
            return await outcome(self._runtime, method(*arguments, **keywords))
        return await asyncio.to_thread(method, *arguments, **keywords)

    async def release(self, runtime: Runtime) -> None:
        """Give back all that is still reserved."""
        while self._held:
            engine, reservation, claims = self._held.pop()
            if await _run(runtime, engine, engine.settle, reservation, None):
                _give_back(claims)

    async def _deny(self) -> None:
        self.allowed = False
        await self.release(self._runtime)
        for claim in self._claims:
            verdict, others = claim.verdict, claim.in_flight and claim.in_flight.verdict
            # Those attempts may turn out not to count, and then there is room.
            unsettled = others.limit - others.left if others and not others.failure else 0
            if verdict and verdict.reason == "limit" and 0 < claim.cost[2] - verdict.left <= unsettled:
                claim.verdict = verdict._replace(wait=min(verdict.wait, _SOON), reset=0)

    async def settle(self, response: object) -> None:
        """Give back what `count_if` says does not count. Without a response, all of it counts."""
        counts: dict[object, bool] = {}
        while self._held:
            engine, reservation, claims = self._held.pop()
            for function in (claim.count_if for claim in claims):
                if function and function not in counts:
                    counts[function] = response is None or await self._counts(function, response)
            free = {
                index: claim for index, claim in enumerate(claims) if not counts.get(claim.count_if, True)
            }
            if await _run(self._runtime, engine, engine.settle, reservation, dict.fromkeys(free, 0)):
                _give_back(free.values())

    async def _counts(self, count_if: Callable[[Any], Any], response: object) -> bool:
        try:
            return bool(await outcome(self._runtime, count_if(response)))
        except Exception:
            _log.exception("count_if failed, so the request counts")
            return True

    @property
    def is_open(self) -> bool:
        """Whether `settle` has anything to do."""
        return bool(self._held)

    def __iter__(self) -> Iterator[Quota]:
        """The quotas, as they stand now."""
        return (Quota(one.verdict, one.name, one.window) for one in self._claims if one.verdict and one.shown)

    def result(self) -> MultiResult:
        quotas = list(self) or [Quota(Verdict(True, UNLIMITED, UNLIMITED))]
        return MultiResult([quota.name for quota in quotas], [quota.verdict for quota in quotas])


def _give_back(claims: Iterable[Claim]) -> None:
    """So that the headers tell what is left without these."""
    for claim in claims:
        if (verdict := claim.verdict) and verdict.allowed:
            claim.verdict = verdict._replace(left=verdict.left + claim.cost[2])
