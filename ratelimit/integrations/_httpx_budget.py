"""The limits that outgoing requests spend: what a request takes from them, and what its response corrects."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, NamedTuple, TypeAlias, TypeVar

from ratelimit._base import (
    SECOND,
    BadValueError,
    Duration,
    InvalidRequestError,
    microseconds,
    positive_microseconds,
)
from ratelimit._core import check_key, check_n
from ratelimit._engine import Receipt, check_priority
from ratelimit._limiters import AsyncReservation, LocalLimiter, Reservation, members_of, reserve_members
from ratelimit._runtime import Runtime, Signal
from ratelimit._web import Key, check_function, check_limiter, fit_key, outcome, own_limiter
from ratelimit.integrations._httpx_headers import count_in, retry_after

T = TypeVar("T")

PerRequest: TypeAlias = T | Callable[[Any], T]
Costs: TypeAlias = int | Mapping[str, int]

_log = logging.getLogger("ratelimit")

_BLOCKING_STATUSES: Final = 429, 503
_WARNING_INTERVAL: Final = 60


class Admission(NamedTuple):
    key: str
    tier: str | None
    reservation: Reservation | AsyncReservation | None = None
    receipt: Receipt | None = None
    """In place of a reservation, where there is nothing to renew or settle."""


def _for_request(option: object, request: Any) -> Any:
    return option(request) if callable(option) else option


def _seconds(duration: Duration, what: str) -> float:
    if (length := microseconds(duration, what)) < 0:
        raise BadValueError(f"{what} must not be negative, but is {duration!r}")
    return length / SECOND


class Budget:
    def __init__(
        self,
        runtime: Runtime,
        limiter: Any,
        user: str,
        *,
        key: PerRequest[Key],
        cost: PerRequest[Costs],
        priority: PerRequest[int],
        tier: PerRequest[str | None],
        wait: Duration,
        settle: Callable[[Any], Costs | None] | None,
        remaining_header: str | Mapping[str, str] | None,
        max_block: Duration,
        ttl: Duration,
    ) -> None:
        check_limiter(limiter, "wait", user, blocking=runtime.blocking, keyed=True)
        if (own := own_limiter(limiter)) is None:
            raise BadValueError(f"{user} needs a limiter of this package, not {type(limiter).__name__}")
        self.runtime, self._limiter, self._own = runtime, limiter, own
        self._members = dict(members := members_of(own))
        self._is_group, self._can_reserve = len(members) > 1, not isinstance(own, LocalLimiter)
        if self._can_reserve and len(self._members) < len(members):
            raise BadValueError(f"{user} needs a limiter that names each limit once")

        for what, option in {"key": key, "cost": cost, "priority": priority, "tier": tier}.items():
            if callable(option):
                check_function(option, what, blocking=True)
        if not callable(key) and key is not None:
            check_key(fit_key(key))
        if not callable(cost):
            self._by_name(cost)
        if not callable(priority):
            check_priority(priority)
        if settle is not None:
            check_function(settle, "settle", blocking=True)
            self._require_client("settle")
        if tier is not None:
            self._require_client("tier")
        self._key, self._cost, self._priority, self._tier, self.settle = key, cost, priority, tier, settle
        self._wait = math.inf if wait == math.inf else _seconds(wait, "wait")
        self._max_block = _seconds(max_block, "max_block")
        self.ttl = positive_microseconds(ttl, "ttl") / SECOND
        self._remaining_headers = self._headers_by_name(remaining_header)
        self._reserves = self._can_reserve and (self._is_group or settle is not None)
        self._warned_at: dict[str, float] = {}
        self._unfinished: set[Signal] = set()

    def _require_client(self, what: str) -> None:
        if not self._can_reserve:
            raise BadValueError(f"{what} needs a limiter from a client's `keyed`, embedded or remote")

    def _check_names(self, named: Mapping[str, object], what: str) -> None:
        self._require_client(f"{what} by name")
        for name in named:
            if name not in self._members:
                raise BadValueError(f"{what} names {name!r}, but the limits are {', '.join(self._members)}")

    def _by_name(self, costs: Costs) -> dict[str, int]:
        if isinstance(costs, Mapping):
            self._check_names(costs, "a cost")
        else:
            costs = dict.fromkeys(self._members, costs)
        checked = {name: check_n(n) for name, n in costs.items()}
        if (least := min(checked.values(), default=0)) < 0:
            raise BadValueError(f"a cost must be 0 or more, not {least}")
        return checked

    def _headers_by_name(self, headers: str | Mapping[str, str] | None) -> dict[str, str]:
        if headers is None:
            return {}
        if isinstance(headers, Mapping):
            self._check_names(headers, "remaining_header")
        elif self._is_group:
            raise BadValueError("with several limits, remaining_header must map a limit's name to its header")
        else:
            headers = dict.fromkeys(self._members, headers)
        for header in headers.values():
            if not (isinstance(header, str) and header and header.isascii()):
                raise BadValueError(f"remaining_header must be a header's name, not {header!r}")
        return dict(headers)

    async def admit(self, request: Any) -> Admission:
        """Wait for room, or raise with nothing charged."""
        key = fit_key(request.url.host if self._key is None else _for_request(self._key, request))
        tier, priority = _for_request(self._tier, request), _for_request(self._priority, request)
        costs = dict.fromkeys(self._members, 1) | self._by_name(_for_request(self._cost, request))
        if not (costs := {name: n for name, n in costs.items() if n}):
            return Admission(key, tier)
        if not self._reserves:
            try:
                (n,) = set(costs.values())
                with Receipt(round(self.ttl * SECOND)) as receipt:
                    waiting = self._limiter.wait(key, n, timeout=self._wait, priority=priority, tier=tier)
                    await outcome(self.runtime, waiting)
                return Admission(key, tier, receipt=receipt)
            except InvalidRequestError:
                # Only this refusal tells a client that a limit counts calls in flight. If it had
                # another cause, the reservation is refused for it too.
                if not self._can_reserve:
                    raise
        reservation = await reserve_members(
            self._own, key, costs, ttl=self.ttl, wait=self._wait, priority=priority, tier=tier
        )
        self._reserves = True
        return Admission(key, tier, reservation if reservation.id else None)

    async def obey_retry_after(self, admission: Admission, response: Any) -> None:
        async def block() -> None:
            if seconds := min(retry_after(response.headers), self._max_block):
                await outcome(self.runtime, self._limiter.block(admission.key, seconds))

        if response.status_code in _BLOCKING_STATUSES:
            await self.shielded("block a key after Retry-After", block)

    async def lower_remaining(self, admission: Admission, response: Any) -> None:
        for name, header in self._remaining_headers.items():
            with self.logging_failure(f"lower a balance to {header}"):
                if (remaining := count_in(response.headers, header)) is not None:
                    await self._lower(name, admission, remaining)

    async def _lower(self, name: str, admission: Admission, remaining: int) -> None:
        lower = self._members[name].lower_remaining
        try:
            await outcome(self.runtime, lower(admission.key, remaining, tier=admission.tier))
        except InvalidRequestError:
            # A group's tier is for those of its limits that have tiers. Alone, the others refuse it.
            if admission.tier is None or not self._is_group:
                raise
            await outcome(self.runtime, lower(admission.key, remaining))

    def real_costs(self, reservation: Reservation | AsyncReservation, response: Any) -> dict[str, int]:
        if self.settle is None or (costs := self.settle(response)) is None:
            return {}
        return {name: n for name, n in self._by_name(costs).items() if name in reservation.limiters}

    async def shielded(self, action: str, work: Callable[[], Awaitable[None]]) -> None:
        """Wait for `work`, which goes on to its end even if the waiting task is cancelled."""
        self._unfinished.add(done := self.runtime.signal())

        async def run() -> None:
            try:
                with self.logging_failure(action):
                    await work()
            finally:
                self._unfinished.remove(done)
                done.set()

        if self.runtime.blocking:
            await run()
        else:
            self.runtime.spawn(run())
            await done.wait(math.inf)

    async def finish(self) -> None:
        """Wait for the work that cancelled tasks left behind, because the limiter may be closed next."""
        for done in list(self._unfinished):
            if done.loop is asyncio.get_running_loop():  # Work on a loop that has closed never ends.
                await done.wait(math.inf)

    @contextmanager
    def logging_failure(self, action: str) -> Iterator[None]:
        """Once a request has been sent, no failure of ours may cost the caller its response."""
        try:
            yield
        except Exception:
            if (now := time.monotonic()) - self._warned_at.get(action, -math.inf) >= _WARNING_INTERVAL:
                self._warned_at[action] = now
                _log.warning("could not %s", action, exc_info=True)
