"""Decides a batch of groups, each with its record and its ticket, over any store's transaction."""

from collections.abc import Sequence

from ratelimit._core.charges import REQUIRED, Group, Outcome, admits
from ratelimit._core.deciding.counters import Counters
from ratelimit._core.deciding.groups import Step, decide_group, decide_with_record
from ratelimit._core.deciding.lines import Turn, line_of
from ratelimit._core.deciding.transaction import Transaction


def decide(
    transaction: Transaction, groups: Sequence[Group], now: int, step: Step | None = None
) -> list[Outcome]:
    """`step` is for groups whose counters are not all in the transaction's store."""
    step, outcomes = step or Counters(transaction, now).step, []
    for group in groups:
        charges, record = group.charges, group.record
        if len(charges) == 1 and not (record or group.ticket or (charge := charges[0]).count_if_denied):
            # Alone, a charge need not be looked at before it is taken.
            verdicts = [step(charge, charge.n, charge.mode)]
            admitted = verdicts[0].allowed if charge.vote is REQUIRED else admits(charges, verdicts)
            outcomes.append(Outcome(admitted, verdicts, now))
            continue
        turn = group.ticket and Turn(transaction, group.ticket, charges, step, now)
        own_step = turn.step if turn else step
        if record:
            outcomes.append(decide_with_record(transaction, charges, record, own_step, now))
        else:
            outcomes.append(decide_group(charges, own_step, now))
        if turn:
            turn.finish()
    return outcomes


def names_of(groups: Sequence[Group]) -> set[str]:
    """Return the name of every state that `decide` may read, for a store that must fetch them first."""
    names = {group.record.name for group in groups if group.record}
    for group in groups:
        for charge in group.charges:
            limit, key = charge.limit, charge.key
            names.add(limit.key_prefix + key)
            if limit.block_prefix:
                names.add(limit.block_prefix + key)
            if limit.former:
                names.update((limit.former.key_prefix + key, limit.taken_prefix + key))
            if group.ticket:
                names.add(line_of(charge))
    return names
