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
    Charge,
    Group,
    Outcome,
    RecordReply,
    RecordStatus,
    Rule,
    admits,
    unpack_verdicts,
)
from ratelimit.redis._keyspace import Keyspace, key_of_group
from ratelimit.redis._transport import Command, error_for, register, with_source

_ALGORITHMS: Final = ("step", "bucket", "fixed_window", "sliding_log", "sliding_counter", "concurrency")
_DIGEST: Final = register(
    *(f"_core/algorithms/{name}" for name in _ALGORITHMS),
    *(f"_core/deciding/{name}" for name in ("counters", "groups", "lines", "decide")),
)

_HEADER: Final = Struct("<qHHHB")  # a test's time or 0, how many rules, groups and annexes, the first key
_RULE: Final = Struct(
    "<2s5q?"
)  # algorithm, capacity, count, period, ceiling, grain, whether boundaries follow
_ANNEX: Final = Struct("<HH")  # which key is its counter, and its kind or the rule of a former counter
_BLOCK_ANNEX: Final = 0
_MARK_ANNEX: Final = 0xFFFF
_BOUNDARIES: Final = Struct("<4q")
_RECORD_REQUEST: Final = Struct("<BB16s16sqq")  # 255, op, proof, secret, ttl, memory
_TICKET: Final = Struct("<B8sqq?")  # 254, id, priority, waited, whether it leaves
_RECORD_REPLY: Final = Struct("<B16sq")
_CHARGE: Final = Struct("<HBB?qq")  # rule, mode, vote, count_if_denied, n, at; before a group's, their number
_TIME: Final = Struct("<q")


def _packed(rule: Rule, test_time: int) -> bytes:
    tag, calendar = rule.algorithm.tag.encode(), rule.calendar
    head = _RULE.pack(
        tag, rule.capacity, rule.count, rule.period, rule.ceiling, rule.grain, calendar is not None
    )
    return (
        head + _BOUNDARIES.pack(*calendar.boundaries(test_time or time.time_ns() // 1000))
        if calendar
        else head
    )


def annexes_of(charge: Charge, keyspace: Keyspace) -> list[tuple[bytes, Rule | int]]:
    """The keys that go with a charge's counter, each with its kind, or a former counter with its rule."""
    annexes: list[tuple[bytes, Rule | int]] = []
    limit = charge.limit
    if limit.block_prefix:
        annexes.append((keyspace.name(limit.block_prefix, charge.key), _BLOCK_ANNEX))
    if former := limit.former:
        annexes.append((keyspace.name(former.key_prefix, charge.key), former.rule))
        annexes.append((keyspace.name(limit.taken_prefix, charge.key), _MARK_ANNEX))
    return annexes


def call(
    groups: Sequence[Group], keyspace: Keyspace, test_time: int, *, routed: bool, annexed: bool
) -> Command:
    """If `routed`, the first key depends only on the caller's key, because a proxy picks a shard by it."""
    numbers: dict[int, int] = {}
    rules, body, annexes, annex_keys = [], bytearray(), bytearray(), []
    keys = [keyspace.probe(key_of_group(groups[0]))] if routed else []

    def number_of(rule: Rule) -> int:
        if (number := numbers.get(id(rule))) is None:
            number = numbers[id(rule)] = len(numbers) + 1
            rules.append(_packed(rule, test_time))
        return number

    for group in groups:
        if ticket := group.ticket:
            body += _TICKET.pack(254, ticket.digest(), ticket.priority, ticket.waited, ticket.leaves)
        if request := group.record:
            body += _RECORD_REQUEST.pack(
                255, request.op, request.proof, request.secret, request.ttl, request.memory
            )
            keys.append(keyspace.record(request))
        body.append(len(group.charges))
        for charge in group.charges:
            limit, key = charge.limit, charge.key
            body += _CHARGE.pack(
                numbers.get(id(limit.rule)) or number_of(limit.rule),
                charge.mode,
                charge.vote,
                charge.count_if_denied,
                charge.n,
                charge.block_for if charge.mode is BLOCK else charge.at,
            )
            keys.append(keyspace.name(limit.key_prefix, key))
            has_annexes = annexed and (limit.block_prefix or limit.former)
            for name, kind in annexes_of(charge, keyspace) if has_annexes else ():
                annexes += _ANNEX.pack(len(keys), kind if isinstance(kind, int) else number_of(kind))
                annex_keys.append(name)
        if ticket:
            keys += [keyspace.line(charge.limit, charge.key) for charge in group.charges]
    keys += annex_keys
    header = _HEADER.pack(test_time, len(rules), len(groups), len(annex_keys), 1 + routed)
    argument = b"".join([header, *rules, annexes, body])
    return b"EVALSHA", _DIGEST, len(keys), *keys, argument


def probe(key: bytes) -> Command:
    """Decides nothing. Unlike PING, it also waits while Redis pauses writes, and it loads the script.

    Proxies and some services refuse a script that declares no key.
    """
    return with_source((b"EVALSHA", _DIGEST, 1, key, _HEADER.pack(0, 0, 0, 0, 1)))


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
        error = error_for(f"Redis could not decide: {message.decode(errors='replace')}")
        answers[index] = fall_back(groups[index], error)
    return answers
