"""Wait, for every limiter: ask, sleep for `retry_after`, ask again.

Waiters on one key stand in a line, and only the first one polls. That keeps them in order, keeps
small costs from starving a large one, and makes a herd cost about two calls a waiter.

An event loop can stop or close with tasks still in line, and tells nobody. So a task has its place
only while its loop runs, and the foremost waiter of each other loop, and of the threads, keeps watch.
"""

import heapq
import itertools
import math
import threading
import time
from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final, TypeVar

from ratelimit._base import (
    ON_ADVANCE,
    SECOND,
    Duration,
    ExceedsLimitError,
    InvalidNError,
    WaitCancelledError,
    WaitTimeoutError,
    microseconds,
)
from ratelimit._core import LOOK, TAKE, Mode, Result, check_n, verdict_of
from ratelimit._runtime import PerProcess, Runtime, Signal

R = TypeVar("R", bound=Result)

_CANCEL_POLL: Final = 0.02  # A thread cannot sleep on two events at once.
_WATCH_INTERVAL: Final = 0.1
_MAX_RELEASED: Final = 64
_ARRIVAL: Final = attrgetter("arrival")


@dataclass(eq=False)
class _Waiter:
    cost: int
    deadline: float
    signal: Signal
    cancel: threading.Event | None
    released: bool = False
    """There was room for this waiter and all ahead of it, so it need not wait for its turn."""
    asleep: bool = False
    arrival: int = 0

    def check_cancel(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise WaitCancelledError("the wait was cancelled")

    def check_deadline(self, until: float) -> None:
        if until > self.deadline:
            needed = max(until - time.monotonic(), 0)
            raise WaitTimeoutError(f"the limit has no room within the timeout (none for {needed:.3f} s)")

    def check_denial(self, denial: Result) -> float:
        """Return when to ask again, unless waiting cannot help."""
        if (failure := verdict_of(denial).failure) and failure.closed:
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
    by_loop: dict[AbstractEventLoop | None, dict[_Waiter, None]] = field(default_factory=dict)
    """The waiters of each event loop in order of arrival, with the threads under None."""
    first: _Waiter | None = None
    closed_until: float = 0.0
    """When the first waiter will ask again; 0 while nobody in this line has been denied."""

    def in_order(self, most: int | None = None) -> Iterator[_Waiter]:
        """The waiters that can run now, from the front."""
        fronts = [
            list(itertools.islice(waiters, most))
            for loop, waiters in list(self.by_loop.items())
            if loop is None or loop.is_running()
        ]
        return itertools.islice(fronts[0] if len(fronts) == 1 else heapq.merge(*fronts, key=_ARRIVAL), most)

    def everyone(self) -> list[_Waiter]:
        return [waiter for waiters in list(self.by_loop.values()) for waiter in list(waiters)]

    def drop_closed_loops(self) -> None:
        for loop in list(self.by_loop):
            if loop is not None and loop.is_closed():
                self.by_loop.pop(loop, None)

    def find_first(self) -> _Waiter | None:
        if (first := next(self.in_order(1), None)) is not self.first:
            self.first, self.closed_until = first, min(self.closed_until, time.monotonic())
        return first


class _Lines:
    def __init__(self) -> None:
        # Reentrant, because collecting an abandoned task runs its `leave` at any point.
        self._lock = threading.RLock()
        self._lines: dict[Hashable, _Line] = {}
        self._arrivals = itertools.count()

    def join(self, place: Hashable, waiter: _Waiter) -> _Line:
        with self._lock:
            waiter.arrival = next(self._arrivals)
            line = self._lines.setdefault(place, _Line())
            line.by_loop.setdefault(waiter.signal.loop, {})[waiter] = None
            return line

    def is_first(self, line: _Line, waiter: _Waiter) -> bool:
        with self._lock:
            return line.find_first() is waiter

    def keeps_watch(self, line: _Line, waiter: _Waiter) -> bool:
        with self._lock:
            return next(iter(line.by_loop[waiter.signal.loop])) is waiter

    def close(self, line: _Line, until: float) -> None:
        with self._lock:
            line.closed_until = until
            for waiter in line.everyone():
                if waiter.deadline < until:
                    waiter.signal.set()

    def leave(self, place: Hashable, line: _Line, waiter: _Waiter, room: int) -> None:
        with self._lock:
            if (peers := line.by_loop.get(waiter.signal.loop)) is None:
                return  # Its loop has closed, and it was dropped.
            was_first, was_foremost = self.is_first(line, waiter), self.keeps_watch(line, waiter)
            del peers[waiter]
            if not peers:
                del line.by_loop[waiter.signal.loop]
            elif was_foremost:
                next(iter(peers)).signal.set()
            line.drop_closed_loops()
            if not line.by_loop:
                self._lines.pop(place, None)
            elif was_first and (first := line.find_first()):
                first.signal.set()
                for behind in line.in_order(min(room, _MAX_RELEASED)):
                    if (room := room - behind.cost) < 0:
                        break
                    behind.released = True
                    behind.signal.set()

    def everyone(self) -> list[_Waiter]:
        with self._lock:
            return [waiter for line in list(self._lines.values()) for waiter in line.everyone()]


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
                next_look = now + _WATCH_INTERVAL if lines.keeps_watch(line, waiter) else math.inf
                await waiter.sleep(min(waiter.deadline, next_look))
    finally:
        lines.leave(place, line, waiter, room)


def _wake_all() -> None:
    for waiter in _lines.get().everyone():
        waiter.signal.set()


ON_ADVANCE.append(_wake_all)


def waiting() -> int:
    """How many waiters are asleep, which tells a test when to move its clock."""
    return sum(waiter.asleep and not waiter.signal.raised for waiter in _lines.get().everyone())
