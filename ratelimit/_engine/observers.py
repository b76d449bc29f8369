"""What follows every decision of the store, with or without a server."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ratelimit._core import Charge, Decided, Group, Outcome, Verdict
from ratelimit._engine.limiter_config import LimiterConfig
from ratelimit._stores import History

Observer: TypeAlias = Callable[[Decided], None]
"""Sees every decision, before the denials of shadow limiters are excused."""


class Observers:
    def __init__(self, history: History | None, *others: Observer) -> None:
        self._observers = [history.observe, *others] if history else others
        self._has_shadows = False

    def expect(self, limiters: Mapping[str, LimiterConfig]) -> None:
        """Earlier limiters are not forgotten, because calls on them may still be at the store."""
        self._has_shadows |= any(limiter.limit.shadow for limiter in limiters.values())

    def conclude(self, groups: Sequence[Group], outcomes: Sequence[Outcome]) -> None:
        if self._observers:
            decisions = Decided(groups, outcomes)
            for observer in self._observers:
                observer(decisions)
        for index, group in enumerate(groups) if self._has_shadows else ():
            for charge in group.charges:
                if charge.limit.shadow:
                    outcomes[index].verdicts = list(map(_excused, group.charges, outcomes[index].verdicts))
                    break


def _excused(charge: Charge, verdict: Verdict) -> Verdict:
    if verdict.allowed or not charge.limit.shadow or charge.mode.is_about_block:
        return verdict
    failure = verdict.failure and verdict.failure._replace(closed=False)
    return verdict._replace(allowed=True, wait=0, reason=None, failure=failure)
