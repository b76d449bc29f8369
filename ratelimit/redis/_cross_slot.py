"""Groups whose keys lie in several Cluster slots, which no one script can reach.

Such a group is split into a part for each slot. First every part is only looked at, so a group that
is plainly denied takes nothing. Then each part is taken, atomically. If one of them has lost a race
in between, the others are given back. Each limit is only ever taken from when it has room.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ratelimit._algorithms.step import FORCE, LOOK, TAKE, UNDO
from ratelimit._charges import Charge, Group, Outcome, Vote, admits
from ratelimit._result import Verdict
from ratelimit.redis._keyspace import slot_of

Decide: TypeAlias = Callable[[Sequence[Group]], Awaitable[list[Outcome]]]
_Part: TypeAlias = dict[int, Charge]
"""Charges of one slot, by their index in the whole group."""


def _parts(charges: dict[int, Charge]) -> list[_Part]:
    by_slot: dict[int, _Part] = {}
    for index, charge in charges.items():
        # Only the whole group can tell whether all of its quotas are spent.
        own = replace(charge, vote=Vote.NONE) if charge.vote is Vote.QUOTA else charge
        by_slot.setdefault(slot_of(charge.key), {})[index] = own
    return list(by_slot.values())


class _Split:
    """One group on its way through the rounds. `parts` is what it needs decided next."""

    def __init__(self, group: Group) -> None:
        self._charges = charges = group.charges
        self._verdicts: dict[int, Verdict] = {}
        self.outcome = Outcome(admitted=False, verdicts=[])
        looks = (replace(charge, mode=LOOK) if charge.mode is TAKE else charge for charge in charges)
        self.parts = _parts(dict(enumerate(looks)))
        self.receive: Callable[[list[Outcome]], None] = self._looked

    def _note(self, outcomes: list[Outcome]) -> None:
        for part, outcome in zip(self.parts, outcomes, strict=True):
            self._verdicts.update(zip(part, outcome.verdicts, strict=True))
            self.outcome.error = self.outcome.error or outcome.error
            self.outcome.at = max(self.outcome.at, outcome.at)
        self.outcome.verdicts = [self._verdicts[index] for index in range(len(self._charges))]
        self.outcome.admitted = admits(self._charges, self.outcome.verdicts)

    def _looked(self, outcomes: list[Outcome]) -> None:
        self._note(outcomes)
        takes = {index: charge for index, charge in enumerate(self._charges) if charge.mode is TAKE}
        if not self.outcome.admitted:
            spilt = (index for index, take in takes.items() if take.spills and not self._verdicts[index][0])
            takes = {index: replace(takes[index], mode=FORCE) for index in spilt}
        self.parts = _parts(takes)
        self.receive = self._taken

    def _taken(self, outcomes: list[Outcome]) -> None:
        uncharged = self.outcome.verdicts
        self._note(outcomes)
        undos = {
            index: replace(charge, mode=UNDO, at=outcome.at)
            for part, outcome in zip(self.parts, outcomes, strict=True)
            for index, charge in part.items()
            if not self.outcome.admitted
            and charge.mode is TAKE
            and outcome.admitted
            and not outcome.error
            and self._verdicts[index][0]
        }
        for index in undos:
            self.outcome.verdicts[index] = uncharged[index]
        self.parts = _parts(undos)
        self.receive = self._undone

    def _undone(self, _: list[Outcome]) -> None:
        self.parts = []


def _spans_slots(group: Group) -> bool:
    return len(group.charges) > 1 and len({slot_of(charge.key) for charge in group.charges}) > 1


async def decide_across_slots(groups: Sequence[Group], decide: Decide) -> list[Outcome]:
    """Decide any groups with a `decide` that takes only groups of one slot."""
    splits = {index: _Split(group) for index, group in enumerate(groups) if _spans_slots(group)}
    whole = {index: group for index, group in enumerate(groups) if index not in splits}
    outcomes = {index: split.outcome for index, split in splits.items()}
    while (busy := [split for split in splits.values() if split.parts]) or whole:
        parts = [Group(list(part.values())) for split in busy for part in split.parts]
        answers = iter(await decide([*whole.values(), *parts]))
        outcomes |= {index: next(answers) for index in whole}
        whole = {}
        for split in busy:
            split.receive([next(answers) for _ in split.parts])
    return [outcomes[index] for index in range(len(groups))]
