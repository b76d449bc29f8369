"""An event loop on its own thread, so that plain tests can drive async code."""

import asyncio
import inspect
import threading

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

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(PATIENCE)
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
