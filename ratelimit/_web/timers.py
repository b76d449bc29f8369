"""Timers that are cheap to set and to cancel, since nearly all are cancelled long before they are due."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final, TypeAlias

from ratelimit._runtime import PerProcess, Runtime

Action: TypeAlias = Callable[[], object]


class _ThreadTimers:
    """One thread serves all the timers of a process's sync code."""

    def __init__(self) -> None:
        self._due: dict[Action, float] = {}
        self._wakes_at, self._changed = math.inf, threading.Condition()
        threading.Thread(target=self._run, name="ratelimit-timers", daemon=True).start()

    def add(self, seconds: float, action: Action) -> Action:
        with self._changed:
            self._due[action] = due = time.monotonic() + seconds
            if due < self._wakes_at:
                self._wakes_at = due
                self._changed.notify()
        return lambda: self._due.pop(action, None)

    def _run(self) -> None:
        while True:
            with self._changed:
                while (left := self._wakes_at - (now := time.monotonic())) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                timers = self._due.copy()  # A timer is cancelled without the lock.
                self._wakes_at = min((due for due in timers.values() if due > now), default=math.inf)
            for action, due in timers.items():
                if due <= now and self._due.pop(action, None) is not None:
                    with suppress(RuntimeError):  # The process can start no more threads for now.
                        action()


_TIMERS: Final = PerProcess(_ThreadTimers)


def call_later(runtime: Runtime, seconds: float, action: Action) -> Action:
    """Return a function that cancels the call. The action must not block."""
    if runtime.blocking:
        return _TIMERS.get().add(seconds, action)
    return asyncio.get_running_loop().call_later(seconds, action).cancel
