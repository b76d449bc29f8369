"""Holders for things, such as sockets, that must not cross a fork or move to another event loop."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_holders: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_held: list[threading.RLock] = []
_registry = threading.RLock()
_inherited: list[object] = []  # Finalizing these in a child could close what the parent still uses.


class PerProcess(Generic[T]):
    """Makes its value on first use, and again in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._value: T | None = None
        self._lock = threading.Lock()
        _holders.add(self)

    def get(self) -> T:
        if (value := self._value) is None:
            with self._lock:
                if (value := self._value) is None:
                    value = self._value = self._make()
        return value

    def pop(self) -> T | None:
        with self._lock:
            value, self._value = self._value, None
        return value


class PerLoop(Generic[T]):
    """Makes a value for each event loop that asks."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: PerProcess[dict[asyncio.AbstractEventLoop, T]] = PerProcess(dict)

    def get(self) -> T:
        values, loop = self._values.get(), asyncio.get_running_loop()
        if (value := values.get(loop)) is None:
            for other in list(values):
                if other.is_closed():
                    values.pop(other, None)
            value = values[loop] = self._make()
        return value

    def pop(self) -> T | None:
        return self._values.get().pop(asyncio.get_running_loop(), None)


def fork_safe_lock() -> threading.RLock:
    """A lock that no other thread holds at a fork, which would leave it held in the child for ever."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def _take_locks() -> None:
    _registry.acquire()
    _held.append(_registry)
    for lock in sorted(_locks, key=id):  # The order in which anyone takes several.
        lock.acquire()
        _held.append(lock)


def _release_locks() -> None:
    while _held:
        lock = _held.pop()
        lock.release()
        if lock is _registry:
            return


def _forget_parent() -> None:
    _release_locks()
    for holder in _holders:
        _inherited.append(holder._value)
        holder._value, holder._lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_locks, after_in_parent=_release_locks, after_in_child=_forget_parent)
