"""The interfaces, with coroutines. Accept the narrowest that your code needs."""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol, Self, Unpack, overload, runtime_checkable

from ratelimit._base import Duration, RateLimitError
from ratelimit._core import MultiResult, Result
from ratelimit._engine import Check, Explanation, Inspection, LimiterInfo, Order, Override, Take, TopKey
from ratelimit._limiters.client import ClientPolicy, GroupOptions, NamedCharges
from ratelimit._limiters.methods import AsyncKeyed, AsyncSingle
from ratelimit._limiters.reservation import AsyncReservation


@runtime_checkable
class Limiter(Protocol):
    """One shared limit."""

    async def allow(self, n: int = 1) -> bool:
        """Take n units if they fit, and say whether they did."""

    async def wait(self, n: int = 1, *, timeout: Duration | None = None) -> Result:
        """Take n units as soon as they fit, or raise a `RateLimitError` with nothing charged."""

    async def reset(self) -> None:
        """Go back to a full allowance."""


@runtime_checkable
class ResultLimiter(Protocol):
    """One shared limit, with the details of each answer."""

    async def check(self, n: int = 1) -> Result:
        """Say whether n units would fit, without taking them."""

    async def take(self, n: int = 1) -> Result:
        """Take n units if they fit."""


@runtime_checkable
class KeyedLimiter(Protocol):
    """A limit for each key."""

    async def allow(self, key: str, n: int = 1) -> bool:
        """Take n units if they fit, and say whether they did."""

    async def wait(self, key: str, n: int = 1, *, timeout: Duration | None = None) -> Result:
        """Take n units as soon as they fit, or raise a `RateLimitError` with nothing charged."""

    async def reset(self, key: str) -> None:
        """Forget one key."""

    async def reset_all(self) -> None:
        """Forget every key."""


@runtime_checkable
class KeyedResultLimiter(Protocol):
    """A limit for each key, with the details of each answer."""

    async def check(self, key: str, n: int = 1) -> Result:
        """Say whether n units would fit, without taking them."""

    async def take(self, key: str, n: int = 1) -> Result:
        """Take n units if they fit."""


@runtime_checkable
class RateLimitClient(Protocol):
    """Limiters by name: a `ratelimit_client.AsyncClient` or an `EmbeddedClient`."""

    def limiter(self, name: str, *, fail: ClientPolicy | None = None) -> AsyncSingle: ...
    def keyed(self, name: str, *more: str, fail: ClientPolicy | None = None) -> AsyncKeyed: ...
    async def take_all(self, charges: NamedCharges, **options: Unpack[GroupOptions]) -> MultiResult: ...
    async def check_all(self, charges: NamedCharges, **options: Unpack[GroupOptions]) -> MultiResult: ...
    async def wait_all(
        self,
        charges: NamedCharges,
        *,
        timeout: Duration | None = None,
        priority: int = 0,
        **options: Unpack[GroupOptions],
    ) -> MultiResult: ...
    @overload
    async def batch(
        self,
        calls: Iterable[Check | Take],
        *,
        fail: ClientPolicy | None = None,
        return_errors: Literal[False] = False,
    ) -> list[Result]: ...
    @overload
    async def batch(
        self, calls: Iterable[Check | Take], *, fail: ClientPolicy | None = None, return_errors: bool
    ) -> Sequence[Result | RateLimitError]: ...
    async def reserve(
        self,
        charges: NamedCharges,
        *,
        ttl: Duration = 60,
        wait: Duration | None = None,
        priority: int = 0,
        **options: Unpack[GroupOptions],
    ) -> AsyncReservation: ...
    def reservation(self, reservation_id: str) -> AsyncReservation: ...
    async def list_limiters(self) -> list[LimiterInfo]: ...
    async def set_override(
        self,
        limiter: str,
        key: str | None,
        limit: str | int,
        *,
        burst: int | None = None,
        ttl: Duration | None = None,
    ) -> Override: ...
    async def clear_override(self, limiter: str, key: str | None) -> bool: ...
    async def list_overrides(self, limiter: str | None = None) -> list[Override]: ...
    async def inspect(
        self, limiter: str, key: str | None = None, *, tier: str | None = None
    ) -> Inspection: ...
    async def top(
        self,
        limiter: str | None = None,
        *,
        by: Order = "denied",
        since: Duration = 300,
        size: int = 20,
        containing: str = "",
    ) -> list[TopKey]: ...
    async def why(self, text: str) -> list[Explanation]: ...
    async def close(self) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_: object) -> None: ...
