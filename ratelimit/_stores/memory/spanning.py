"""Lets limiters that each have a memory store of their own be one group."""

from collections.abc import Sequence
from contextlib import ExitStack

from ratelimit._core import Charge, Mode, Outcome, Verdict
from ratelimit._stores.memory.backend import MemoryBackend
from ratelimit._stores.memory.groups import decide_group


def decide_across(homes: Sequence[MemoryBackend], charges: Sequence[Charge]) -> Outcome:
    """Decide a group whose charges each have their own store."""
    home_of = {id(charge): home for charge, home in zip(charges, homes, strict=True)}

    def step(charge: Charge, n: int, mode: Mode) -> Verdict:
        home = home_of[id(charge)]
        return home.step(times[home], charge, n, mode)

    with ExitStack() as locks:
        times = {}
        # One order for everyone, so nobody deadlocks.
        for home in sorted(set(homes), key=lambda home: id(home.lock)):
            locks.enter_context(home.lock)
            times[home] = home.nanoseconds() // 1000
        return decide_group(
            charges, step, times[homes[0]], lambda one: (home_of[id(one)], one.limit.key_prefix, one.key)
        )
