"""Wait, for every limiter: ask, sleep for `retry_after`, and ask again.

Waiters go by priority and then by arrival. They stand in two lines. In `local_line.py` stand those of this
process, and only the first of them asks. Its calls carry a ticket, which holds its place among other
processes in the store's own line.
"""

import asyncio
import math
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from typing import Final, Generic, TypeAlias, TypeVar

from ratelimit._base import (
    SECOND,
    BadValueError,
    Duration,
    ExceedsLimitError,
    InvalidNError,
    RateLimitError,
    WaitCancelledError,
    WaitTimeoutError,
    microseconds,
)
from ratelimit._core import LONGEST_SLEEP, LOOK, TAKE, Mode, Result, Ticket, check_n, verdict_of
from ratelimit._engine.local_line import LINES, MAX_RELEASED, LocalLine, Waiter
from ratelimit._runtime import Runtime

R = TypeVar("R", bound=Result)

Ask: TypeAlias = Callable[[Mode, Ticket | None], Awaitable[R]]

_CANCEL_POLL: Final = 0.02  # A thread cannot sleep on two events at once.
_WATCH_INTERVAL: Final = 0.1
_MAX_PRIORITY: Final = 2**31 - 1


def check_priority(priority: int) -> int:
    if not isinstance(priority, int) or abs(priority) > _MAX_PRIORITY:
        raise BadValueError(f"priority must be a whole number between -2^31 and 2^31, not {priority!r}")
    return int(priority)


def _earliest_room(denial: Result) -> float:
    """When there is room at the earliest, or 0 if that is not known. Raises if waiting cannot help."""
    if (failure := verdict_of(denial).failure) and failure.closed:
        raise type(failure.error)(*failure.error.args) from failure.error
    if not denial.retry_after:
        raise ExceedsLimitError(f"the cost is above the limit of {denial.limit}, so it can never fit")
    return time.monotonic() + denial.retry_after if denial.reason in ("limit", "blocked") else 0.0


class _Wait(Generic[R]):
    def __init__(self, ask: Ask[R], waiter: Waiter, priority: int, cancel: threading.Event | None) -> None:
        self._ask, self._waiter, self._cancel = ask, waiter, cancel
        self._ticket, self._began = Ticket(secrets.token_hex(8), priority), time.monotonic()
        self._holds_ticket = False

    def _check_cancel(self) -> None:
        if self._cancel is not None and self._cancel.is_set():
            raise WaitCancelledError("the wait was cancelled")

    def _check_deadline(self, earliest_room: float) -> None:
        if max(earliest_room, now := time.monotonic()) > self._waiter.deadline:
            needed = f" (none for {earliest_room - now:.3f} s)" if earliest_room > now else ""
            raise WaitTimeoutError(f"the limit has no room within the timeout{needed}")

    async def _sleep(self, seconds: float) -> None:
        waiter, until = self._waiter, min(time.monotonic() + seconds, self._waiter.deadline)
        waiter.asleep = True
        while not waiter.signal.raised and (left := until - time.monotonic()) > 0:
            self._check_cancel()
            await waiter.signal.wait(left if self._cancel is None else min(left, _CANCEL_POLL))
        waiter.asleep = False

    async def run(self, line: LocalLine) -> R:
        waiter, waited = self._waiter, 0
        # A cost that can never fit, or not in time, is refused now and not when its turn comes.
        if waiter.cost > 1 and not line.is_first(waiter):
            if not (answer := await self._ask(LOOK, None)):
                self._check_deadline(_earliest_room(answer))
            waited = self._waited()
        while True:
            waiter.signal.clear()
            self._check_cancel()
            first = line.is_first(waiter)
            last_chance = time.monotonic() >= waiter.deadline and not line.was_denied
            if first or waiter.released or last_chance:
                waiter.released, self._holds_ticket = False, True
                answer = await self._ask(TAKE, self._ticket._replace(waited=waited))
                self._holds_ticket = not answer and not answer.degraded and answer.retry_after > 0
                if answer:
                    return answer
                self._check_deadline(earliest_room := _earliest_room(answer))
                if first:
                    line.close(waiter, earliest_room)
                    await self._sleep(min(answer.retry_after, LONGEST_SLEEP / SECOND))
            else:
                self._check_deadline(line.closed_until(waiter))
                await self._sleep(_WATCH_INTERVAL if line.keeps_watch(waiter) else math.inf)
            waited = self._waited()

    def _waited(self) -> int:
        return round((time.monotonic() - self._began) * SECOND)

    async def hand_in_ticket(self) -> None:
        """The store would drop it soon anyway. This lets those behind go on at once."""
        if self._holds_ticket:
            with suppress(RateLimitError):
                await self._ask(LOOK, self._ticket)


async def wait(
    runtime: Runtime,
    place: Hashable,
    ask: Ask[R],
    costs: Sequence[int],
    timeout: Duration | None,
    priority: int = 0,
    cancel: threading.Event | None = None,
) -> R:
    """Return the first allowed answer of `ask`. Waiters with an equal `place` share this process's line."""
    if (least := min(map(check_n, costs))) <= 0:
        raise InvalidNError(f"n must be positive, not {least}")
    patience = math.inf if timeout in (None, math.inf) else microseconds(timeout, "timeout") / SECOND
    waiter = Waiter(
        costs, priority := check_priority(priority), time.monotonic() + patience, runtime.signal()
    )
    lines, waiting, room = LINES.get(), _Wait(ask, waiter, priority, cancel), 0
    line = lines.join(place, waiter)
    try:
        answer = await waiting.run(line)
        room = MAX_RELEASED * waiter.cost if answer.degraded else answer.remaining
        return answer
    except (WaitTimeoutError, WaitCancelledError, asyncio.CancelledError):
        await waiting.hand_in_ticket()
        raise
    finally:
        lines.leave(place, line, waiter, room)


async def ask_once(ask: Ask[R], priority: int) -> R:
    """A take that passes nobody in the store's line, and does not stay in it."""
    if not (answer := await ask(TAKE, ticket := Ticket(secrets.token_hex(8), priority))):
        await ask(LOOK, ticket)
    return answer
