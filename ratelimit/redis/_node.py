"""One Redis process behind a circuit breaker."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Final

import redis
from redis.exceptions import RedisClusterException

from ratelimit._errors import StoreError
from ratelimit._local import PerProcess
from ratelimit._runtime import Runtime
from ratelimit.redis._link import Command, Link
from ratelimit.redis._script import PROBE

LINK_ERRORS: Final = (redis.RedisError, RedisClusterException, OSError)

_PROBE_INTERVAL: Final = 0.1
_FORGET_AFTER: Final = 60.0  # Without callers, an outage is no longer worth a thread.


class Breaker:
    """While open, turns callers away at once, and repeats a probe in the background until it passes."""

    def __init__(self) -> None:
        self._outage: dict[str, StoreError] = {}  # Its one entry is set atomically, by `setdefault`.
        self._benefit_of_doubt = 0.0
        self._last_needed = 0.0

    @property
    def is_open(self) -> bool:
        return bool(self._outage)

    async def enter(self, runtime: Runtime) -> None:
        while (error := self._outage.get("error")) is not None:
            self._last_needed = time.monotonic()
            if self._last_needed >= self._benefit_of_doubt:
                raise StoreError(*error.args) from error.__cause__
            await runtime.sleep(0.001)

    def trip(
        self, runtime: Runtime, error: StoreError, probe: Callable[[], Awaitable[None]], grace: float
    ) -> None:
        """Callers wait up to `grace` for the first probe, so that one lost reply is not an outage."""
        if self._outage.setdefault("error", error) is error:
            self._last_needed = time.monotonic()
            self._benefit_of_doubt = self._last_needed + grace
            runtime.spawn(self._recover(runtime, probe))

    def give_up(self) -> None:
        self._last_needed = -_FORGET_AFTER

    async def _recover(self, runtime: Runtime, probe: Callable[[], Awaitable[None]]) -> None:
        try:
            while time.monotonic() - self._last_needed < _FORGET_AFTER:
                with contextlib.suppress(StoreError, *LINK_ERRORS):
                    return await probe()
                self._benefit_of_doubt = 0.0
                await runtime.sleep(_PROBE_INTERVAL)
        finally:
            self._outage.clear()


class Node:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.breaker = PerProcess(Breaker)

    async def exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]:
        """Return a reply or a StoreError for each command."""
        breaker = self.breaker.get()
        try:
            with self.link.turns.get() if runtime.blocking else contextlib.nullcontext():
                await breaker.enter(runtime)
                try:
                    return await self.link.exchange(runtime, commands)
                except LINK_ERRORS as cause:
                    error = self.failure(cause)
                    breaker.trip(runtime, error, lambda: self._probe(runtime), self.link.timeout / 5)
                    return [error] * len(commands)
        except StoreError as refusal:
            return [refusal] * len(commands)

    def failure(self, cause: Exception) -> StoreError:
        error = StoreError(f"Redis at {self.link.name} failed: {cause}")
        error.__cause__ = cause
        return error

    async def _probe(self, runtime: Runtime) -> None:
        """Any reply passes, an error too: a Redis that answers quickly needs no breaker."""
        await self.link.disconnect(runtime)  # The other connections have probably died too.
        await self.link.exchange(runtime, [PROBE])

    async def close(self, runtime: Runtime) -> None:
        if breaker := self.breaker.pop():
            breaker.give_up()
        await self.link.disconnect(runtime)
