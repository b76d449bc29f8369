"""What limiters and the server ask of a store."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence

from ratelimit._base import StoreError
from ratelimit._core import Group, Limit, Outcome
from ratelimit._runtime import Runtime
from ratelimit._stores.overrides import Overrides


class Store(ABC):
    """Where limiters keep their counts: a `MemoryStore` or a `RedisStore`. Not for subclassing."""

    _overrides: Overrides
    _batches_in_flight = 0
    """How many a caller of `_decide_together` should keep. 0 if a decision never suspends."""

    @abstractmethod
    def _decide(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        """Decide each group atomically. Where the store fails, the limits' failure policies answer."""

    def _decide_together(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]:
        """`_decide` at once, for a caller that does its own batching and is never cancelled."""
        return self._decide(runtime, groups)

    @abstractmethod
    async def _reset(self, runtime: Runtime, limit: Limit, key: str | None) -> StoreError | None:
        """Forget one key, or all of the limit's for None. A failure is reported, and returned."""

    async def _reachable(self, runtime: Runtime) -> bool:
        """Whether every part of the store answers now."""
        return True

    async def _warning(self, runtime: Runtime) -> str | None:
        """What an operator should change in how the store is set up."""
        return None

    @abstractmethod
    def _occupancy(self) -> tuple[int, int]:
        """How many keys this process holds, and how many it has evicted."""

    @abstractmethod
    def _sweep(self) -> bool:
        """Drop some of the keys in this process that have expired. Returns whether more is due."""

    def _breakers(self) -> dict[str, bool]:
        """For each part of the store, whether it is taken to be down."""
        return {}

    @abstractmethod
    def _fall_back(self, group: Group, error: StoreError) -> Outcome:
        """Answer by the limits' failure policies, without asking the store."""

    def _check(self, limit: Limit, runtime: Runtime) -> None:  # noqa: B027
        """Raise ValueError if this store cannot serve such a limiter."""

    def close(self) -> None:  # noqa: B027
        """Close the connections that synchronous limiters opened."""

    async def aclose(self) -> None:
        """Close the connections that limiters opened, in threads and on the running event loop."""
        self.close()
