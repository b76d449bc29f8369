"""`/auth/NAME`, which nginx, Caddy and Traefik ask before they pass a request on."""

import re
from time import perf_counter
from typing import Final

from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ratelimit._adapters import Headers
from ratelimit_server._calls import CallError, CallName, Dispatcher, refusal_of
from ratelimit_server._config import TOKEN_HEADER, Caller
from ratelimit_server._listeners.http.api import http_status
from ratelimit_server._services import plan_visit

_CALL: Final = CallName("ratelimit.Sites", "Auth", "Sites/Auth")


class _Endpoint:
    """An ASGI app, because Starlette gives only those every method."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = perf_counter()
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
        by_name = dict(headers)
        reply: Response | CallError | None = None
        try:
            reply = await self._decide(scope, headers, by_name.get(TOKEN_HEADER.lower()))
        except Exception as error:
            reply = refusal_of(error)
        finally:
            self._dispatcher.observe(_CALL, reply, started, by_name)
        if isinstance(reply, CallError):
            status = http_status(reply)
            advice = f" (here, the token goes in {TOKEN_HEADER} instead)" if status == 401 else ""
            reply = PlainTextResponse(f"{reply}{advice}\n", status)
        await reply(scope, receive, send)

    async def _decide(self, scope: Scope, headers: Headers, token: str | None) -> Response:
        # Host and Origin are the visitor's, so they go unchecked. Nothing here needs loopback's privilege.
        caller = Caller(token and f"Bearer {token}", False, scope["state"]["certificate"])
        plan = plan_visit(self._dispatcher.scope(caller), scope["path_params"]["site"], headers)
        status, told = plan.respond(await self._dispatcher.decide(plan.groups) if plan.groups else ())
        if status == 200:
            return Response(headers=dict(told))
        return PlainTextResponse("Too Many Requests\n", status, dict(told))


def sites_route(dispatcher: Dispatcher) -> Route:
    route = Route("/auth/{site}", _Endpoint(dispatcher))
    # The visitor's path may follow. Starlette's own pattern for that stops at an encoded line break.
    route.path_regex = re.compile(r"/auth/(?P<site>[^/]+)")
    return route
