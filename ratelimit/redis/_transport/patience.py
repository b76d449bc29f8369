"""The timeout of an exchange on an event loop."""

import asyncio
from typing import Any, Final, cast

import redis

_SLICES: Final = 10


class Watch:
    """Times the first slice of a link's exchanges on one loop.

    Nearly all end within it, and a timer for each would add a twentieth to a lone call.
    """

    def __init__(self, timeout: float) -> None:
        self.slice = timeout / _SLICES
        self.loop = asyncio.get_running_loop()
        self.without_timer: set[Patience] = set()
        self._is_set = False

    def add(self, patience: "Patience") -> None:
        self.without_timer.add(patience)
        if not self._is_set:
            self._is_set = True
            self.loop.call_later(self.slice, self._start_timers)

    def _start_timers(self) -> None:
        self._is_set = False
        while self.without_timer:
            self.without_timer.pop().start_timer()


class Patience:
    """Like `asyncio.timeout`, but a blocked event loop uses up only one slice of it.

    A reply that waits unread because this process is busy must not count as a Redis timeout.
    """

    __slots__ = ("_cancelling", "_expired", "_started", "_task", "_timer", "_watch")

    def __init__(self, watch: Watch) -> None:
        self._watch, self._started = watch, watch.loop.time()
        self._task = cast("asyncio.Task[Any]", asyncio.current_task(watch.loop))
        self._cancelling = self._task.cancelling()
        self._timer: asyncio.TimerHandle | None = None
        self._expired = False

    def __enter__(self) -> None:
        self._watch.add(self)

    def start_timer(self) -> None:
        self._timer = self._watch.loop.call_at(self._started + self._watch.slice, self._tick, _SLICES - 1)

    def _tick(self, slices_left: int) -> None:
        if slices_left:
            self._timer = self._watch.loop.call_later(self._watch.slice, self._tick, slices_left - 1)
        else:
            self._expired = self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._timer is None:
            self._watch.without_timer.remove(self)
            return
        self._timer.cancel()
        if self._expired and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise redis.TimeoutError(f"no answer within {self._watch.slice * _SLICES:g} s")
