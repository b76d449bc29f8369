"""Turns a call into groups for the store, and their outcomes into its answer. Nothing here does I/O.

Planning stands apart from running so that a server can send the plans of many calls to the store together.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Generic, TypeVar

from ratelimit._base import (
    SECOND,
    AccessDeniedError,
    BadValueError,
    InvalidRequestError,
    NeedsReservationError,
    RateLimitError,
    UnknownLimiterError,
    quoted,
)
from ratelimit._core import (
    BLOCK,
    LOWER,
    MAX_RECOVERY,
    MAX_RUNS,
    MAX_TICKET_ID_BYTES,
    MAX_USED,
    REQUIRED,
    TAKE,
    Charge,
    Group,
    Mode,
    Outcome,
    RecordOp,
    RecordReply,
    RecordRequest,
    RecordStatus,
    Ticket,
    Verdict,
    Vote,
    check_group_size,
    check_key,
    cost_of,
)
from ratelimit._engine.calls import MAX_REQUEST_ID_BYTES, NO_OPTIONS, BatchItem, CallOptions, Cost
from ratelimit._engine.limiter_config import LimiterConfig
from ratelimit._stores import Overrides

T = TypeVar("T")

_DAY: Final = 86_400 * SECOND
_REPEAT_MEMORY: Final = 600 * SECOND


@dataclass(slots=True)
class Plan(Generic[T]):
    group: Group
    answer: Callable[[Outcome], T]


@dataclass(frozen=True, slots=True)
class Planner:
    """The limiters as one caller sees them."""

    limiters: Mapping[str, LimiterConfig]
    overrides: Overrides
    caller: str = ""
    """Keeps one caller's request ids apart from another's."""
    reach: Collection[str] | None = None
    """The only limiters that this caller may use, if it may not use all."""

    def reaches(self, name: str) -> bool:
        return self.reach is None or name in self.reach

    def limiter(self, name: str) -> LimiterConfig:
        # Refused first, so that a caller cannot find out which other limiters exist.
        if not self.reaches(name):
            raise AccessDeniedError(f"this token is not for the limiter {quoted(name)}")
        if (limiter := self.limiters.get(name)) is None:
            raise UnknownLimiterError(f"no limiter is named {quoted(name)}")
        return limiter

    def in_force(self, name: str, key: str, tier: str = "") -> LimiterConfig:
        """The key's override, or else the tier, or else the limiter itself."""
        if (limiter := self.limiters.get(name)) is None or self.reach is not None:
            limiter = self.limiter(name)
        if (chosen := limiter.tiers.get(tier) if tier else limiter) is None:
            known = f"use one of: {', '.join(limiter.tiers)}" if limiter.tiers else "it has none"
            raise InvalidRequestError(
                f"the limiter {quoted(limiter.limit.name)} has no tier {quoted(tier)}; {known}"
            )
        return (name in self.overrides.by_limiter and self.override_on(name, key)) or chosen

    def override_on(self, name: str, key: str) -> LimiterConfig | None:
        """It does not ask whether the caller may use that limiter."""
        override = self.overrides.get(name, key)
        return override and self.limiters[name].overridden(override)

    def charge(self, name: str, key: str, n: int, mode: Mode, tier: str, reserves: bool = False) -> Charge:
        limit = self.in_force(name, key := check_key(key), tier).limit
        if limit.is_concurrency and mode is TAKE and not reserves:
            raise NeedsReservationError(
                f"{quoted(limit.name)} limits concurrency, and a take would never give its units "
                "back; use `reserve`"
            )
        # Every decision passes here, so the usual cost is spared a call.
        cost = n if type(n) is int and 0 < n < MAX_USED else cost_of(n)
        return Charge(limit, key, cost, mode, Vote.ADVISORY if limit.shadow else REQUIRED)

    def charges(
        self, costs: Sequence[Cost], mode: Mode, tier: str, *, reserves: bool = False
    ) -> list[Charge]:
        """The tier applies to each limiter that has tiers."""
        check_group_size(len(costs))
        tiered = {name for name, _, _ in costs if self.limiter(name).tiers} if tier else ()
        return [
            self.charge(name, key, n, mode, "" if tiered and name not in tiered else tier, reserves)
            for name, key, n in costs
        ]

    def decision(self, charges: Sequence[Charge], options: CallOptions) -> Group:
        """A check or a take. `verdicts_of` reads its outcome."""
        if options is NO_OPTIONS:
            return Group(charges)
        takes = charges[0].mode is TAKE
        record = (
            self.new_record(charges, options.tier, options.request_id)
            if options.request_id and takes
            else None
        )
        return Group(charges, record, checked_ticket(options.ticket, leaves=not takes))

    def new_record(
        self, charges: Sequence[Charge], tier: str, request_id: str, ttl: int = 0
    ) -> RecordRequest:
        """Only a reservation has a `ttl`."""
        proof, secret = proof_of(charges, tier, reserves=ttl > 0), secrets.token_bytes(16)
        if not request_id:
            return RecordRequest(RecordOp.ISSUE, secrets.token_hex(16), proof, secret, ttl)
        if len(request_id.encode()) > MAX_REQUEST_ID_BYTES:
            raise InvalidRequestError(f"a request_id must be at most {MAX_REQUEST_ID_BYTES} bytes of UTF-8")
        return RecordRequest(
            RecordOp.ISSUE, _digest(self.caller, request_id).hex(), proof, secret, ttl, _REPEAT_MEMORY
        )

    def block(self, name: str, key: str, length: int) -> Plan[int]:
        """Answers for how long the key is now blocked. A length of 0 changes nothing."""
        length = length and check_length(length, "a block", 366)
        key = check_key(key)
        charge = Charge(self.in_force(name, key).limit, key, 0, BLOCK, block_for=length)
        return Plan(Group([charge]), lambda outcome: carried_out(outcome).verdicts[0].wait)

    def lower_remaining(self, name: str, key: str, remaining: int, tier: str) -> Plan[int]:
        """Answers how many units are now left."""
        limit = self.in_force(name, key := check_key(key), tier).limit
        if limit.is_concurrency:
            raise InvalidRequestError(
                f"{quoted(limit.name)} limits concurrency, and only reservations hold its units"
            )
        if remaining < 0:
            raise InvalidRequestError(f"remaining must be 0 or more, not {remaining}")
        group = Group([Charge(limit, key, min(remaining, MAX_USED), LOWER)])
        return Plan(group, lambda outcome: max(carried_out(outcome).verdicts[0].left, 0))


def checked_ticket(ticket: Ticket | None, *, leaves: bool = False) -> Ticket | None:
    """A ticket on a check leaves its lines."""
    if ticket is None:
        return None
    if not 0 < len(ticket.id.encode()) <= MAX_TICKET_ID_BYTES:
        raise InvalidRequestError(f"a ticket's id must be 1 to {MAX_TICKET_ID_BYTES} bytes of UTF-8")
    if not 0 <= ticket.waited <= MAX_RECOVERY:
        raise InvalidRequestError("a ticket's `waited` must be from 0 to 100 years")
    return ticket._replace(leaves=leaves)


def check_length(length: int, what: str, most_days: int) -> int:
    if not 0 < length <= most_days * _DAY:
        most = f"{most_days:,} days" if most_days > 1 else "24 hours"
        raise InvalidRequestError(f"{what} must be above 0 and at most {most}")
    return length


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()[:16]


def proof_of(charges: Sequence[Charge], tier: str, *, reserves: bool) -> bytes:
    costs = [(charge.limit.name or charge.limit.key_prefix, charge.key, charge.n) for charge in charges]
    return _digest(reserves, tier, costs)


def _conflict_in(reply: RecordReply) -> InvalidRequestError | None:
    if reply.status is RecordStatus.CONFLICT:
        return InvalidRequestError("this request_id was used for other charges; give each request its own")
    return None


def verdicts_of(outcome: Outcome) -> list[Verdict]:
    """Raises if the request id was another call's."""
    if outcome.record and (conflict := _conflict_in(outcome.record)):
        raise conflict
    return outcome.verdicts


def carried_out(outcome: Outcome) -> Outcome:
    """For a call to which a failure policy's answer would be untrue."""
    if outcome.error:
        raise type(outcome.error)(*outcome.error.args) from outcome.error  # Many calls may share the error.
    return outcome


def plan_batch(
    planner: Planner, items: Iterable[BatchItem]
) -> tuple[list[Group], Callable[[Iterable[Outcome]], list[Verdict | Exception]]]:
    """A group for each check or take, and what reads their outcomes. A mistake spoils only its own item."""
    groups: list[Group] = []
    mistakes: list[tuple[int, Exception]] = []
    charge, decision = planner.charge, planner.decision
    for name, key, n, mode, options in items:
        try:
            groups.append(decision((charge(name, key, n, mode, options.tier),), options))
        except (RateLimitError, BadValueError) as mistake:
            mistakes.append((len(groups) + len(mistakes), mistake.with_traceback(None)))

    def answers(outcomes: Iterable[Outcome]) -> list[Verdict | Exception]:
        read: list[Verdict | Exception] = [
            (outcome.record and _conflict_in(outcome.record)) or outcome.verdicts[0] for outcome in outcomes
        ]
        for index, mistake in mistakes:
            read.insert(index, mistake)
        return read

    return groups, answers
