"""Wait, for every limiter: ask, sleep for `retry_after`, ask again.

Waiters on one key stand in a line, and only the first one polls. That keeps them in order, keeps
small costs from starving a large one, and makes a herd cost about two calls a waiter.
"""

import itertools
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeVar

from ratelimit._algorithms.step import LOOK, TAKE, Mode
from ratelimit._errors import ExceedsLimitError, InvalidNError, WaitCancelledError, WaitTimeoutError
from ratelimit._keys import check_n
from ratelimit._local import PerProcess
from ratelimit._result import Result
from ratelimit._runtime import Runtime, Signal
from ratelimit._time import SECOND, Duration, microseconds

R = TypeVar("R", bound=Result)

_CANCEL_POLL: Final = 0.02  # A thread cannot sleep on two events at once.
_MAX_RELEASED: Final = 64


@dataclass(eq=False)
class _Waiter:
    cost: int
    deadline: float
    signal: Signal
    cancel: threading.Event | None
    released: bool = False
    """There was room for this waiter and all ahead of it, so it need not wait for its turn."""
    asleep: bool = False

    def check_cancel(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise WaitCancelledError("the wait was cancelled")

    def check_deadline(self, until: float) -> None:
        if until > self.deadline:
            needed = max(until - time.monotonic(), 0)
            raise WaitTimeoutError(f"the limit has no room within the timeout (none for {needed:.3f} s)")

    def check_denial(self, denial: Result) -> float:
        """Return when to ask again, unless waiting cannot help."""
        if (failure := denial._verdict[5]) and failure.closed:
            raise type(failure.error)(*failure.error.args) from failure.error
        if not denial.retry_after:
            raise ExceedsLimitError(f"the cost is above the limit of {denial.limit}, so it can never fit")
        until = time.monotonic() + denial.retry_after
        self.check_deadline(until)
        return until

    async def sleep(self, until: float) -> None:
        self.asleep = True
        while not self.signal.raised and (left := until - time.monotonic()) > 0:
            self.check_cancel()
            await self.signal.wait(left if self.cancel is None else min(left, _CANCEL_POLL))
        self.asleep = False


@dataclass
class _Line:
    waiters: dict[_Waiter, None] = field(default_factory=dict)
    closed_until: float = 0.0
    """When the first waiter will ask again; 0 while nobody in this line has been denied."""


class _Lines:
    def __init__(self) -> None:
        # Reentrant, because collecting an abandoned task runs its `leave` at any point.
        self._lock = threading.RLock()
        self._lines: dict[Hashable, _Line] = {}

    def join(self, place: Hashable, waiter: _Waiter) -> _Line:
        with self._lock:
            line = self._lines.setdefault(place, _Line())
            line.waiters[waiter] = None
            return line

    def is_first(self, line: _Line, waiter: _Waiter) -> bool:
        with self._lock:
            return next(iter(line.waiters)) is waiter

    def close(self, line: _Line, until: float) -> None:
        with self._lock:
            line.closed_until = until
            for waiter in list(line.waiters):
                if waiter.deadline < until:
                    waiter.signal.set()

    def leave(self, place: Hashable, line: _Line, waiter: _Waiter, room: int) -> None:
        with self._lock:
            was_first = self.is_first(line, waiter)
            del line.waiters[waiter]
            if not line.waiters:
                del self._lines[place]
            elif was_first:
                line.closed_until = min(line.closed_until, time.monotonic())
                next(iter(line.waiters)).signal.set()
                for behind in list(itertools.islice(line.waiters, _MAX_RELEASED)):
                    if (room := room - behind.cost) < 0:
                        break
                    behind.released = True
                    behind.signal.set()

    def everyone(self) -> list[_Waiter]:
        with self._lock:
            return [waiter for line in self._lines.values() for waiter in line.waiters]


_lines = PerProcess(_Lines)


async def wait(
    runtime: Runtime,
    place: Hashable,
    ask: Callable[[Mode], Awaitable[R]],
    costs: Sequence[int],
    timeout: Duration | None,
    cancel: threading.Event | None = None,
) -> R:
    """Return the first allowed answer of `ask`. Waiters with an equal `place` share a line."""
    if (least := min(map(check_n, costs))) <= 0:
        raise InvalidNError(f"n must be positive, not {least}")
    patience = math.inf if timeout in (None, math.inf) else microseconds(timeout, "timeout") / SECOND
    waiter = _Waiter(max(costs), time.monotonic() + patience, runtime.signal(), cancel)
    lines, room = _lines.get(), 0
    line = lines.join(place, waiter)
    try:
        # A cost that can never fit is refused now, not when its turn comes.
        if waiter.cost > 1 and not lines.is_first(line, waiter) and not (answer := await ask(LOOK)):
            waiter.check_denial(answer)
        while True:
            waiter.signal.clear()
            waiter.check_cancel()
            first, now = lines.is_first(line, waiter), time.monotonic()
            last_chance = now >= waiter.deadline and not line.closed_until
            if first or waiter.released or last_chance:
                waiter.released = False
                if answer := await ask(TAKE):
                    room = _MAX_RELEASED * waiter.cost if answer.degraded else answer.remaining
                    return answer
                until = waiter.check_denial(answer)
                if first:
                    lines.close(line, until)
                    await waiter.sleep(until)
            else:
                waiter.check_deadline(max(now, line.closed_until))
                await waiter.sleep(waiter.deadline)
    finally:
        lines.leave(place, line, waiter, room)


def wake_all() -> None:
    for waiter in _lines.get().everyone():
        waiter.signal.set()


def waiting() -> int:
    """How many waiters are asleep, which tells a test when to move its clock."""
    return sum(waiter.asleep and not waiter.signal.raised for waiter in _lines.get().everyone())
