"""The four interfaces of a limiter, and that of a client. Accept the narrowest that your code needs."""

import threading
from collections.abc import Iterable, Sequence
from typing import Literal, Protocol, Self, Unpack, overload, runtime_checkable

from ratelimit._base import Duration, RateLimitError
from ratelimit._core import MultiResult, Result
from ratelimit._engine import Check, Explanation, Inspection, LimiterInfo, Order, Override, Take, TopKey
from ratelimit._limiters.client import ClientPolicy, GroupOptions, NamedCharges
from ratelimit._limiters.methods import Keyed, Single
from ratelimit._limiters.reservation import Reservation


@runtime_checkable
class Limiter(Protocol):
    """One shared limit."""

    def allow(self, n: int = 1) -> bool:
        """Take n units if they fit, and say whether they did."""

    def wait(
        self, n: int = 1, *, timeout: Duration | None = None, cancel: threading.Event | None = None
    ) -> Result:
        """Take n units as soon as they fit, or raise a `RateLimitError` with nothing charged."""

    def reset(self) -> None:
        """Go back to a full allowance."""


@runtime_checkable
class ResultLimiter(Protocol):
    """One shared limit, with the details of each answer."""

    def check(self, n: int = 1) -> Result:
        """Say whether n units would fit, without taking them."""

    def take(self, n: int = 1) -> Result:
        """Take n units if they fit."""


@runtime_checkable
class KeyedLimiter(Protocol):
    """A limit for each key."""

    def allow(self, key: str, n: int = 1) -> bool:
        """Take n units if they fit, and say whether they did."""

    def wait(
        self, key: str, n: int = 1, *, timeout: Duration | None = None, cancel: threading.Event | None = None
    ) -> Result:
        """Take n units as soon as they fit, or raise a `RateLimitError` with nothing charged."""

    def reset(self, key: str) -> None:
        """Forget one key."""

    def reset_all(self) -> None:
        """Forget every key."""


@runtime_checkable
class KeyedResultLimiter(Protocol):
    """A limit for each key, with the details of each answer."""

    def check(self, key: str, n: int = 1) -> Result:
        """Say whether n units would fit, without taking them."""

    def take(self, key: str, n: int = 1) -> Result:
        """Take n units if they fit."""


@runtime_checkable
class RateLimitClient(Protocol):
    """Limiters by name: a `ratelimit_client.Client` or an `EmbeddedClient`."""

    def limiter(self, name: str, *, fail: ClientPolicy | None = None) -> Single: ...
    def keyed(self, name: str, *more: str, fail: ClientPolicy | None = None) -> Keyed: ...
    def take_all(self, charges: NamedCharges, **options: Unpack[GroupOptions]) -> MultiResult: ...
    def check_all(self, charges: NamedCharges, **options: Unpack[GroupOptions]) -> MultiResult: ...
    def wait_all(
        self,
        charges: NamedCharges,
        *,
        timeout: Duration | None = None,
        priority: int = 0,
        cancel: threading.Event | None = None,
        **options: Unpack[GroupOptions],
    ) -> MultiResult: ...
    @overload
    def batch(
        self,
        calls: Iterable[Check | Take],
        *,
        fail: ClientPolicy | None = None,
        return_errors: Literal[False] = False,
    ) -> list[Result]: ...
    @overload
    def batch(
        self, calls: Iterable[Check | Take], *, fail: ClientPolicy | None = None, return_errors: bool
    ) -> Sequence[Result | RateLimitError]: ...
    def reserve(
        self,
        charges: NamedCharges,
        *,
        ttl: Duration = 60,
        wait: Duration | None = None,
        priority: int = 0,
        cancel: threading.Event | None = None,
        **options: Unpack[GroupOptions],
    ) -> Reservation: ...
    def reservation(self, reservation_id: str) -> Reservation: ...
    def list_limiters(self) -> list[LimiterInfo]: ...
    def set_override(
        self,
        limiter: str,
        key: str | None,
        limit: str | int,
        *,
        burst: int | None = None,
        ttl: Duration | None = None,
    ) -> Override: ...
    def clear_override(self, limiter: str, key: str | None) -> bool: ...
    def list_overrides(self, limiter: str | None = None) -> list[Override]: ...
    def inspect(self, limiter: str, key: str | None = None, *, tier: str | None = None) -> Inspection: ...
    def top(
        self,
        limiter: str | None = None,
        *,
        by: Order = "denied",
        since: Duration = 300,
        size: int = 20,
        containing: str = "",
    ) -> list[TopKey]: ...
    def why(self, text: str) -> list[Explanation]: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
