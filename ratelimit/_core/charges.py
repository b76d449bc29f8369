"""The vocabulary of a store's one deciding operation: groups of charges against limits."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Final, Literal, TypeAlias, get_args
from urllib.parse import quote

from ratelimit._base import BadValueError, StoreError
from ratelimit._core.algorithms.concurrency import CONCURRENCY
from ratelimit._core.algorithms.step import LATEST, Mode, Rule
from ratelimit._core.calendar import Calendar
from ratelimit._core.records import RecordReply, RecordRequest
from ratelimit._core.result import Verdict
from ratelimit._core.rules import assemble, scaled

Policy: TypeAlias = Literal["open", "closed", "local"]

MAX_CHARGES: Final = 128
"""In one group, which Redis decides without serving anyone else."""

_unnamed = itertools.count()


class Limit:
    """A rule, the name under which a store counts it, and what answers when the store cannot."""

    __slots__ = ("fail", "fallback", "is_concurrency", "key_prefix", "local_share", "name", "rule", "shadow")

    def __init__(
        self, name: str | None, rule: Rule, fail: str = "open", local_share: float = 1.0, shadow: bool = False
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise BadValueError(f"a name must be non-empty text, not {name!r}")
        if fail not in get_args(Policy):
            raise BadValueError(f"fail must be 'open', 'closed' or 'local', not {fail!r}")
        if not (isinstance(local_share, int | float) and 0 < local_share <= 1):
            raise BadValueError(f"local_share must be above 0 and at most 1, not {local_share!r}")
        self.name = name or ""
        self.rule = rule
        self.is_concurrency = rule.algorithm is CONCURRENCY
        """Whether its units are held by reservations, and not spent."""
        self.fail = fail
        self.shadow = shadow
        self.local_share = local_share
        # Quoting leaves no separator, brace or wildcard in a name. The tag keeps a changed algorithm
        # from reading another's state.
        stem = quote(name, safe="") if name else f"#{next(_unnamed)}"
        self.key_prefix = f"{stem}:{rule.algorithm.tag}:"
        self.fallback = Limit(name, scaled(rule, local_share)) if fail == "local" else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Algorithms are compared by identity, so the rule travels as its numbers.
        rule = self.rule
        numbers = rule.name, rule.capacity, rule.count, rule.period
        return _unpickle_limit, (self.name, numbers, rule.calendar, self.fail, self.local_share)

    def under(self, rule: Rule) -> "Limit":
        """The same counters, judged by another rule of the same algorithm."""
        return Limit(self.name, rule, self.fail, self.local_share, self.shadow)

    @classmethod
    def reserved(cls, label: str, variant: int, rule: Rule) -> "Limit":
        """A limit of the server's own, in a space that no name leads to, because quoting escapes "@"."""
        limit = cls(f"{label}{variant}", rule)
        limit.name, limit.key_prefix = f"@{label}", f"@{limit.key_prefix}"
        return limit


def _unpickle_limit(
    name: str, numbers: tuple[str, int, int, int], calendar: Calendar | None, fail: str, local_share: float
) -> Limit:
    return Limit(name, replace(assemble(*numbers), calendar=calendar), fail, local_share)


class Vote(IntEnum):
    """What a charge's verdict means for its group. The numbers are shared with `groups.lua`."""

    REQUIRED = 0
    """Its denial denies the group."""
    ADVISORY = 1
    """It is only reported."""
    QUOTA = 2
    """The group is denied when all such charges are."""


REQUIRED: Final = Vote.REQUIRED


@dataclass(slots=True)
class Charge:
    limit: Limit
    key: str
    n: int
    mode: Mode
    vote: Vote = REQUIRED
    at: int = LATEST
    """When the units that this charge refunds were counted. On a concurrency limit, when the hold ends."""
    count_if_denied: bool = False
    """If this take does not fit, force it, whether or not its group is admitted."""


@dataclass(slots=True)
class Group:
    """Charges decided as one.

    Forced charges and refunds land first, whatever follows. Then each look and take is judged, on top
    of the earlier ones on its key. Only if the votes admit the group are the takes that fit counted.
    """

    charges: Sequence[Charge]
    record: RecordRequest | None = None


@dataclass(slots=True)
class Outcome:
    admitted: bool
    verdicts: list[Verdict]
    """One for each charge, in order."""
    at: int = 0
    """The store's time."""
    error: StoreError | None = None
    """Set when failure policies answered."""
    record: RecordReply | None = None
    """What became of the group's record."""


def admits(charges: Sequence[Charge], verdicts: Sequence[Verdict]) -> bool:
    quotas = []
    for charge, verdict in zip(charges, verdicts, strict=True):
        if charge.vote is REQUIRED and not verdict[0]:
            return False
        if charge.vote is Vote.QUOTA:
            quotas.append(verdict[0])
    return not quotas or any(quotas)


def check_group_size(size: int) -> None:
    if not 0 < size <= MAX_CHARGES:
        raise BadValueError(f"a group takes 1 to {MAX_CHARGES} limits, not {size}")
