"""The sliding window log: exact, with one entry a call.

An entry is a time and the running total of units up to it, so that both "how much is in the window"
and "when has enough left it" are binary searches. Entry 0 holds the expiry and the total before the
first entry. Unlike the other states, a log is changed in place: copying a long one is slow.
"""

from bisect import bisect_left
from struct import Struct

from ratelimit._algorithms.step import FORCE, LATEST, LOOK, TAKE, Algorithm, Mode, Rule
from ratelimit._result import Verdict

_ENTRY = Struct(">2q")
_SIZE = _ENTRY.size
_pack, _read = _ENTRY.pack, _ENTRY.unpack_from

# Totals wrap, so that a key that is never idle cannot outgrow Lua's exact numbers.
_WRAP = 2**52


def _last_until(log: bytearray, time: int) -> int:
    """The index of the last entry made at or before `time`, or 0."""
    return bisect_left(range(_SIZE, len(log), _SIZE), True, key=lambda offset: _read(log, offset)[0] > time)


def _first_reaching(log: bytearray, after: int, units: int) -> int:
    """The index at which the entries behind `after` add up to `units`."""
    base = _read(log, after * _SIZE)[1]
    offsets = range(0, len(log), _SIZE)
    return bisect_left(offsets, units, after, key=lambda offset: (_read(log, offset)[1] - base) % _WRAP)


def _refund(log: bytearray, n: int, at: int) -> int:
    """Take up to n units out of the entries made at `at`, newest first, and return how many."""
    before, last = 0 if at == LATEST else _last_until(log, at - 1), _last_until(log, at)
    base = _read(log, before * _SIZE)[1]
    held = (_read(log, last * _SIZE)[1] - base) % _WRAP
    n = min(n, held)
    if n:
        cut = _first_reaching(log, before, held - n)
        later = _ENTRY.iter_unpack(log[(last + 1) * _SIZE :])
        kept = _pack(_read(log, cut * _SIZE)[0], (base + held - n) % _WRAP)
        log[cut * _SIZE :] = kept + b"".join(_pack(time, (total - n) % _WRAP) for time, total in later)
    return n


def step(
    rule: Rule, log: bytearray | None, now: int, n: int, mode: Mode, at: int
) -> tuple[Verdict, bytearray | None]:
    capacity, period = rule.capacity, rule.period
    if log is None or len(log) == _SIZE or now >= (head := _read(log))[0]:
        log = bytearray(_SIZE)
        stamp = expires = now
        gone = base = total = 0
    else:
        expires, base = head
        then, total = _read(log, -_SIZE)
        stamp = then if now < then else now
        gone = 0
        if _read(log, _SIZE)[0] <= stamp - period:
            gone = _last_until(log, stamp - period)
            base = _read(log, gone * _SIZE)[1]
    used = (total - base) % _WRAP

    changed = used + n <= capacity if mode is TAKE else mode is not LOOK
    if changed:
        if gone:
            del log[: gone * _SIZE]
        if mode is TAKE or mode is FORCE:
            if used + n > rule.ceiling:
                n = rule.ceiling - used
            if n:
                log += _pack(stamp, (total + n) % _WRAP)
            used += n
        else:
            used -= _refund(log, n, at)
        expires = _read(log, -_SIZE)[0] + period if used else now
        log[:_SIZE] = _pack(expires, base)
        n = gone = 0

    left = capacity - used
    if n <= left:
        return (True, capacity, left, 0, 0, None), log if changed else None
    fits = min(_read(log, _first_reaching(log, gone, n - left) * _SIZE)[0] + period, expires)
    return (False, capacity, left, fits - now, fits, None), log if changed else None


SLIDING_LOG = Algorithm("sl", step)
