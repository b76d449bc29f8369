"""Bounds what a client has in flight, so that a burst does not make its own calls miss their deadline."""

import asyncio
import concurrent.futures
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias, TypeVar

from ratelimit import StoreError
from ratelimit._runtime import Runtime

T = TypeVar("T")

_SIZE: Final = 2048
"""The window holds this many items, which a server decides in a small part of the default timeout."""
_CALL_WEIGHT: Final = 15
"""What a call costs a server beside its items. So 128 plain calls fill the window."""

_Turn: TypeAlias = asyncio.Future[StoreError | None] | concurrent.futures.Future[StoreError | None]


class Window:
    """Lets the calls of one event loop, or of a process's threads, leave in order of arrival."""

    def __init__(self) -> None:
        # Reentrant, because collecting an abandoned task makes it leave at any point.
        self._lock = threading.RLock()
        self._room = _SIZE
        self._queue: OrderedDict[_Turn, int] = OrderedDict()
        self._in_flight: dict[_Turn, int] = {}

    async def run(self, runtime: Runtime, items: int, call: Callable[[], Awaitable[T]]) -> T:
        turn: _Turn = concurrent.futures.Future() if runtime.blocking else asyncio.Future()
        try:
            with self._lock:
                self._queue[turn] = _CALL_WEIGHT + items
                self._advance()
            if isinstance(turn, asyncio.Future):
                # The rest of a burst may hold this turn of the loop for longer than a deadline lasts.
                await (asyncio.sleep(0) if turn.done() else turn)
            if error := turn.result():
                raise type(error)(*error.args)
            return await call()
        finally:
            with self._lock:
                self._queue.pop(turn, None)
                self._room += self._in_flight.pop(turn, 0)
                self._advance()

    def _advance(self) -> None:
        while self._queue and self._room > 0:
            turn, weight = self._queue.popitem(last=False)
            if _wake(turn, None):
                self._in_flight[turn] = weight
                self._room -= weight

    def fail_queued(self, error: StoreError) -> None:
        """Fail the queued calls, which in an outage would each wait for a timeout, one after another."""
        with self._lock:
            while self._queue:
                _wake(self._queue.popitem(last=False)[0], error)


def _wake(turn: _Turn, error: StoreError | None) -> bool:
    """Returns whether its caller is still there."""
    if turn.cancelled() or (isinstance(turn, asyncio.Future) and turn.get_loop().is_closed()):
        return False
    turn.set_result(error)
    return True
