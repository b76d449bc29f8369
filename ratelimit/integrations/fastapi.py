"""Limits on the routes of a FastAPI or Starlette app."""

import inspect
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar, Unpack

from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from ratelimit._core import Result
from ratelimit._runtime import ASYNCIO
from ratelimit._web.admission import Admission
from ratelimit._web.headers import asgi_headers
from ratelimit._web.request import ASGIRequest
from ratelimit._web.route_limits import AppRouteLimits, RouteOptions
from ratelimit._web.route_rules import PlacedRules, RouteRule, check_marks, marks_of
from ratelimit._web.user_input import Key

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

    def _guard(self, target: Any) -> None:
        holder = getattr(target, "router", target)
        # The ways into a class, an included router, a mounted router, and the start of either.
        for name in ("dispatch", "handle", "middleware_stack", "lifespan_context"):
            if entry := getattr(holder, name, None):
                setattr(holder, name, self._needing_app(entry))

    def _install(self, app: Any) -> None:
        table = _RouteTable(self, app)
        app.add_middleware(_Middleware, table)
        # Innermost, where it sees the view's own response.
        app.user_middleware.append(app.user_middleware.pop(0))
        if describe := getattr(app, "openapi", None):
            app.openapi = lambda: table.with_429(describe())


def _routes_in(holder: Any) -> Iterable[Any]:
    """Return the routes of a router, an app or a mount, also where middleware wraps the mounted app."""
    holder = getattr(holder, "original_router", holder)
    while holder is not None and not getattr(holder, "routes", None):
        holder = getattr(holder, "app", None)
    return () if holder is None else holder.routes


def _walk(holder: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each route, with its whole path. Newer releases of FastAPI keep included routers as a tree."""
    for route in getattr(routing, "iter_route_contexts", iter)(_routes_in(holder)):
        path = prefix + (getattr(route, "host", None) or getattr(route, "path_format", None) or "")
        if isinstance(_original(route), Route | WebSocketRoute):
            yield path, route
        else:
            yield from _walk(route, path.removesuffix("/{path}"))


def _original(route: Any) -> Any:
    return getattr(route, "original_route", route)


def _served(route: Any) -> Any:
    """The copy that serves an included WebSocket or plain route."""
    served = getattr(route.matches, "__self__", None)
    return served if isinstance(served, Route | WebSocketRoute) else None


def _identity(route: Any) -> int:
    """Older releases of FastAPI copy the routes that they include, so that only the view stays the same."""
    copies = hasattr(routing, "APIRouter") and not hasattr(routing, "iter_route_contexts")
    return id(route.endpoint if copies else _original(route))


def _branches(holder: Any) -> list[Any]:
    return [route for route in _routes_in(holder) if not isinstance(route, Route | WebSocketRoute)]


def _height(holder: Any) -> int:
    return 1 + max(map(_height, _branches(holder)), default=0)


def _ways_to(router: Any, holder: Any) -> int:
    if _routes_in(holder) is router.routes:
        return 1
    return sum(_ways_to(router, branch) for branch in _branches(holder))


def _routers_around(limits: RouteLimits, app: Any) -> dict[int, list[Any]]:
    """The marked routers of each route, by its identity, from the inside out."""
    everywhere = Counter(_identity(route) for _, route in _walk(app))
    members = [
        (router, Counter(_identity(route) for _, route in _walk(router))) for router in limits._routers
    ]
    members.sort(key=lambda pair: (pair[1].total(), _height(pair[0]), marks_of(pair[0], limits).exempt))
    around: dict[int, list[Any]] = {identity: [] for identity in everywhere}
    for router, held in members:
        has_limits, ways = marks_of(router, limits).rules, max(_ways_to(router, app), 1)
        for identity in held.keys() & everywhere.keys():
            # A route has the same limits on all of its paths, so an exemption must cover every one.
            if has_limits or held[identity] * ways >= everywhere[identity]:
                around[identity].append(router)
    return around


def _calling_package() -> str:
    """Return the package of the code that sets the app up, since many apps keep the default title."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        name, spec = frame.f_globals.get("__name__", ""), frame.f_globals.get("__spec__")
        if name in ("__main__", "__mp_main__"):  # A file has one name, whether it is run or imported.
            name = spec.name if spec else Path(frame.f_code.co_filename).stem
        if (package := name.partition(".")[0]) != "ratelimit":
            return str(package)
    return ""


class _Limited(NamedTuple):
    name: str
    rules: dict[str, PlacedRules]

    def rules_for(self, method: str) -> PlacedRules:
        return self.rules.get(method, self.rules[""])


class _RouteTable:
    """Finds the limits of an app's routes, and has each route ask for them once it has been chosen."""

    def __init__(self, limits: RouteLimits, app: Any) -> None:
        self.limits, self._app = limits, app
        self.app_name = f"{_calling_package()} {getattr(app, 'title', '')}".rstrip()
        self.by_route: dict[int, _Limited] = {}
        self._version: object = None
        self._described: object = None

    def refresh(self) -> None:
        if self._version != (version := (self.limits._changes, len(self._app.routes))):
            self.scan()
            self._version = version

    def scan(self) -> None:
        limits, routers = self.limits, _routers_around(self.limits, self._app)
        by_route: dict[int, _Limited] = {}
        layers: list[object] = []
        for path, route in _walk(self._app):
            view, methods = route.endpoint, sorted(getattr(route, "methods", None) or ())
            view_class = view if isinstance(view, type) else None
            entries = (getattr(view_class, name, None) for name in ("on_connect", "dispatch"))
            rules = limits._rules_of(view_class, (*entries, view, *routers[_identity(route)]), layers)
            if methods:  # It is also handed other methods, only to answer 405.
                rules = {method: rules.get(method, rules[""]) for method in methods} | {"": ()}
            limited = _Limited(" ".join([*methods, path]), rules)
            for served in filter(None, (_original(route), _served(route))):
                by_route.setdefault(id(served), limited)
                if "handle" not in vars(served):
                    served.handle = partial(_handle, id(served), served.handle)
        check_marks(limits, limits._marked, layers)
        self.by_route = by_route

    def with_429(self, schema: dict[str, Any]) -> dict[str, Any]:
        if schema is self._described:
            return schema
        self.scan()
        for path, route in _walk(self._app):
            limited = self.by_route[id(_original(route))]
            for method in getattr(route, "methods", None) or ():
                operation = schema.get("paths", {}).get(path, {}).get(method.lower())
                if operation and any(
                    not rule.methods or method in rule.methods for _, rule in limited.rules_for(method)
                ):
                    operation.setdefault("responses", {}).setdefault(
                        "429", {"description": "Too Many Requests"}
                    )
        self._described = schema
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
            # The first request looks again, since the app's own start may add routes.
            table.scan() if scope["type"] == "lifespan" else table.refresh()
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
            visit.seen = None  # It leads back to the scope, and a cycle would wait for the garbage collector.
            if visit.admission and visit.admission.is_open:
                await visit.admission.settle()


async def _handle(route: int, handle: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Stands in for a route's `handle`. Apps can share a route, so the limits come with the request."""
    read: list[Message] = []

    async def read_and_keep() -> Message:
        read.append(await receive())
        return read[-1]

    async def read_again() -> Message:
        return read.pop(0) if read else await receive()

    visits, is_http = scope.get(_VISITS, ()), scope["type"] == "http"
    for visit in visits:
        limited = visit.table.by_route.get(route)
        if not (limited and (rules := limited.rules_for(scope.get("method", "")))):
            continue
        # One `RouteLimits` may be on an app and on another that is mounted in it.
        if any(other.admission and other.table.limits is visit.table.limits for other in visits):
            continue
        request = Request(scope, read_and_keep) if is_http else WebSocket(scope, receive, send)
        visit.seen = ASGIRequest(scope)
        visit.admission = await visit.table.limits._admit(
            ASYNCIO, visit.table.app_name, limited.name, rules, request, visit.seen
        )
        if visit.admission.allowed:
            continue
        if is_http or "websocket.http.response" in (scope.get("extensions") or ()):
            raise RateLimited(visit.admission.result())
        return await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
    # A user's function may have read the body, which the view needs too.
    return await handle(scope, read_again if read else receive, send)
