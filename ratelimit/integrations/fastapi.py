"""Limits on the routes of a FastAPI or Starlette app."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar, Unpack

from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from ratelimit._adapters import (
    Admission,
    AppRouteLimits,
    ASGIRequest,
    Key,
    RouteOptions,
    RouteRule,
    asgi_headers,
    check_marks,
    handlers_of,
)
from ratelimit._core import Result
from ratelimit._runtime import ASYNCIO

try:
    from fastapi import HTTPException, routing
except ImportError:  # Starlette alone.
    from starlette import routing  # type: ignore[no-redef]
    from starlette.exceptions import HTTPException  # type: ignore[assignment]

__all__ = ["RateLimited", "RouteLimits"]

T = TypeVar("T")

_VISITS: Final = "ratelimit.visits"
_STARTS: Final = ("http.response.start", "websocket.accept", "websocket.http.response.start")
_POLICY_VIOLATION: Final = 1008


class RateLimited(HTTPException):
    """Handle it, or the code 429, with `app.exception_handler`. Its response gets the headers."""

    def __init__(self, result: Result) -> None:
        super().__init__(429, "Too Many Requests")
        self.result = result


class RouteLimits(AppRouteLimits):
    """`RouteLimits(app)`, then `@limits.limit("100/minute")` on a view. It applies before dependencies."""

    _blocking, _aborts = False, (StarletteHTTPException,)

    async def take(self, limit: Any, key: Key, n: int = 1, *, scope: str = "messages") -> Result:
        """Charge something that is no request, such as a message on a WebSocket."""
        return await self._take(ASYNCIO, limit, key, n, scope)

    def __init__(self, app: Any = None, **options: Unpack[RouteOptions]) -> None:
        self._routers: list[Any] = []
        super().__init__(app, **options)

    def _apply(self, target: T, rule: RouteRule | None) -> T:
        if hasattr(target, "routes"):
            self._routers.append(target)
        return super()._apply(target, rule)

    def _install(self, app: Any) -> None:
        table = _RouteTable(self, app)
        app.add_middleware(_Middleware, table)
        # Innermost, where it sees the view's own response.
        app.user_middleware.append(app.user_middleware.pop(0))
        if describe := getattr(app, "openapi", None):
            app.openapi = lambda: table.with_429(describe())


def _walk(routes: Iterable[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each route, with its whole path. Newer releases of FastAPI keep included routers as a tree."""
    for route in getattr(routing, "iter_route_contexts", iter)(routes):
        path = prefix + (getattr(route, "path_format", None) or "")
        if isinstance(getattr(route, "original_route", route), Route | WebSocketRoute):
            yield path, route
        else:
            yield from _walk(getattr(route, "routes", None) or (), path.removesuffix("/{path}"))


class _Limited(NamedTuple):
    name: str
    rules: dict[str, tuple[RouteRule, ...]]
    """By the HTTP method, and under "" for any other."""


class _RouteTable:
    """Finds the limits of an app's routes, and has each route ask for them once it has been chosen."""

    def __init__(self, limits: RouteLimits, app: Any) -> None:
        self.limits, self._app = limits, app
        self.by_route: dict[int, _Limited] = {}
        self._version: object = None

    def refresh(self) -> None:
        limits, routes = self.limits, self._app.routes
        if self._version == (version := (limits._changes, len(routes))):
            return
        routers = limits._routers
        # The smaller of two routers that hold a view is the inner one.
        members = sorted(
            ((router, [route.endpoint for _, route in _walk(router.routes)]) for router in routers),
            key=lambda pair: len(pair[1]),
        )
        by_route: dict[int, _Limited] = {}
        views = []
        for path, route in _walk(routes):
            view = route.endpoint
            around = view, *(router for router, inside in members if view in inside)
            handlers = handlers_of(view) if isinstance(view, type) else {}
            rules = {
                method: limits._rules_of((one, *around)) for method, one in (handlers | {"": None}).items()
            }
            limited = _Limited(" ".join([*sorted(getattr(route, "methods", None) or ()), path]), rules)
            views += [view, *handlers.values()]
            for served in filter(
                None, (getattr(route, "original_route", route), getattr(route, "starlette_route", None))
            ):
                by_route.setdefault(id(served), limited)
                if "handle" not in vars(served):
                    served.handle = partial(_handle, id(served), served.handle)
        in_force = {rule for limited in by_route.values() for own in limited.rules.values() for rule in own}
        check_marks(limits._marked, in_force, views)
        self.by_route, self._version = by_route, version

    def with_429(self, schema: dict[str, Any]) -> dict[str, Any]:
        self.refresh()
        for path, route in _walk(self._app.routes):
            rules = self.by_route[id(getattr(route, "original_route", route))].rules[""]
            for method in getattr(route, "methods", None) or ():
                operation = schema.get("paths", {}).get(path, {}).get(method.lower())
                if operation and any(not rule.methods or method in rule.methods for rule in rules):
                    operation.setdefault("responses", {}).setdefault(
                        "429", {"description": "Too Many Requests"}
                    )
        return schema


@dataclass(slots=True)
class _Visit:
    """One request's way through one `RouteLimits`."""

    table: _RouteTable
    seen: ASGIRequest | None = None
    admission: Admission | None = None


class _Middleware:
    """It stands outside the exception handlers, so that it can add headers to their responses too."""

    def __init__(self, app: ASGIApp, table: _RouteTable) -> None:
        self._app, self._table = app, table

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        table = self._table
        try:
            table.refresh()
        except ValueError as error:
            if scope["type"] == "lifespan":  # A server that is only raised at would start anyway.
                await receive()
                await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        if scope["type"] == "lifespan" or not table.limits.enabled:
            return await self._app(scope, receive, send)
        scope[_VISITS] = *scope.get(_VISITS, ()), (visit := _Visit(table))

        async def send_with_quota(message: Message) -> None:
            if (admission := visit.admission) and visit.seen and message["type"] in _STARTS:
                own = list(message.get("headers") or ())
                if admission.is_open:
                    response = Response(status_code=message.get("status", 101))
                    response.raw_headers = own
                    await admission.settle(response)
                added = table.limits._headers(
                    visit.seen, admission, [name.decode("latin-1") for name, _ in own]
                )
                message = {**message, "headers": own + asgi_headers(added)}
            await send(message)

        try:
            return await self._app(scope, receive, send_with_quota)
        finally:
            if visit.admission and visit.admission.is_open:
                await visit.admission.settle(None)


async def _handle(route: int, handle: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Stands in for a route's `handle`. Apps can share a route, so the limits come with the request."""
    read: list[Message] = []

    async def read_and_keep() -> Message:
        read.append(await receive())
        return read[-1]

    async def read_again() -> Message:
        return read.pop(0) if read else await receive()

    for visit in scope.get(_VISITS, ()):
        limited, is_http = visit.table.by_route.get(route), scope["type"] == "http"
        if (
            limited is None
            or visit.admission
            or not (rules := limited.rules.get(scope.get("method"), limited.rules[""]))
        ):
            continue
        request = Request(scope, read_and_keep) if is_http else WebSocket(scope, receive, send)
        visit.seen = ASGIRequest(scope)
        visit.admission = await visit.table.limits._admit(ASYNCIO, limited.name, rules, request, visit.seen)
        if visit.admission.allowed:
            continue
        if is_http or "websocket.http.response" in (scope.get("extensions") or ()):
            raise RateLimited(visit.admission.result())
        return await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
    # A user's function may have read the body, which the view needs too.
    return await handle(scope, read_again if read else receive, send)
