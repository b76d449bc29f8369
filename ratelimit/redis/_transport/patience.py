"""The timeout of an exchange on an event loop."""

import asyncio
from typing import Any, Final, cast

import redis

_SLICES: Final = 10


class Patience:
    """Like `asyncio.timeout`, but a blocked event loop uses up only one slice of it.

    A reply that waits unread because this process is busy must not count as a Redis timeout.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._expired = timeout, False
        self._task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._cancelling = self._task.cancelling()

    def __enter__(self) -> None:
        self._tick(_SLICES)

    def _tick(self, slices_left: int) -> None:
        if slices_left:
            self._timer = self._task.get_loop().call_later(
                self._timeout / _SLICES, self._tick, slices_left - 1
            )
        else:
            self._expired = self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if self._expired and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise redis.TimeoutError(f"no answer within {self._timeout:g} s")
