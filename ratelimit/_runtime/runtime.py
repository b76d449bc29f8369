"""Lets logic that waits be written once, as a coroutine, for both threads and asyncio.

Such a coroutine waits only through its `Runtime`. The blocking one never suspends, so `run_sync` can
run the coroutine to its end in the calling thread, with no event loop.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, Protocol, TypeVar

from ratelimit._runtime.fork_safety import PerProcess

T = TypeVar("T")


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a coroutine on the blocking runtime suspended")


class Signal(Protocol):
    """A flag that one sleeper waits for and any thread may raise."""

    loop: asyncio.AbstractEventLoop | None
    """The sleeper's event loop, or None for a thread."""

    @property
    def raised(self) -> bool: ...
    def set(self) -> None: ...
    def clear(self) -> None: ...
    async def wait(self, seconds: float) -> None: ...


class Runtime(Protocol):
    blocking: bool

    def signal(self) -> Signal: ...
    async def sleep(self, seconds: float) -> None: ...
    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None: ...
    async def gather(self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]: ...
    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that may block, without holding up an event loop."""


class _ThreadSignal:
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self) -> None:
        self._event = threading.Event()

    @property
    def raised(self) -> bool:
        return self._event.is_set()

    def set(self) -> None:
        self._event.set()

    def clear(self) -> None:
        self._event.clear()

    async def wait(self, seconds: float) -> None:
        self._event.wait(min(seconds, threading.TIMEOUT_MAX))


class _TaskSignal:
    def __init__(self) -> None:
        self.raised = False
        self._event = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.loop: asyncio.AbstractEventLoop | None = self._loop

    def set(self) -> None:
        self.raised = True
        with contextlib.suppress(RuntimeError):  # The sleeper's loop has closed.
            self._loop.call_soon_threadsafe(self._event.set)

    def clear(self) -> None:
        self.raised = False

    async def wait(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, threading.TIMEOUT_MAX)):
                while not self.raised:
                    self._event.clear()
                    await self._event.wait()


class _Blocking:
    blocking = True

    def __reduce__(self) -> str:
        return "BLOCKING"

    def signal(self) -> Signal:
        return _ThreadSignal()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=run_sync, args=(coroutine,), name="ratelimit", daemon=True).start()

    async def gather(self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        if len(coroutines) < 2:
            return [await coroutine for coroutine in coroutines]
        with ThreadPoolExecutor(len(coroutines) - 1) as threads:
            others = threads.map(run_sync, coroutines[1:])
            return [await coroutines[0], *others]

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


class _Asyncio:
    blocking = False

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.
        # The loop's own threads may all be busy with the application's work.
        self._threads = PerProcess(lambda: ThreadPoolExecutor(32, "ratelimit"))

    def __reduce__(self) -> str:
        return "ASYNCIO"

    def signal(self) -> Signal:
        return _TaskSignal()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def gather(self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        return [await coroutines[0]] if len(coroutines) == 1 else await asyncio.gather(*coroutines)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads.get(), function, *arguments)


BLOCKING: Final[Runtime] = _Blocking()
ASYNCIO: Final[Runtime] = _Asyncio()
