"""Groups whose keys lie in several slots, which no one script can reach. Behind a proxy, each key is a slot.

Such a group is split into a part for each slot. First every part is only looked at, so a group that
is plainly denied takes nothing. Then each part is taken, atomically. If one of them has lost a race
in between, the others are given back. Each limit is only ever taken from when it has room.

Each part keeps its own receipt, so it is charged once and settled once, whatever fails in between.
"""

from collections.abc import Awaitable, Callable, Generator, Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ratelimit._core import (
    FORCE,
    LOOK,
    TAKE,
    UNDO,
    Action,
    Charge,
    Group,
    Outcome,
    Receipt,
    Stamp,
    Standing,
    Vote,
    admits,
    never,
)

Decide: TypeAlias = Callable[[Sequence[Group]], Awaitable[list[Outcome]]]
_PlaceOf: TypeAlias = Callable[[str], Hashable]
_Part: TypeAlias = dict[int, Charge]
"""Charges of one slot, by their index in the whole group."""
_Rounds: TypeAlias = Generator[list[Group], list[Outcome], Outcome]
"""Yields the groups that it needs decided next, each within one slot."""


def _parts(charges: dict[int, Charge], place_of: _PlaceOf) -> list[_Part]:
    by_slot: dict[Hashable, _Part] = {}
    for index, charge in charges.items():
        # Only the whole group can tell whether all of its quotas are spent.
        own = replace(charge, vote=Vote.NONE) if charge.vote is Vote.QUOTA else charge
        by_slot.setdefault(place_of(charge.key), {})[index] = own
    return list(by_slot.values())


def _groups(parts: Sequence[_Part], receipt: Receipt | None, action: Action | None = None) -> list[Group]:
    if receipt and action is not None:
        receipt = replace(receipt, action=action)
    listed = (list(part.values()) for part in parts)
    return [Group(charges, receipt and replace(receipt, home=charges[0].key)) for charges in listed]


def _joined_stamp(receipt: Receipt | None, outcomes: Sequence[Outcome]) -> Stamp | None:
    stamps = [outcome.stamp for outcome in outcomes if outcome.stamp]
    if receipt and receipt.action is Action.REDEEM:
        # A settlement that finishes what an earlier one began has done something.
        return min(stamps, default=None)
    if not stamps:
        return None
    # A reservation is open only while all of its parts are.
    return max(stamps)._replace(open_until=min(stamp.open_until for stamp in stamps))


def _joined(
    group: Group, earlier: Outcome | None, parts: Sequence[_Part], outcomes: list[Outcome]
) -> Outcome:
    verdicts = dict(enumerate(earlier.verdicts)) if earlier else {}
    for part, outcome in zip(parts, outcomes, strict=True):
        verdicts.update(zip(part, outcome.verdicts, strict=True))
    ordered, every = (
        [verdicts[index] for index in range(len(group.charges))],
        [*outcomes, *filter(None, [earlier])],
    )
    stamp = _joined_stamp(group.receipt, outcomes)
    error = next((outcome.error for outcome in every if outcome.error), None)
    return Outcome(
        admits(group.charges, ordered), ordered, max(outcome.at for outcome in every), error, stamp
    )


def _is_new(outcome: Outcome) -> bool:
    return outcome.admitted and not outcome.error and not (outcome.stamp and outcome.stamp.standing)


def _keeps(charge: Charge, whole: Outcome) -> bool:
    """A degraded reservation gets no id, so nobody could give back what it holds."""
    return whole.admitted and not (whole.error and charge.limit.holds)


def _in_parts(group: Group, place_of: _PlaceOf) -> _Rounds:
    charges, receipt = dict(enumerate(group.charges)), group.receipt
    parts = _parts(charges, place_of)
    if len(parts) == 1 or (receipt and receipt.amends):
        return _joined(group, None, parts, (yield _groups(parts, receipt)))

    harmless = {i: replace(one, mode=LOOK) if one.mode is TAKE else one for i, one in charges.items()}
    looks = _parts(harmless, place_of)
    looked = _joined(group, None, looks, (yield _groups(looks, receipt, Action.PEEK)))
    if receipt and looked.stamp and looked.stamp.standing is Standing.REPLAYED:
        # An earlier attempt may have reached only some slots, and one secret must settle them all.
        receipt = replace(receipt, secret=looked.stamp.secret)
    takes = {index: charge for index, charge in charges.items() if charge.mode is TAKE}
    if not looked.admitted:
        spilt = (index for index, take in takes.items() if take.spills and not looked.verdicts[index][0])
        takes = {index: replace(takes[index], mode=FORCE) for index in spilt}
    if not (parts := _parts(takes, place_of)):
        return looked

    outcomes = yield _groups(parts, receipt)
    taken = _joined(group, looked, parts, outcomes)
    undos = [
        {
            index: replace(
                charge,
                mode=UNDO,
                at=outcome.at,
                n=charge.n * (taken.verdicts[index][0] and not _keeps(charge, taken)),
            )
            for index, charge in part.items()
        }
        for part, outcome in zip(parts, outcomes, strict=True)
        if looked.admitted and _is_new(outcome) and not all(_keeps(one, taken) for one in part.values())
    ]
    if undos:
        for index in (index for part in undos for index, undo in part.items() if undo.n):
            taken.verdicts[index] = looked.verdicts[index]
        yield _groups(undos, receipt, Action.REVOKE)
    return taken


def _under_one_id(group: Group, receipt: Receipt, place_of: _PlaceOf) -> _Rounds:
    """The same id with other keys would lead to other slots, so it is first claimed in a slot of its own."""
    claim = replace(receipt, ttl=0)
    (claimed,) = yield [Group([], claim)]
    if stamp := claimed.stamp:
        if stamp.standing is Standing.CONFLICT:
            return Outcome(False, [never(0)] * len(group.charges), claimed.at, stamp=stamp)
        receipt = replace(receipt, secret=stamp.secret)
    outcome = yield from _in_parts(Group(group.charges, receipt), place_of)
    if _is_new(claimed) and (outcome.error or not outcome.admitted):
        yield [Group([], replace(claim, action=Action.REVOKE))]
    return outcome


def _rounds(group: Group, place_of: _PlaceOf) -> _Rounds | None:
    """None for a group that can go as it is."""
    if receipt := group.receipt:
        return _under_one_id(group, receipt, place_of) if receipt.memory else _in_parts(group, place_of)
    spans = len(group.charges) > 1 and len({place_of(charge.key) for charge in group.charges}) > 1
    return _in_parts(group, place_of) if spans else None


async def decide_across_slots(groups: Sequence[Group], place_of: _PlaceOf, decide: Decide) -> list[Outcome]:
    """Decide any groups with a `decide` that takes only groups of one slot."""
    splits = {index: rounds for index, group in enumerate(groups) if (rounds := _rounds(group, place_of))}
    wanted = {index: next(splits[index]) if index in splits else [one] for index, one in enumerate(groups)}
    outcomes = {}
    while wanted:
        answers = iter(await decide([part for parts in wanted.values() for part in parts]))
        received, wanted = {index: [next(answers) for _ in parts] for index, parts in wanted.items()}, {}
        for index, own in received.items():
            try:
                if index in splits:
                    wanted[index] = splits[index].send(own)
                else:
                    outcomes[index] = own[0]
            except StopIteration as finished:
                outcomes[index] = finished.value
    return [outcomes[index] for index in range(len(groups))]
