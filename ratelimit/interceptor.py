"""Rate limits for grpcio servers. The key functions of `ratelimit.middleware` work here too."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, ClassVar, Final, Generic, TypeAlias, TypeVar
from urllib.parse import unquote

import grpc
from google.rpc.code_pb2 import RESOURCE_EXHAUSTED
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from ratelimit import aio
from ratelimit._core import Result, exceeded
from ratelimit._limiters import protocols as _interfaces
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync
from ratelimit._web import Hook, Key, Request, RequestLimiter, by_address, host_of, resolved

__all__ = ["AsyncRateLimitInterceptor", "Call", "RateLimitInterceptor"]

_L = TypeVar("_L")
_Behavior: TypeAlias = Callable[..., Any]
_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any] | None"

_HEALTH: Final = "grpc.health.v1.Health"
_KINDS: Final = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


class Call(Request):
    """An RPC. `path` is "/package.Service/Method", `header` reads the metadata, and `raw` is the context."""

    message: Any = None
    """The request message, or None if the client streams."""


def _call(path: str, message: Any, context: Any) -> Call:
    scheme, _, endpoint = context.peer().partition(":")
    peer = host_of(unquote(endpoint)) if scheme in ("ipv4", "ipv6") else None
    metadata = (
        (name, value.decode("latin-1") if isinstance(value, bytes) else value)
        for name, value in context.invocation_metadata() or ()
    )
    call = Call("POST", path, peer=peer, headers=metadata, raw=context)
    call.message = message
    return call


def _abort(context: Any, denial: Result) -> Any:
    status = Status(code=RESOURCE_EXHAUSTED, message=str(exceeded(denial)))
    if denial.retry_after:
        status.details.add().Pack(RetryInfo(retry_delay=timedelta(0, denial.retry_after)))
    context.set_trailing_metadata((("grpc-status-details-bin", status.SerializeToString()),))
    return context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, status.message)


_Decide: TypeAlias = Callable[[Any, Any], Any]
"""From a handler's request and context to a coroutine that gives the denial, if there is one."""


class _Interceptor(Generic[_L]):
    _runtime: ClassVar[Runtime]

    def __init__(
        self,
        limiter: _L | None,
        *,
        key: Hook[Call, Key] = by_address,
        cost: Hook[Call, int] | None = None,
        tier: Hook[Call, str | None] | None = None,
        skip: Hook[Call, bool] | None = None,
        paths: Mapping[str, _L | None] | None = None,
    ) -> None:
        """`paths` maps services and methods to limiters. Health checks have no limit unless it names them."""
        paths = dict(paths or {})
        if not any(resolved(str(prefix)) == [_HEALTH] for prefix in paths):
            paths[f"/{_HEALTH}"] = None
        user = type(self).__name__
        self._request_limiter = RequestLimiter(
            self._runtime, user, limiter, paths, key=key, cost=cost, tier=tier, skip=skip
        )

    def _limited(self, handler: _Handler, path: str) -> _Handler:
        """The decision is made inside the handler: only there is the peer known, and blocking harmless."""
        if handler is None or not self._request_limiter.covers(path):
            return handler

        async def decide(request: Any, context: Any) -> Result | None:
            call = _call(path, None if handler.request_streaming else request, context)
            decision = await self._request_limiter.decide(call)
            return None if decision is None or decision[0] else decision[0]

        kind = _KINDS[handler.request_streaming, handler.response_streaming]
        behavior = self._wrap(getattr(handler, kind), decide, streams=handler.response_streaming)
        limited: _Handler = getattr(grpc, f"{kind}_rpc_method_handler")(
            behavior, handler.request_deserializer, handler.response_serializer
        )
        return limited

    def _wrap(self, behavior: _Behavior, decide: _Decide, *, streams: bool) -> _Behavior:
        raise NotImplementedError


class RateLimitInterceptor(_Interceptor[_interfaces.KeyedResultLimiter], grpc.ServerInterceptor):
    """For `grpc.server`, with a sync keyed limiter. A stream is charged once, when it opens."""

    _runtime = BLOCKING

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], _Handler],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> _Handler:
        return self._limited(continuation(handler_call_details), handler_call_details.method)

    def _wrap(self, behavior: _Behavior, decide: _Decide, *, streams: bool) -> _Behavior:
        @functools.wraps(behavior)  # grpcio reads a handler's own thread pool from its attributes.
        def limited(request: Any, context: Any, *more: Any) -> Any:
            if (denial := run_sync(decide(request, context))) is not None:
                _abort(context, denial)
            return behavior(request, context, *more)

        return limited


class AsyncRateLimitInterceptor(_Interceptor[aio.KeyedResultLimiter], grpc.aio.ServerInterceptor):
    """For `grpc.aio.server`, with an async keyed limiter. A stream is charged once, when it opens."""

    _runtime = ASYNCIO

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[_Handler]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> _Handler:
        return self._limited(await continuation(handler_call_details), handler_call_details.method)

    def _wrap(self, behavior: _Behavior, decide: _Decide, *, streams: bool) -> _Behavior:
        """grpc.aio picks how to run a handler by its kind of function, so the wrapper is of the same kind."""
        loop = asyncio.get_running_loop()

        async def admit(request: Any, context: Any) -> None:
            if (denial := await decide(request, context)) is not None:
                await _abort(context, denial)

        async def coroutine(request: Any, context: Any) -> Any:
            await admit(request, context)
            return await behavior(request, context)

        async def async_generator(request: Any, context: Any) -> AsyncIterator[Any]:
            await admit(request, context)
            async with contextlib.aclosing(behavior(request, context)) as responses:
                async for response in responses:
                    yield response

        def in_thread(request: Any, context: Any) -> Any:
            denial = asyncio.run_coroutine_threadsafe(decide(request, context), loop).result()
            # A thread's context does not raise on an abort.
            return behavior(request, context) if denial is None else _abort(context, denial)

        def generator(request: Any, context: Any) -> Iterator[Any]:
            yield from in_thread(request, context) or ()

        if inspect.iscoroutinefunction(behavior):
            return coroutine
        if inspect.isasyncgenfunction(behavior):
            return async_generator
        return generator if streams else in_thread
