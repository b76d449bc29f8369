"""Charges a request to all of its limits or to none, and corrects that once the response is known.

Limits in one engine are one group. Where there are several groups, all but the last are reserved, so that
they can be given back if a later one denies. A limit with `count_if` stays reserved until the response.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from ratelimit._adapters.headers import Quota
from ratelimit._adapters.request_limiter import outcome
from ratelimit._adapters.user_input import is_async
from ratelimit._base import SECOND
from ratelimit._core import TAKE, UNLIMITED, MultiResult, Verdict, verdict_of
from ratelimit._engine import CallOptions, Cost, Engine
from ratelimit._runtime import Runtime

_TTL: Final = 600 * SECOND
"""A view that runs for longer keeps its charge, whatever `count_if` says."""
_SOON: Final = SECOND

_log = logging.getLogger("ratelimit")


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
    verdict: Verdict | None = None


class Admission:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._groups: dict[tuple[Engine, CallOptions], list[Claim]] = {}
        self._foreign: list[tuple[Any, dict[str, str], Claim]] = []
        self._claims: list[Claim] = []
        self._held: list[tuple[Engine, str, list[Claim]]] = []
        self.allowed = True

    def add(self, engine: Engine, options: CallOptions, claim: Claim) -> None:
        self._groups.setdefault((engine, options), []).append(claim)
        self._claims.append(claim)

    def add_foreign(self, limiter: Any, options: dict[str, str], claim: Claim) -> None:
        """For a limiter that has only `check` and `take`, and so can give nothing back."""
        self._foreign.append((limiter, options, claim))
        self._claims.append(claim)

    async def decide(self) -> None:
        for index, ((engine, options), claims) in enumerate(self._groups.items(), 1):
            costs = [claim.cost for claim in claims]
            if (
                index < len(self._groups)
                or self._foreign
                or any(one.count_if or not one.shown for one in claims)
            ):
                verdicts, reservation, _ = await engine.reserve(self._runtime, costs, _TTL, options)
                self._held += [(engine, reservation, claims)] if reservation else []
            elif len(costs) == 1:
                verdicts = [verdict_of(await engine.decide(self._runtime, *costs[0], TAKE, options))]
            else:
                verdicts = await engine.decide_all(self._runtime, costs, TAKE, options)
            for claim, verdict in zip(claims, verdicts, strict=True):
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

    async def _deny(self) -> None:
        self.allowed = False
        while self._held:
            engine, reservation, claims = self._held.pop()
            await engine.settle(self._runtime, reservation, None)
            _give_back(claims)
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
            if await engine.settle(self._runtime, reservation, dict.fromkeys(free, 0)):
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

    def quotas(self) -> list[Quota]:
        return [Quota(one.verdict, one.name, one.window) for one in self._claims if one.verdict and one.shown]

    def result(self) -> MultiResult:
        quotas = self.quotas() or [Quota(Verdict(True, UNLIMITED, UNLIMITED))]
        return MultiResult([quota.name for quota in quotas], [quota.verdict for quota in quotas])


def _give_back(claims: Iterable[Claim]) -> None:
    """So that the headers tell what is left without these."""
    for claim in claims:
        if (verdict := claim.verdict) and verdict.allowed:
            claim.verdict = verdict._replace(left=verdict.left + claim.cost[2])
