"""The one Lua script, with the packing of its argument and the unpacking of its reply."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from itertools import islice, repeat
from operator import add
from struct import Struct
from typing import Any, Final

from ratelimit._charges import REQUIRED, Group, Outcome, admits
from ratelimit._errors import StoreError
from ratelimit._result import Verdict
from ratelimit.redis._keyspace import Keyspace
from ratelimit.redis._link import Command

_PARTS: Final = (
    "_algorithms/step.lua",
    "_algorithms/bucket.lua",
    "_algorithms/fixed_window.lua",
    "_algorithms/sliding_log.lua",
    "_algorithms/sliding_counter.lua",
    "redis/decide.lua",
)
_SOURCE: Final = b"".join(files("ratelimit").joinpath(part).read_bytes() for part in _PARTS)
_DIGEST: Final = hashlib.sha1(_SOURCE, usedforsecurity=False).hexdigest().encode()

_HEADER: Final = Struct("<qHH")  # a test's time or 0, the number of rules, the number of groups
_RULE: Final = Struct("<2s4q")  # algorithm, capacity, count, period, ceiling
_CHARGE: Final = Struct("<HBB?qq")  # rule, mode, vote, spills, n, at; before a group's, their number
_TIME: Final = Struct("<q")
_VERDICT: Final = Struct("<?4q")


def call(groups: Sequence[Group], keyspace: Keyspace, test_time: int = 0) -> Command:
    numbers: dict[int, int] = {}
    rules, body, keys = [], bytearray(), []
    for group in groups:
        body.append(len(group.charges))
        for charge in group.charges:
            rule = charge.limit.rule
            if (number := numbers.get(id(rule))) is None:
                number = numbers[id(rule)] = len(numbers) + 1
                tag = rule.algorithm.tag.encode()
                rules.append(_RULE.pack(tag, rule.capacity, rule.count, rule.period, rule.ceiling))
            body += _CHARGE.pack(number, charge.mode, charge.vote, charge.spills, charge.n, charge.at)
            keys.append(keyspace.counter(charge.limit, charge.key))
    argument = b"".join([_HEADER.pack(test_time, len(rules), len(groups)), *rules, body])
    return b"EVALSHA", _DIGEST, len(keys), *keys, argument


def with_source(command: Command) -> Command:
    """The same call, for a Redis that does not have the script."""
    return b"EVAL", _SOURCE, *command[2:]


PROBE: Final = with_source((b"EVALSHA", _DIGEST, 0, _HEADER.pack(0, 0, 0)))
"""Decides nothing. Unlike PING, it also waits while Redis pauses writes, and it loads the script."""


def outcomes(
    groups: Sequence[Group], reply: Any, fall_back: Callable[[Group, StoreError], Outcome]
) -> list[Outcome]:
    packed, errors = reply
    (now,) = _TIME.unpack_from(packed)
    verdicts: Iterator[Verdict] = map(add, _VERDICT.iter_unpack(packed[_TIME.size :]), repeat((None,)))
    answers = []
    for group in groups:
        if len(charges := group.charges) == 1 and charges[0].vote is REQUIRED:
            verdict = next(verdicts)
            answers.append(Outcome(verdict[0], [verdict], now))
        else:
            own = list(islice(verdicts, len(charges)))
            answers.append(Outcome(admits(charges, own), own, now))
    for index, message in errors:
        error = StoreError(f"Redis could not decide: {message.decode(errors='replace')}")
        answers[index] = fall_back(groups[index], error)
    return answers
