"""`/auth/NAME`, which nginx, Caddy and Traefik ask before they pass a request on."""

from time import monotonic, perf_counter
from typing import Final

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from ratelimit._web import asgi_headers
from ratelimit_server._calls import CallError, CallName, Dispatcher, refusal_of
from ratelimit_server._config import TOKEN_HEADER, Caller
from ratelimit_server._listeners.http.api import http_status
from ratelimit_server._services import plan_visit

GATEWAY_TIMEOUT: Final = 2.0
"""How long the examples' gateways wait. No header can say otherwise, because it might be the visitor's."""

_CALL: Final = CallName("ratelimit.Sites", "Auth", "Sites/Auth")
_TOKEN: Final = TOKEN_HEADER.lower().encode()
_DENIED: Final = b"Too Many Requests\n"
_DENIED_HEADERS: Final = PlainTextResponse(_DENIED).raw_headers
_ALLOWED_HEADERS: Final = [(b"content-length", b"0")]


def sites_route(dispatcher: Dispatcher) -> Mount:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        started = perf_counter()
        reply: int | CallError | None = None
        try:
            token = dict(scope["headers"]).get(_TOKEN)
            bearer = f"Bearer {token.decode('latin-1')}" if token else None
            # Host and Origin are the visitor's, so they go unchecked. Loopback has no privilege here.
            caller = Caller(bearer, False, scope["state"]["certificate"])
            # The visitor's path may follow the site's name.
            plan = plan_visit(dispatcher.scope(caller), scope["path"].split("/", 3)[2], scope)
            deadline = monotonic() + max(GATEWAY_TIMEOUT, 2 * dispatcher.settings.store_timeout)
            reply, told = await dispatcher.decide(plan, deadline)
        except Exception as error:
            reply = refusal_of(error)
        finally:
            dispatcher.observe(_CALL, reply, started, Headers(scope=scope) if dispatcher.tracing else {})
        if isinstance(reply, CallError):
            return await _refusal(reply)(scope, receive, send)
        body, headers = (b"", _ALLOWED_HEADERS) if reply == 200 else (_DENIED, _DENIED_HEADERS)
        await send({"type": "http.response.start", "status": reply, "headers": asgi_headers(told) + headers})
        return await send({"type": "http.response.body", "body": body})

    return Mount("/auth", answer)


def _refusal(error: CallError) -> PlainTextResponse:
    status = http_status(error)
    advice = f" (here, the token goes in {TOKEN_HEADER} instead)" if status == 401 else ""
    return PlainTextResponse(f"{error}{advice}\n", status)
