"""All-or-nothing groups with a key and a cost for each limiter: `take_all`, `check_all`, `wait_all`."""

import threading
from collections.abc import Iterable
from typing import TypeAlias

from ratelimit._base import BadValueError, Duration
from ratelimit._core import LOOK, SHARED_KEY, TAKE, MultiResult, read_charge
from ratelimit._engine import NO_OPTIONS, GroupCall
from ratelimit._limiters.constructors import LocalLimiter, engine_over, parts_of
from ratelimit._runtime import BLOCKING, Runtime, run_sync

Charges: TypeAlias = Iterable[tuple[LocalLimiter, str | None] | tuple[LocalLimiter, str | None, int]]


def group_call(runtime: Runtime, charges: Charges) -> GroupCall:
    wanted = [
        (part, key, n) for limiter, key, n in map(read_charge, charges) for part in parts_of(limiter, runtime)
    ]
    if any(part.keyed and not key for part, key, _ in wanted):
        raise BadValueError("a keyed limiter needs a key; only a single one takes None")
    engine, members = engine_over([part for part, _, _ in wanted], [key for _, key, _ in wanted])
    costs = [
        (member.name, key if member.keyed else SHARED_KEY, n)
        for member, (_, key, n) in zip(members, wanted, strict=True)
    ]
    return GroupCall(runtime, engine, costs, NO_OPTIONS, [member.label for member in members])


def take_all(charges: Charges) -> MultiResult:
    """Charge every (limiter, key, n) if all fit, and none otherwise. A single limiter's key is None."""
    return run_sync(group_call(BLOCKING, charges).decide(TAKE))


def check_all(charges: Charges) -> MultiResult:
    """Say whether `take_all` would succeed, and charge nothing."""
    return run_sync(group_call(BLOCKING, charges).decide(LOOK))


def wait_all(
    charges: Charges,
    *,
    timeout: Duration | None = None,
    priority: int = 0,
    cancel: threading.Event | None = None,
) -> MultiResult:
    """`take_all` as soon as it succeeds, or raise as `wait` does, with nothing charged."""
    return run_sync(group_call(BLOCKING, charges).wait(timeout, priority, cancel))
