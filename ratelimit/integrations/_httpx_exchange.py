"""One request and its response, from the wait for room until the body is closed.

`httpx` and its fork `httpx2` have the same interface, but each accepts only its own classes. So this module
imports neither, and uses the package that the request came from.
"""

import asyncio
import functools
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from types import ModuleType
from typing import Any, Final, NamedTuple

from ratelimit._runtime import run_sync
from ratelimit._web import outcome
from ratelimit.integrations._httpx_budget import Admission, Budget
from ratelimit.integrations._httpx_lease import Lease
from ratelimit.integrations._httpx_progress import Tracer

_MAX_KEPT_BYTES: Final = 32 * 2**20
_HEADERS_STAY_FRESH: Final = 1.0
"""For this many seconds. After that, the provider's balance has recovered from what they report."""


def package_of(request: Any) -> ModuleType:
    *_, request_class, _ = type(request).__mro__
    return sys.modules[request_class.__module__.partition(".")[0]]


async def exchange(budget: Budget, request: Any, send: Callable[[Any], Any], tracer: Tracer) -> Any:
    runtime, package = budget.runtime, package_of(request)
    if isinstance(request.stream, package.ByteStream):
        request.read()  # After a redirect, `request.content` would raise in a user's function.
    with tracer.following(request) as progress:
        admission = await budget.admit(request)
        lease = Lease(budget, admission.reservation) if admission.reservation else None
        try:
            with tracer.sending(progress, package):
                response = await outcome(runtime, send(request))
        except BaseException:
            if lease:
                end = lease.reservation.settle if progress.sent else lease.reservation.cancel
                await lease.end(lambda: _call(budget, end))
            elif admission.receipt and not progress.sent:
                await budget.shielded("give back what an unsent request took", admission.receipt.give_back)
            raise

    body = _Body(budget, admission, lease, request, response) if lease else None
    if body and not response.is_closed:
        response.stream = _stream_class(package, runtime.blocking)(body)
    try:
        await budget.obey_retry_after(admission, response)
        await budget.lower_remaining(admission, response)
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
    """Keeps what the caller reads for the `settle` function, and ends the lease when it is closed."""

    def __init__(
        self, budget: Budget, admission: Admission, lease: Lease, request: Any, response: Any
    ) -> None:
        self._budget, self._admission, self._lease = budget, admission, lease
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
        await self._lease.end(lambda: self._settle(response))

    async def _settle(self, response: Callable[[], Any]) -> None:
        budget, reservation, costs = self._budget, self._lease.reservation, {}
        with budget.logging_failure("get the real costs from the settle function"):
            if budget.settle:
                costs = budget.real_costs(reservation, response())
        await outcome(budget.runtime, reservation.settle(costs))
        # A refund may have lifted our balance above the provider's again.
        if costs and time.monotonic() - self._arrived < _HEADERS_STAY_FRESH:
            await budget.lower_remaining(self._admission, self._head)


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
    return type("LeasedStream", bases, {})
