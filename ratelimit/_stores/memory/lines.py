"""The lines in which waiters of all processes stand, one for each counter. The twin of `lines.lua`.

A waiter's charge must fit with the costs of the tickets ahead of it set aside. All lines order any two
tickets alike, by priority and then by arrival, so groups that overlap cannot wait for each other in a circle.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Final, NamedTuple

from ratelimit._core import (
    ASK_AGAIN,
    GRACE,
    LONGEST_SLEEP,
    LOOK,
    MAX_TICKETS,
    MAX_USED,
    REQUIRED,
    Charge,
    Mode,
    Rule,
    Ticket,
    Verdict,
)
from ratelimit._stores.memory.groups import Step
from ratelimit._stores.memory.table import Table

_EXPIRY: Final = Struct(">q")
_ENTRY: Final = Struct(">8s5q")
_SHORTEST_SLEEP: Final = 1000


class _Entry(NamedTuple):
    id: bytes
    rank: int
    """The priority, negated."""
    arrival: int
    expires: int
    capacity: int
    """Waiters under another tier's limit are not held up by this one."""
    n: int


@dataclass(slots=True)
class _Line:
    rule: Rule
    others: list[_Entry]
    place: int | None = None
    """How many of the others stand ahead."""
    n: int = 0
    own_wait: int = 0
    """Until this charge would fit if nobody were ahead."""


class Turn:
    """One call of a waiter. Its `step` stands in for the store's, and `finish` updates the lines."""

    def __init__(self, table: Table, ticket: Ticket, charges: Sequence[Charge], step: Step, now: int) -> None:
        self._table, self._step, self._now, self._id = table, step, now, ticket.digest()
        self._rank, self._arrival = -ticket.priority, now - ticket.waited
        self._lines: dict[str, _Line] = {}
        self._sleep, self._stays = 0, not ticket.leaves
        for charge in charges:
            if charge.vote is REQUIRED and (slot := charge.limit.key_prefix + charge.key) not in self._lines:
                self._lines[slot] = self._read(slot, charge.limit.rule)

    def _read(self, slot: str, rule: Rule) -> _Line:
        line = _Line(rule, [])
        for entry in map(_Entry._make, _ENTRY.iter_unpack((self._table.get(slot) or b"")[_EXPIRY.size :])):
            if entry.expires > self._now and entry.id != self._id:
                line.others.append(entry)
            elif entry.expires > self._now and entry.rank == self._rank:
                # The first reckoning stands, since each call's delay would shift it a little.
                line.place, self._arrival = len(line.others), entry.arrival
        return line

    def _ahead(self, line: _Line) -> list[_Entry]:
        if line.place is None:
            line.place = bisect_right(
                line.others, (self._rank, self._arrival), key=lambda one: (one.rank, one.arrival)
            )
        return line.others[: line.place]

    def step(self, charge: Charge, n: int, mode: Mode) -> Verdict:
        verdict = self._step(charge, n, mode)
        if mode is not LOOK or charge.vote is not REQUIRED:
            return verdict
        line = self._lines[charge.limit.key_prefix + charge.key]
        line.n, line.own_wait = n, verdict.wait
        if verdict.reason == "never":
            self._stays = False
        elif verdict.wait <= LONGEST_SLEEP and (sleep := self._until_turn(line, charge)):
            verdict = verdict._replace(allowed=False, wait=sleep, reason="queue")
        self._sleep = max(self._sleep, verdict.wait)
        return verdict

    def _until_turn(self, line: _Line, charge: Charge) -> int:
        """When to ask again, or 0 if the tickets ahead leave enough room."""
        rule = line.rule
        if not (ahead := [one for one in self._ahead(line) if one.n and one.capacity == rule.capacity]):
            return 0
        wanted = line.n + min(sum(one.n for one in ahead), MAX_USED)
        verdict = self._step(charge, min(wanted, rule.capacity), LOOK)
        if verdict.allowed and wanted <= rule.capacity:
            return 0
        if charge.limit.is_concurrency:
            return ASK_AGAIN
        estimate = verdict.wait + max(wanted - rule.capacity, 0) * rule.period // rule.count
        first_expiry = min(one.expires for one in ahead) - self._now
        return max(min(estimate, first_expiry, LONGEST_SLEEP), _SHORTEST_SLEEP)

    def finish(self) -> None:
        expires = self._now + min(self._sleep, LONGEST_SLEEP) + GRACE
        for slot, line in self._lines.items():
            entries = line.others
            if self._stays and self._sleep:
                own = _Entry(
                    self._id, self._rank, self._arrival, expires, line.rule.capacity, self._held(line)
                )
                entries.insert(len(self._ahead(line)), own)
            if entries := entries[:MAX_TICKETS]:
                head = _EXPIRY.pack(max(entry.expires for entry in entries))
                self._table.put(slot, head + b"".join(_ENTRY.pack(*entry) for entry in entries), self._now)
            else:
                self._table.pop(slot)

    def _held(self, line: _Line) -> int:
        """A group holds nothing here while it must wait elsewhere for longer than a refill takes."""
        elsewhere = max((other.own_wait for other in self._lines.values() if other is not line), default=0)
        refill = line.rule.capacity * line.rule.period // line.rule.count
        return line.n if elsewhere <= max(refill, LONGEST_SLEEP) else 0
