"""A request's reservation, kept open from before the request is sent until its response is closed."""

import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Final

from ratelimit._limiters import AsyncReservation, Reservation
from ratelimit._runtime import Signal
from ratelimit._web import outcome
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
            await self._budget.shielded("end a reservation", ending)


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
