"""All-or-nothing groups with a key and a cost for each limiter: `take_all`, `check_all`, `wait_all`."""

import threading
from collections.abc import Iterable
from typing import TypeAlias

from ratelimit._algorithms.step import LOOK, TAKE, Mode
from ratelimit._constructors import Local, members_of
from ratelimit._gate import StoreGate
from ratelimit._keys import read_charge
from ratelimit._result import MultiResult
from ratelimit._runtime import BLOCKING, Runtime, finish
from ratelimit._time import Duration
from ratelimit._waiting import wait

Charges: TypeAlias = Iterable[tuple[Local, str | None] | tuple[Local, str | None, int]]


class LocalGroup:
    def __init__(self, runtime: Runtime, charges: Charges) -> None:
        self._runtime = runtime
        members, self._costs = [], []
        for limiter, key, n in map(read_charge, charges):
            for member in members_of(limiter, runtime):
                if member.keyed and not key:
                    raise ValueError("ratelimit: a keyed limiter needs a key; only a single one takes None")
                members.append(member)
                self._costs.append((key, n))
        self._gate = StoreGate(members, keyed=True)

    async def decide(self, mode: Mode) -> MultiResult:
        names = (member.limit.name for member in self._gate.members)
        return MultiResult(names, await self._gate.charge(self._runtime, self._costs, mode))

    async def wait(self, timeout: Duration | None, cancel: threading.Event | None) -> MultiResult:
        keys, costs = zip(*self._costs, strict=True)
        return await wait(self._runtime, self._gate.place_of(keys), self.decide, costs, timeout, cancel)


def take_all(charges: Charges) -> MultiResult:
    """Charge every (limiter, key, n) if all fit, and none otherwise. A single limiter's key is None."""
    return finish(LocalGroup(BLOCKING, charges).decide(TAKE))


def check_all(charges: Charges) -> MultiResult:
    """Say whether `take_all` would succeed, and charge nothing."""
    return finish(LocalGroup(BLOCKING, charges).decide(LOOK))


def wait_all(
    charges: Charges, *, timeout: Duration | None = None, cancel: threading.Event | None = None
) -> MultiResult:
    """`take_all` as soon as it succeeds, or raise as `wait` does, with nothing charged."""
    return finish(LocalGroup(BLOCKING, charges).wait(timeout, cancel))
