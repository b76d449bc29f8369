"""The fixed window: a count that starts again at each multiple of the period since the Unix epoch."""

from struct import Struct

from ratelimit._algorithms.step import FORCE, LOOK, TAKE, Algorithm, Mode, Rule
from ratelimit._result import Verdict

# Expiry, last change, first charge, units used.
_STATE = Struct(">4q")
_pack, _unpack = _STATE.pack, _STATE.unpack


def step(
    rule: Rule, state: bytes | None, now: int, n: int, mode: Mode, at: int
) -> tuple[Verdict, bytes | None]:
    capacity, period = rule.capacity, rule.period
    expires, then, since, used = (0, 0, 0, 0) if state is None else _unpack(state)
    stamp = max(now, then)
    start = stamp - stamp % period
    end = start + period
    if now >= expires or then < start:
        expires, since, used = end, now, 0

    changed = False
    if mode is TAKE:
        if used + n <= capacity:
            used, n, changed = used + n, 0, True
    elif mode is not LOOK:
        if mode is FORCE:
            used = min(used + n, rule.ceiling)
        elif at >= since:
            used = max(used - n, 0)
        n, changed = 0, True

    state = None
    if changed:
        expires = end if used else stamp
        state = _pack(expires, stamp, since, used)
    left = capacity - used
    if n <= left:
        return (True, capacity, left, 0, end, None), state
    end = min(end, expires)
    return (False, capacity, left, end - now, end, None), state


FIXED_WINDOW = Algorithm("fw", step)
