"""Transports that keep the requests of an `httpx` or `httpx2` client within someone else's limits."""

import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from ratelimit._base import BadValueError, Duration
from ratelimit._limiters.protocols import KeyedLimiter, KeyedResultLimiter
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync
from ratelimit._web.user_input import Key
from ratelimit.integrations._httpx_budget import Budget, Costs, PerRequest
from ratelimit.integrations._httpx_exchange import Tracer, exchange, package_of

if TYPE_CHECKING:
    from ratelimit import aio

__all__ = ["AsyncRateLimitTransport", "RateLimitTransport"]

# To a type checker, a class with this base is a transport of either package.
_EitherPackage: Any = object


class _Transport(_EitherPackage):  # type: ignore[misc]
    _runtime: ClassVar[Runtime]
    _sending_method: ClassVar[str]
    _default_class: ClassVar[str]

    def __init__(
        self,
        limiter: "KeyedLimiter | KeyedResultLimiter | aio.KeyedLimiter | aio.KeyedResultLimiter",
        *,
        key: PerRequest[Key] = None,
        cost: PerRequest[Costs] = 1,
        priority: PerRequest[int] = 0,
        tier: PerRequest[str | None] = None,
        wait: Duration = 60,
        settle: Callable[[Any], Costs | None] | None = None,
        remaining_header: str | Mapping[str, str] | None = None,
        max_block: Duration = 300,
        ttl: Duration = 60,
        transport: Any = None,
    ) -> None:
        """`key` (by default the host), `cost`, `priority` and `tier` are values or functions of the request.

        A request waits up to `wait` for room, and otherwise raises as a limiter's `wait` does. A 429 or 503
        with `Retry-After` blocks its key for that long, but for at most `max_block`. `remaining_header`
        names the header that tells what the provider has left; our balance is lowered to it.

        With a limiter over several limits, costs and headers are mappings by a limit's name. The
        request holds a reservation, renewed for `ttl` at a time, until its response is closed. Then
        `settle` gets the response with the body that was read, and returns the real costs or None.

        `transport` sends the requests, and is closed with this one.
        """
        name = type(self).__name__
        self._budget = Budget(
            self._runtime,
            limiter,
            name,
            key,
            cost,
            priority,
            tier,
            wait,
            settle,
            remaining_header,
            max_block,
            ttl,
        )
        if transport is not None and (
            isinstance(transport, type) or not hasattr(transport, self._sending_method)
        ):
            raise BadValueError(
                f"{name} needs a transport with `{self._sending_method}`, not {type(transport).__name__}"
            )
        self._given = transport
        standard = transport is None or type(transport).__name__ == self._default_class
        self._tracer = Tracer(self._runtime, hears_events=standard)
        self._defaults: dict[ModuleType, Any] = {}
        self._lock = threading.Lock()

    def _wrapped(self, request: Any) -> Any:
        """Only a request tells which package the default transport must come from."""
        if self._given is not None:
            return self._given
        with self._lock:
            if (package := package_of(request)) not in self._defaults:
                self._defaults[package] = getattr(package, self._default_class)()
            return self._defaults[package]

    def _all_wrapped(self) -> list[Any]:
        return list(self._defaults.values()) if self._given is None else [self._given]


class RateLimitTransport(_Transport):
    """This is a transport for `httpx.Client`. It waits for room before each request, and sends none twice."""

    _runtime, _sending_method, _default_class = BLOCKING, "handle_request", "HTTPTransport"

    def handle_request(self, request: Any) -> Any:
        return run_sync(exchange(self._budget, request, self._wrapped(request).handle_request, self._tracer))

    def close(self) -> None:
        for transport in self._all_wrapped():
            transport.close()

    def __enter__(self) -> Self:
        if self._given is not None:
            self._given.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        for transport in self._all_wrapped():
            transport.__exit__(*error)


class AsyncRateLimitTransport(_Transport):
    """`RateLimitTransport` for `httpx.AsyncClient` on asyncio, with an async limiter."""

    _runtime, _sending_method, _default_class = ASYNCIO, "handle_async_request", "AsyncHTTPTransport"

    async def handle_async_request(self, request: Any) -> Any:
        return await exchange(
            self._budget, request, self._wrapped(request).handle_async_request, self._tracer
        )

    async def aclose(self) -> None:
        for transport in self._all_wrapped():
            await transport.aclose()
        await self._budget.finish()

    async def __aenter__(self) -> Self:
        if self._given is not None:
            await self._given.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        for transport in self._all_wrapped():
            await transport.__aexit__(*error)
        await self._budget.finish()
