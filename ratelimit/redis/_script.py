"""The Lua script that decides, with the packing of its argument and the unpacking of its reply."""

import time
from collections.abc import Callable, Sequence
from itertools import islice
from struct import Struct
from typing import Any, Final

from ratelimit._base import StoreError
from ratelimit._core import (
    BLOCK,
    REQUIRED,
    Group,
    Outcome,
    RecordReply,
    RecordStatus,
    Rule,
    admits,
    unpack_verdicts,
)
from ratelimit.redis._keyspace import Keyspace
from ratelimit.redis._transport import Command, register, slot_of, with_source

_ALGORITHMS: Final = ("step", "bucket", "fixed_window", "sliding_log", "sliding_counter", "concurrency")
_DIGEST: Final = register(
    *(f"_core/algorithms/{name}" for name in _ALGORITHMS),
    "redis/counters",
    "redis/groups",
    "redis/lines",
    "redis/decide",
)

_HEADER: Final = Struct("<qHH")  # a test's time or 0, the number of rules, the number of groups
_RULE: Final = Struct("<2s4q?")  # algorithm, capacity, count, period, ceiling, whether boundaries follow
_BOUNDARIES: Final = Struct("<4q")
_RECORD_REQUEST: Final = Struct("<BB16s16sqq")  # 255, op, proof, secret, ttl, memory
_TICKET: Final = Struct(
    "<B8s8sqq?B"
)  # 254, id, local line, priority, waited, whether it leaves, how many runs
_RUN: Final = Struct("<3q")  # size, priority, waited
_RECORD_REPLY: Final = Struct("<B16sq")
_CHARGE: Final = Struct("<HBB?qq")  # rule, mode, vote, count_if_denied, n, at; before a group's, their number
_TIME: Final = Struct("<q")


def _packed(rule: Rule, test_time: int) -> bytes:
    tag, calendar = rule.algorithm.tag.encode(), rule.calendar
    head = _RULE.pack(tag, rule.capacity, rule.count, rule.period, rule.ceiling, calendar is not None)
    return (
        head + _BOUNDARIES.pack(*calendar.boundaries(test_time or time.time_ns() // 1000))
        if calendar
        else head
    )


def call(groups: Sequence[Group], keyspace: Keyspace, test_time: int = 0) -> Command:
    numbers: dict[int, int] = {}
    rules, body, keys, strays = [], bytearray(), [], []
    for group in groups:
        if ticket := group.ticket:
            body += _TICKET.pack(
                254, *ticket.digests(), ticket.priority, ticket.waited, ticket.leaves, len(ticket.followers)
            )
            body += b"".join(_RUN.pack(*run) for run in ticket.followers)
        if request := group.record:
            body += _RECORD_REQUEST.pack(
                255, request.op, request.proof, request.secret, request.ttl, request.memory
            )
            keys.append(keyspace.record(request))
            if (
                request.home is None
                and group.charges
                and slot_of(request.name) == slot_of(group.charges[0].key)
            ):
                # A Redis not yet known to be sharded must refuse this, as its receipts have other names.
                strays.append(keyspace.probe(f"{request.name}+"))
        body.append(len(group.charges))
        for charge in group.charges:
            rule = charge.limit.rule
            if (number := numbers.get(id(rule))) is None:
                number = numbers[id(rule)] = len(numbers) + 1
                rules.append(_packed(rule, test_time))
            body += _CHARGE.pack(
                number,
                charge.mode,
                charge.vote,
                charge.count_if_denied,
                charge.n,
                charge.block_for if charge.mode is BLOCK else charge.at,
            )
            keys.append(keyspace.counter(charge.limit, charge.key))
        if ticket:
            keys += [keyspace.line(charge.limit, charge.key) for charge in group.charges]
    keys += strays
    argument = b"".join([_HEADER.pack(test_time, len(rules), len(groups)), *rules, body])
    return b"EVALSHA", _DIGEST, len(keys), *keys, argument


def probe(key: bytes) -> Command:
    """Decides nothing. Unlike PING, it also waits while Redis pauses writes, and it loads the script.

    Proxies and some services refuse a script that declares no key.
    """
    return with_source((b"EVALSHA", _DIGEST, 1, key, _HEADER.pack(0, 0, 0)))


def outcomes(
    groups: Sequence[Group], reply: Any, fall_back: Callable[[Group, StoreError], Outcome]
) -> list[Outcome]:
    packed, errors, record_replies = reply
    (now,) = _TIME.unpack_from(packed)
    verdicts = iter(unpack_verdicts(packed[_TIME.size :]))
    answers = []
    for group in groups:
        if len(charges := group.charges) == 1 and charges[0].vote is REQUIRED:
            verdict = next(verdicts)
            answers.append(Outcome(verdict.allowed, [verdict], now))
        else:
            own = list(islice(verdicts, len(charges)))
            answers.append(Outcome(admits(charges, own), own, now))
    for index, record_reply in record_replies:
        status, secret, open_until = _RECORD_REPLY.unpack(record_reply)
        answers[index].record = RecordReply(RecordStatus(status), secret, open_until)
    for index, message in errors:
        error = StoreError(f"Redis could not decide: {message.decode(errors='replace')}")
        answers[index] = fall_back(groups[index], error)
    return answers
