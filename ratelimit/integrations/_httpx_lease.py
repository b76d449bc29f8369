"""A request's reservation, kept open from before the request is sent until its response is closed."""

import math
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Final

from ratelimit._adapters import outcome
from ratelimit._limiters import AsyncReservation, Reservation
from ratelimit._runtime import Runtime, Signal
from ratelimit.integrations._httpx_budget import Budget

_RENEWALS_PER_TTL: Final = 3  # So one can fail without the reservation expiring.


class Lease:
    def __init__(self, budget: Budget, reservation: Reservation | AsyncReservation) -> None:
        self._budget, self.reservation = budget, reservation
        self._ended, self._first = budget.runtime.signal(), threading.Lock()
        budget.runtime.spawn(_renew(budget, reservation, self._ended, weakref.ref(self)))

    async def end(self, ending: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Stop renewing and run `ending`. Only the first call does anything."""
        if self._first.acquire(blocking=False):
            self._ended.set()
            await _shielded(self._budget.runtime, self._logging_failure(ending()))

    async def _logging_failure(self, ending: Coroutine[Any, Any, None]) -> None:
        with self._budget.logging_failure("end a reservation"):
            await ending


async def _renew(
    budget: Budget, reservation: Reservation | AsyncReservation, ended: Signal, lease: weakref.ref[Lease]
) -> None:
    """The lease is held weakly, so that a response that is dropped unclosed does not keep a slot for ever."""
    while True:
        await ended.wait(budget.ttl / _RENEWALS_PER_TTL)
        if ended.raised:
            return
        dropped = lease() is None
        with budget.logging_failure("renew a reservation"):
            await outcome(budget.runtime, reservation.settle() if dropped else reservation.renew())
        if dropped:
            return


async def _shielded(runtime: Runtime, work: Coroutine[Any, Any, None]) -> None:
    """Wait for `work`, which goes on to its end even if the waiting task is cancelled."""
    if runtime.blocking:
        await work
        return
    done = runtime.signal()

    async def run() -> None:
        try:
            await work
        finally:
            done.set()

    runtime.spawn(run())
    await done.wait(math.inf)
