"""An event loop on its own thread, so that plain tests can drive async code."""

import asyncio
import inspect
import selectors
import threading
import time
from contextlib import contextmanager
from unittest import mock

from tests.support.polling import PATIENCE


async def _call(function, args, kwargs):
    value = function(*args, **kwargs)
    return await value if inspect.isawaitable(value) else value


class LoopThread:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, function, *args, **kwargs):
        """Start a plain or async function on the loop. Cancelling the future cancels its task."""
        return asyncio.run_coroutine_threadsafe(_call(function, args, kwargs), self._loop)

    def call(self, function, *args, **kwargs):
        return self.submit(function, *args, **kwargs).result(PATIENCE)

    @contextmanager
    def clock_held(self):
        """Its timers fire only as `advance` says. This needs asyncio's own kind of loop."""
        self._now = self._loop.time()
        self._loop.time = lambda: self._now
        try:
            yield
        finally:
            lead = self._now - time.monotonic()
            self._loop.time = lambda: time.monotonic() + lead

    def advance(self, seconds):
        self._now += seconds
        self._loop.call_soon_threadsafe(bool)

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(PATIENCE)
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _SkippingSelector(selectors.DefaultSelector):
    """Moves a clock on instead of waiting."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left to wake the loop"
        self.now += timeout and timeout + 1e-9  # A real sleep ends after its time, never at it.
        return super().select(0)


def run_skipping_time(coroutine):
    """For this thread, `time.monotonic` starts at 0 and moves only when every task is asleep."""
    selector, real, thread = _SkippingSelector(), time.monotonic, threading.get_ident()

    def monotonic():
        return selector.now if threading.get_ident() == thread else real()

    with (
        mock.patch.object(time, "monotonic", monotonic),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        return runner.run(coroutine)
