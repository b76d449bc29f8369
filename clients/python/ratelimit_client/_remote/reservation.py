"""Reservations: a group's answer that can be corrected afterwards."""

import asyncio
import threading
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Self

from ratelimit._base import SECOND, BadValueError, Duration, RateLimitError
from ratelimit._core import LOOK, MAX_USED, TAKE, Mode, MultiResult, Verdict, check_n, exceeded
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync
from ratelimit._wire import read_time
from ratelimit.v1 import multi_service_pb2, reservation_service_pb2
from ratelimit_client._remote.engine import RemoteGate, wire_duration
from ratelimit_client._transport import Rpc

_RESERVE, _SETTLE, _CANCEL, _RENEW = Rpc.all_of(
    reservation_service_pb2, "Reserve", "Settle", "Cancel", "Renew"
)
(_CHECK,) = Rpc.all_of(multi_service_pb2, "Check")

Costs = Mapping[str, int] | Mapping[int, int] | Mapping[str | int, int]


class _Reservation(MultiResult):
    __slots__ = ("_ending", "_expires", "_gate", "_id", "_ttl")

    _runtime: ClassVar[Runtime]

    def __init__(self, gate: RemoteGate, ttl: Duration, verdicts: Sequence[Verdict], reply: Any) -> None:
        super().__init__(gate.names, verdicts)
        self._gate, self._ttl = gate, ttl
        self._id: str = getattr(reply, "reservation_id", "")
        self._expires = read_time(reply.expires_at) if self._id else 0
        self._ending: tuple[Rpc, dict[str, Any]] | None = (_SETTLE, {}) if self._id else None
        """What leaving a `with` block must still send."""

    @classmethod
    async def _make(
        cls,
        gate: RemoteGate,
        costs: Sequence[tuple[str, int]],
        ttl: Duration,
        patience: Duration | None,
        cancel: threading.Event | None = None,
    ) -> Self:
        wanted = wire_duration(ttl, "ttl")

        async def reserve() -> Self:
            return cls(gate, ttl, *await gate.ask(cls._runtime, _RESERVE, costs, TAKE, ttl=wanted))

        async def ask(mode: Mode) -> Self:
            if mode is LOOK:
                return cls(gate, ttl, *await gate.ask(cls._runtime, _CHECK, costs, LOOK))
            if cls._runtime.blocking or gate.repeatable:  # A repeat would get the cancelled reservation.
                return await reserve()
            reserving: asyncio.Task[Self] = asyncio.create_task(reserve())
            try:
                return await asyncio.shield(reserving)
            except asyncio.CancelledError:
                ASYNCIO.spawn(_give_back(reserving))
                raise

        return await (
            ask(TAKE) if patience is None else gate.wait_for(cls._runtime, ask, costs, patience, cancel)
        )

    @property
    def id(self) -> str | None:
        """What the server knows it by. None if it was denied or degraded, and so has nothing to settle."""
        return self._id or None

    @property
    def expires_at(self) -> float | None:
        """When the ttl passes, in Unix seconds."""
        return self._expires / SECOND or None

    def _entered(self) -> Self:
        if not self:
            raise exceeded(self)
        return self

    async def _settle(self, costs: Costs | None) -> bool:
        return await self._end(_SETTLE, {"costs": indexed_costs(self._names, {} if costs is None else costs)})

    async def _end(self, rpc: Rpc, fields: dict[str, Any]) -> bool:
        if self._ending is None:
            return False
        self._ending = rpc, fields
        if (reply := await self._gate.tell(self._runtime, rpc, reservation_id=self._id, **fields)) is None:
            return False
        self._ending = None
        return bool(reply.settled if rpc is _SETTLE else reply.cancelled)

    async def _leave(self) -> None:
        if self._ending:
            await self._end(*self._ending)

    async def _renew(self, ttl: Duration | None) -> bool:
        wanted = wire_duration(self._ttl if ttl is None else ttl, "ttl")
        reply = self._ending and await self._gate.tell(
            self._runtime, _RENEW, reservation_id=self._id, ttl=wanted
        )
        if not (reply and reply.renewed):
            return False
        self._expires = read_time(reply.expires_at)
        return True


async def _give_back(reserving: Awaitable[_Reservation]) -> None:
    """Nobody will learn this reservation's id, so its slots would be held for the whole ttl."""
    with suppress(RateLimitError):
        await (await reserving)._end(_CANCEL, {})


def indexed_costs(names: Sequence[str], costs: Costs) -> list[dict[str, int]]:
    """For the wire, from costs by a limiter's name or a charge's index."""
    if not isinstance(costs, Mapping):
        raise TypeError(
            "ratelimit: costs must map a limiter's name or a charge's index to its real cost, "
            f"as in settle({{{names[0]!r}: 5}}), not be of type {type(costs).__name__}"
        )
    indexed = {}
    for charge, cost in costs.items():
        places = [index for index, name in enumerate(names) if charge in (index, name)]
        if not places:
            raise BadValueError(f"the reservation has no charge {charge!r}; it has {', '.join(names)}")
        if len(places) > 1:
            raise BadValueError(f"{charge!r} was charged more than once; name each by its index")
        if places[0] in indexed:
            raise BadValueError(f"the charge {charge!r} has two costs; give it one")
        if check_n(cost) < 0:
            raise BadValueError(f"a cost must be 0 or more, not {cost}")
        indexed[places[0]] = min(check_n(cost), MAX_USED)
    return [{"index": index, "n": n} for index, n in indexed.items()]


class Reservation(_Reservation):
    """From `Client.reserve`. True exactly when granted.

    Its methods return False if it had ended already, or if the server could not be asked, which goes to
    `on_error`. Leaving a `with` block settles it as reserved, and entering a denied one raises
    `RateLimitExceededError`.
    """

    __slots__ = ()
    _runtime = BLOCKING

    def settle(self, costs: Costs | None = None) -> bool:
        """Correct charges to their real costs, by limiter or by index, and free what is held."""
        return run_sync(self._settle(costs))

    def cancel(self) -> bool:
        """Give everything back."""
        return run_sync(self._end(_CANCEL, {}))

    def renew(self, ttl: Duration | None = None) -> bool:
        """Stay open for at least `ttl` from now, by default the one that it was reserved with."""
        return run_sync(self._renew(ttl))

    def __enter__(self) -> Self:
        return self._entered()

    def __exit__(self, *_: object) -> None:
        run_sync(self._leave())


class AsyncReservation(_Reservation):
    """`Reservation` for asyncio, from `AsyncClient.reserve`."""

    __slots__ = ()
    _runtime = ASYNCIO

    async def settle(self, costs: Costs | None = None) -> bool:
        return await self._settle(costs)

    async def cancel(self) -> bool:
        return await self._end(_CANCEL, {})

    async def renew(self, ttl: Duration | None = None) -> bool:
        return await self._renew(ttl)

    async def __aenter__(self) -> Self:
        return self._entered()

    async def __aexit__(self, *_: object) -> None:
        await self._leave()
