"""A circuit breaker whose probes run in the background, so that no caller pays for them."""

import math
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Final

from ratelimit._base import StoreError
from ratelimit._runtime.runtime import Runtime

_POLL_INTERVAL: Final = 0.001
_PROBE_INTERVAL: Final = 0.1
_FORGET_AFTER: Final = 60.0  # Probing stops when nobody calls, so that an idle store keeps no thread.


class Breaker:
    """While open, turns callers away at once, and repeats `probe` until it returns."""

    def __init__(self, background: Runtime, timeout: float, probe: Callable[[], Awaitable[None]]) -> None:
        self._background = background
        self._probe = probe
        # A thread always goes on probing, but a task stops with its event loop.
        self._longest_probe = math.inf if background.blocking else 4 * timeout + 1
        self._lock = threading.Lock()
        self._outage: StoreError | None = None
        self._benefit_of_doubt = self._last_needed = self._last_probed = 0.0

    @property
    def is_open(self) -> bool:
        return self._outage is not None

    async def refusal(self, runtime: Runtime) -> StoreError | None:
        """Return why the call is refused, or None if it may go ahead."""
        while (outage := self._outage) is not None:
            now = self._last_needed = time.monotonic()
            if now - self._last_probed > self._longest_probe:
                self._outage = None
            elif now >= self._benefit_of_doubt:
                return type(outage)(*outage.args)
            else:
                await runtime.sleep(_POLL_INTERVAL)
                # Time in which this process was stalled does not count, as the probe was stalled too.
                stalled = time.monotonic() - max(self._last_needed, now) - 2 * _POLL_INTERVAL
                self._benefit_of_doubt += max(stalled, 0.0)
        return None

    def trip(self, outage: StoreError, grace: float) -> None:
        """Callers wait up to `grace` for the first probe, so that one lost reply is not an outage."""
        with self._lock:
            if self._outage is None:
                self._last_needed = self._last_probed = time.monotonic()
                self._benefit_of_doubt = self._last_needed + grace
                self._outage = outage
                self._background.spawn(self._recover())

    def give_up(self) -> None:
        self._last_needed = -math.inf

    async def _recover(self) -> None:
        try:
            while (now := time.monotonic()) - self._last_needed < _FORGET_AFTER:
                self._last_probed = now
                try:
                    return await self._probe()
                except StoreError as error:
                    self._outage = error
                self._benefit_of_doubt = 0.0
                await self._background.sleep(_PROBE_INTERVAL)
        finally:
            self._outage = None
