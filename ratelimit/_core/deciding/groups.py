"""Decides a group, all or nothing, and keeps its record."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from struct import Struct
from typing import Final, NamedTuple, TypeAlias

from ratelimit._core.algorithms.step import FORCE, LOOK, REFUND, TAKE, Mode, State
from ratelimit._core.charges import Charge, Outcome, admits
from ratelimit._core.deciding.transaction import Transaction
from ratelimit._core.records import RecordOp, RecordReply, RecordRequest, RecordStatus
from ratelimit._core.verdicts import Verdict, named, never, pack_verdicts, unpack_verdicts

Step: TypeAlias = Callable[[Charge, int, Mode], Verdict]
"""Applies a charge with that n and mode."""

_HEAD: Final = Struct(">4q16s16s")


def decide_group(charges: Sequence[Charge], step: Step, now: int) -> Outcome:
    landed = {
        i: step(charge, charge.n, charge.mode) for i, charge in enumerate(charges) if not charge.mode.asks
    }
    if len(landed) == len(charges):
        return Outcome(admits(charges, verdicts := list(landed.values())), verdicts, now)
    claimed: dict[str, int] = {}
    verdicts = []
    for index, charge in enumerate(charges):
        if (verdict := landed.get(index)) is None:
            name = charge.limit.key_prefix + charge.key
            claimed[name] = claimed.get(name, 0) + charge.n
            verdict = step(charge, claimed[name], LOOK)
        verdicts.append(verdict)
    admitted = admits(charges, verdicts)
    for index, charge in enumerate(charges):
        if charge.mode is TAKE and (
            admitted if (fits := verdicts[index].allowed) else charge.count_if_denied
        ):
            _, limit, left, wait, reset, _, _ = step(charge, charge.n, TAKE if fits else FORCE)
            # Keep the first verdict: alone this charge might fit, though not after the others on its key.
            verdicts[index] = named((fits, limit, left, wait, reset, verdicts[index].reason, None))
    return Outcome(admitted, verdicts, now)


class Record(NamedTuple):
    """What is remembered of an admitted group."""

    remembered_until: int
    open_until: int
    at: int
    proof: bytes
    secret: bytes
    verdicts: Sequence[Verdict]

    @classmethod
    def read(cls, state: State | None, now: int) -> "Record | None":
        if state is None or now >= (head := _HEAD.unpack_from(state))[0]:
            return None
        return cls._make((*head[1:], unpack_verdicts(state[_HEAD.size :])))

    def packed(self) -> bytes:
        head = _HEAD.pack(max(self.remembered_until, self.open_until), *self[:-1])
        return head + pack_verdicts(self.verdicts)


def is_open(record: State, now: int) -> bool:
    """Whether a stored record is that of a reservation which can still be settled."""
    return bool(now < _HEAD.unpack_from(record)[2])


def decide_with_record(
    transaction: Transaction, charges: Sequence[Charge], request: RecordRequest, step: Step, now: int
) -> Outcome:
    before = Record.read(transaction.get("record", request.name), now)
    outcome, after = _decide_on(charges, request, before, step, now)
    if after is not before:
        if after and max(after.open_until, after.remembered_until) > now:
            transaction.put("record", request.name, after.packed())
        else:
            transaction.delete("record", request.name)
    return outcome


def _decide_on(
    charges: Sequence[Charge], request: RecordRequest, record: Record | None, step: Step, now: int
) -> tuple[Outcome, Record | None]:
    """Return the outcome, and the record as it should be kept."""
    if not request.amends:
        if record is None:
            return _decide_first(charges, request, step, now)
        if record.proof != request.proof:
            return _refusal(charges, RecordStatus.CONFLICT, now), record
        reply = RecordReply(RecordStatus.REPLAYED, record.secret, record.open_until)
        return Outcome(True, list(record.verdicts), now, record=reply), record
    if record is None or (record.proof, record.secret) != (request.proof, request.secret):
        return _refusal(charges, RecordStatus.VOID, now), record
    if now >= record.open_until and request.op is not RecordOp.REVOKE:
        return _refusal(charges, RecordStatus.VOID, now), record

    open_until = max(record.open_until, now + request.ttl) if request.op is RecordOp.RENEW else 0
    verdicts = []
    for charge, (counted, *_) in zip(charges, record.verdicts, strict=True):
        own = replace(charge, at=record.open_until if charge.limit.is_concurrency else record.at)
        if open_until and counted and charge.limit.is_concurrency:
            step(own, charge.n, REFUND)
            verdicts.append(step(replace(own, at=open_until), charge.n, FORCE))
        else:
            verdicts.append(
                step(own, charge.n, charge.mode) if counted and not open_until else step(own, 0, LOOK)
            )
    reply = RecordReply(RecordStatus.DONE, record.secret, open_until)
    kept = None if request.op is RecordOp.REVOKE else record._replace(open_until=open_until)
    return Outcome(admits(charges, verdicts), verdicts, now, record=reply), kept


def _decide_first(
    charges: Sequence[Charge], request: RecordRequest, step: Step, now: int
) -> tuple[Outcome, Record | None]:
    open_until = now + request.ttl if request.ttl else 0
    outcome = decide_group(
        [replace(one, at=open_until) if one.limit.is_concurrency else one for one in charges], step, now
    )
    outcome.record = RecordReply(RecordStatus.DONE, request.secret, open_until)
    if not (outcome.admitted and request.op is RecordOp.ISSUE):
        return outcome, None
    return outcome, Record(
        now + request.memory, open_until, now, request.proof, request.secret, outcome.verdicts
    )


def _refusal(charges: Sequence[Charge], status: RecordStatus, now: int) -> Outcome:
    verdicts = [never(0)] * len(charges)
    return Outcome(admits(charges, verdicts), verdicts, now, record=RecordReply(status))
