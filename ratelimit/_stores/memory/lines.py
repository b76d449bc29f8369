"""The lines in which waiters of all processes stand, one for each counter. The twin of `lines.lua`.

A waiter's charge must fit with the costs of the tickets ahead of it set aside. All lines order any two
tickets alike, by priority and then by arrival, so groups that overlap cannot wait for each other in a circle.
The runs of a ticket's followers stand in line too, never ahead of it, so the foremost entry is one that asks.
"""

from bisect import bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from struct import Struct
from typing import Final, NamedTuple

from ratelimit._core import (
    ASK_AGAIN,
    GRACE,
    LATEST,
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

_HEAD: Final = Struct(">2q")  # the expiry, and when the line last moved
_ENTRY: Final = Struct(">8s5q?")
_ORDER: Final = attrgetter("rank", "arrival")
_SHORTEST_SLEEP: Final = 1000
_SLEEP_PER_ROUND: Final = 10_000


class _Entry(NamedTuple):
    id: bytes
    """Of the ticket, or of a run's local line."""
    rank: int
    """The priority, negated."""
    arrival: int
    expires: int
    capacity: int
    """Waiters under another tier's limit are not held up by this one."""
    n: int
    is_run: bool


@dataclass(slots=True)
class _Line:
    rule: Rule
    others: list[_Entry]
    moved: int
    """When a ticket was last granted or handed in."""
    place: int | None = None
    """How many of the others stand ahead."""
    n: int = 0
    delay: int = 0
    """A guess at how long this charge must wait here."""


def _wanted(n: int, ahead: list[_Entry]) -> int:
    return n + min(sum(one.n for one in ahead), MAX_USED)


class Turn:
    """One call of a waiter. Its `step` stands in for the store's, and `finish` updates the lines."""

    def __init__(self, table: Table, ticket: Ticket, charges: Sequence[Charge], step: Step, now: int) -> None:
        self._table, self._ticket, self._step, self._now = table, ticket, step, now
        self._id, self._local_line = ticket.digests()
        self._rank, self._arrival = -ticket.priority, now - ticket.waited
        self._lines: dict[str, _Line] = {}
        self._sleep, self._stays = 0, not ticket.leaves
        for charge in charges:
            if charge.vote is REQUIRED and (slot := charge.limit.key_prefix + charge.key) not in self._lines:
                self._lines[slot] = self._read(slot, charge.limit.rule)

    def _read(self, slot: str, rule: Rule) -> _Line:
        state = self._table.get(slot) or bytes(_HEAD.size)
        expires, moved = _HEAD.unpack_from(state)
        line = _Line(rule, [], moved if expires > self._now else self._now)
        for entry in map(_Entry._make, _ENTRY.iter_unpack(state[_HEAD.size :])):
            if entry.expires > self._now and entry.id != (self._local_line if entry.is_run else self._id):
                line.others.append(entry)
            elif entry.expires > self._now and entry.rank == self._rank and not entry.is_run:
                # The first reckoning stands, since each call's delay would shift it a little.
                line.place, self._arrival = len(line.others), entry.arrival
        return line

    def _place_in(self, line: _Line) -> int:
        if line.place is None:
            line.place = bisect_right(line.others, (self._rank, self._arrival), key=_ORDER)
        return line.place

    def step(self, charge: Charge, n: int, mode: Mode) -> Verdict:
        verdict = self._step(charge, n, mode)
        if mode is not LOOK or charge.vote is not REQUIRED:
            return verdict
        line = self._lines[charge.limit.key_prefix + charge.key]
        rule = line.rule
        ahead = [
            one for one in line.others[: self._place_in(line)] if one.n and one.capacity == rule.capacity
        ]
        line.n, line.delay = n, verdict.wait
        if verdict.reason == "never":
            self._stays = False
        elif (ahead or verdict.reason == "concurrency") and (delay := self._until_room(charge, n, ahead)):
            if charge.limit.is_concurrency and verdict.reason != "blocked":
                line.delay, sleep = self._until_slot(line, _wanted(n, ahead))
            else:
                # A run's cost is a guess, so it lengthens a sleep by little.
                sure = self._until_room(charge, n, [one for one in ahead if not one.is_run])
                first_expiry = min(one.expires for one in ahead) - self._now
                line.delay, sleep = delay, min(delay, sure + ASK_AGAIN, first_expiry, LONGEST_SLEEP)
            if verdict.wait <= LONGEST_SLEEP:
                reason = "queue" if ahead else verdict.reason
                verdict = verdict._replace(allowed=False, wait=max(sleep, _SHORTEST_SLEEP), reason=reason)
        self._sleep = max(self._sleep, verdict.wait)
        return verdict

    def _until_room(self, charge: Charge, n: int, ahead: list[_Entry]) -> int:
        """How long until there is room for those ahead and for n, or 0 if there is."""
        rule, wanted = charge.limit.rule, _wanted(n, ahead)
        wait = self._step(charge, min(wanted, rule.capacity), LOOK).wait
        if wanted <= rule.capacity:
            return wait
        # Somebody ahead must take first. Sleep until one is due, or for as long as it is overdue.
        due = min(one.expires for one in ahead) - GRACE - self._now
        return max(wait, abs(due), 1) + (wanted - rule.capacity) * rule.period // rule.count

    def _until_slot(self, line: _Line, wanted: int) -> tuple[int, int]:
        """The delay, and when to ask again. The longer a line has stood still, the longer it is likely to."""
        still, rounds = max(self._now - line.moved, 0), (wanted - 1) // line.rule.capacity
        sleep = min(_SHORTEST_SLEEP + still // 8 + rounds * _SLEEP_PER_ROUND, ASK_AGAIN)
        return LATEST if rounds else still, sleep

    def finish(self) -> None:
        expires = self._now + min(self._sleep, LONGEST_SLEEP) + GRACE
        stays = self._stays and self._sleep
        for slot, line in self._lines.items():
            entries, capacity, n = line.others, line.rule.capacity, self._held(line)
            own = _Entry(self._id, self._rank, self._arrival, expires, capacity, n, False)
            if stays:
                entries.insert(self._place_in(line), own)
            for size, priority, waited in self._ticket.followers if self._stays and n else ():
                order = max((-priority, own.arrival + self._ticket.waited - waited), _ORDER(own))
                run = _Entry(self._local_line, *order, expires, capacity, min(size * n, capacity), True)
                insort(entries, run, key=_ORDER)
            if entries := entries[:MAX_TICKETS]:
                head = _HEAD.pack(max(entry.expires for entry in entries), line.moved if stays else self._now)
                self._table.put(slot, head + b"".join(_ENTRY.pack(*entry) for entry in entries), self._now)
            else:
                self._table.pop(slot)

    def _held(self, line: _Line) -> int:
        """A group holds nothing here while it must wait elsewhere for longer than a refill takes."""
        elsewhere = max((other.delay for other in self._lines.values() if other is not line), default=0)
        refill = line.rule.capacity * line.rule.period // max(line.rule.count, 1)
        return line.n if elsewhere <= max(refill, LONGEST_SLEEP) else 0
