"""The four interfaces of a limiter. Accept the narrowest that your code needs."""

import threading
from typing import Protocol, runtime_checkable

from ratelimit._base import Duration
from ratelimit._core import Result


@runtime_checkable
class Limiter(Protocol):
    """One shared limit."""

    def allow(self, n: int = 1) -> bool:
        """Take n units if they fit, and say whether they did."""

    def wait(
        self,
        n: int = 1,
        *,
        timeout: Duration | None = None,
        priority: int = 0,
        cancel: threading.Event | None = None,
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
        self,
        key: str,
        n: int = 1,
        *,
        timeout: Duration | None = None,
        priority: int = 0,
        cancel: threading.Event | None = None,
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
