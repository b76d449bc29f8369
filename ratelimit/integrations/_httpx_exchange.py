"""One request and its response, from the wait for room until the body is closed.

`httpx` and its fork `httpx2` have the same interface, but each accepts only its own classes. So this module
imports neither, and uses the package that the request came from.
"""

import asyncio
import functools
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Final, NamedTuple

from ratelimit._runtime import Runtime, run_sync
from ratelimit._web.user_input import outcome
from ratelimit.integrations._httpx_budget import Budget, Spending

# On HTTP/2, another request can flush the headers of one that was cancelled while it wrote them.
_SENT_EVENTS: Final = "http11.send_request_headers.complete", "http2.send_request_headers.started"
_ERRORS_BEFORE_SENDING: Final = (
    "ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol",
)  # fmt: skip


class Progress:
    """The `trace` extension of one request. Stacked transports share it."""

    def __init__(self, runtime: Runtime, users_trace: Callable[[str, Any], Any] | None) -> None:
        self._runtime, self._users_trace = runtime, users_trace
        self.sent = self._for_tunnel = False
        self.innermost: Tracer | None = None
        """It belongs to the last of our transports that the request has entered."""

    def __call__(self, event: str, details: Any) -> Any:
        if self.innermost:
            self.innermost.hears_events = True
        if event.endswith(".send_request_headers.started"):
            self._for_tunnel = details["request"].method == b"CONNECT"
        self.sent |= event in _SENT_EVENTS and not self._for_tunnel
        passing_on = self._pass_on(event, details)
        return run_sync(passing_on) if self._runtime.blocking else passing_on

    async def _pass_on(self, event: str, details: Any) -> None:
        if self._users_trace:
            await outcome(self._runtime, self._users_trace(event, details))


class Tracer:
    """Tells whether a request that failed or was cancelled had been sent. In doubt, it had.

    The standard transports report each step to the request's `trace` extension, but nothing while it waits
    for the pool. So silence means "not sent" only from a transport that is known to report.
    """

    def __init__(self, runtime: Runtime, *, hears_events: bool) -> None:
        self._runtime, self.hears_events = runtime, hears_events

    @contextmanager
    def following(self, request: Any) -> Iterator[Progress]:
        extensions = request.extensions
        if not isinstance(progress := extensions.get("trace"), Progress):
            progress = Progress(self._runtime, progress)
        progress.innermost = self
        request.extensions = {**extensions, "trace": progress}
        try:
            yield progress
        finally:
            request.extensions = extensions  # A redirect or a retry is a request of its own.

    @contextmanager
    def sending(self, progress: Progress, package: ModuleType) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # If it went on to another of our transports, that one has judged.
            known = self.hears_events or progress.innermost is not self
            unsent = tuple(getattr(package, name) for name in _ERRORS_BEFORE_SENDING)
            progress.sent |= not (known or isinstance(error, unsent))
            raise
        else:
            progress.sent = True


_MAX_KEPT_BYTES: Final = 32 * 2**20
_HEADERS_STAY_FRESH: Final = 1.0
"""After this many seconds, the provider's balance has recovered from what its headers report."""


def package_of(request: Any) -> ModuleType:
    *_, request_class, _ = type(request).__mro__
    return sys.modules[request_class.__module__.partition(".")[0]]


async def exchange(budget: Budget, request: Any, send: Callable[[Any], Any], tracer: Tracer) -> Any:
    runtime, package = budget.runtime, package_of(request)
    if isinstance(request.stream, package.ByteStream):
        request.read()  # After a redirect, `request.content` would raise in a user's function.
    with tracer.following(request) as progress:
        spending = await budget.admit(request)
        admission = spending.admission
        try:
            with tracer.sending(progress, package):
                response = await outcome(runtime, send(request))
        except BaseException:
            end = admission.settle if progress.sent else lambda: admission.release(runtime)
            await budget.shielded("end a reservation", end)
            raise

    # Any other reservation has nothing to correct, and may lapse.
    is_held = admission.is_open and (admission.has_slots or budget.settle)
    body = _Body(budget, spending, request, response) if is_held else None
    if body and not response.is_closed:
        response.stream = _stream_class(package, runtime.blocking)(body)
    try:
        await budget.obey_retry_after(spending, response)
        await budget.lower_remaining(spending, response)
    except BaseException:  # The caller was cancelled or interrupted, so nobody else will close it.
        await _call(budget, response.close if runtime.blocking else response.aclose)
        raise
    finally:
        if body and response.is_closed:  # A mock or a cache may hand over a response that it has read.
            await body.settle(lambda: response)
    return response


async def _call(budget: Budget, method: Callable[[], Any]) -> None:
    await outcome(budget.runtime, method())


class _Head(NamedTuple):
    status_code: int
    headers: Any
    extensions: Any


class _Body:
    """Keeps what the caller reads for the `settle` function, and settles the admission when it is closed."""

    def __init__(self, budget: Budget, spending: Spending, request: Any, response: Any) -> None:
        self._budget, self._spending, self._first = budget, spending, threading.Lock()
        response.request = self._request = request
        self.stream = response.stream
        # Holding the response itself would make a cycle, and delay the end of one that is dropped.
        self._head = _Head(response.status_code, response.headers, response.extensions)
        self._arrived = time.monotonic()
        self._kept = bytearray() if budget.settle else None

    def keep(self, chunk: bytes) -> bytes:
        if self._kept is not None:
            self._kept += chunk
            if len(self._kept) > _MAX_KEPT_BYTES:
                self._kept = None
        return chunk

    def _copy(self) -> Any:
        package, kept, self._kept = package_of(self._request), self._kept, None
        stream = package.ByteStream(bytes(kept or b""))
        copy = package.Response(**self._head._asdict(), stream=stream, request=self._request)
        copy.read()
        return copy

    async def close(self) -> None:
        try:
            await _call(
                self._budget, self.stream.close if self._budget.runtime.blocking else self.stream.aclose
            )
        finally:
            await self.settle(self._copy)

    async def settle(self, response: Callable[[], Any]) -> None:
        """Only the first call does anything."""
        if self._first.acquire(blocking=False):
            await self._budget.shielded("end a reservation", lambda: self._settle(response))

    async def _settle(self, response: Callable[[], Any]) -> None:
        corrected = self._budget.note_real_costs(self._spending, response)
        await self._spending.admission.settle()
        # A refund may have lifted our balance above the provider's again.
        if corrected and time.monotonic() - self._arrived < _HEADERS_STAY_FRESH:
            await self._budget.lower_remaining(self._spending, self._head)


class _Stream:
    def __init__(self, body: _Body) -> None:
        self._body = body

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from map(self._body.keep, self._body.stream)
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def close(self) -> None:
        run_sync(self._body.close())


class _AsyncStream:
    def __init__(self, body: _Body) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._body.stream:
                yield self._body.keep(chunk)
        except (Exception, asyncio.CancelledError):
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self._body.close()


@functools.cache
def _stream_class(package: ModuleType, blocking: bool) -> type:
    bases = (_Stream, package.SyncByteStream) if blocking else (_AsyncStream, package.AsyncByteStream)
    return type("LimitedStream", bases, {})
