"""Every unary method as JSON over HTTP, and the probes."""

import json
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from time import perf_counter
from typing import Final

from google.protobuf import json_format
from google.protobuf.message import Message
from grpc import StatusCode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ratelimit_server._calls import CallError, Dispatcher, Method, Scope, invalid, refusal_of
from ratelimit_server._config import Caller
from ratelimit_server._listeners.http.listener import read_body, while_connected
from ratelimit_server._listeners.sockets import is_loopback
from ratelimit_server._services import METHODS
from ratelimit_server._telemetry import CONTENT_TYPE, Exposition

JSON: Final = "application/json"
MAX_JSON_VALUES: Final = 15_000
"""Objects and arrays in a body. The largest batch and the largest Envoy request both fit."""

_JSON_STRING: Final = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# How protobuf reports a number or a switch in the place of a message.
_NOT_AN_OBJECT: Final = re.compile(
    r"'\w+' object is not iterable|expected string or bytes-like object, got '\w+'"
)

_HTTP_STATUS: Final = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}


def http_status(error: CallError) -> HTTPStatus:
    return _HTTP_STATUS.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)


def is_json(request: Request) -> bool:
    """A web page cannot send this type to another origin without a preflight, which is never granted."""
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == JSON


def _refuse_web_pages(request: Request, dispatcher: Dispatcher, *, on_loopback: bool) -> None:
    if on_loopback and not dispatcher.settings.tokens:
        # A page can point its own name at loopback, and is then of the same origin.
        host = request.headers.get("host", "localhost")
        name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
        own_origin = f"{request.scope['scheme']}://{host}"
        if not is_loopback(name) or request.headers.get("origin", own_origin) != own_origin:
            problem = "without tokens, a loopback listener refuses a foreign Host or Origin"
            raise CallError(StatusCode.PERMISSION_DENIED, problem)


def scope_of(request: Request, dispatcher: Dispatcher, *, on_loopback: bool) -> Scope:
    _refuse_web_pages(request, dispatcher, on_loopback=on_loopback)
    return dispatcher.scope(
        Caller(request.headers.get("authorization"), on_loopback, request.state.certificate)
    )


def _check_outline(text: str) -> None:
    """Protobuf reads JSON slowly, so a body that no method could accept is refused before it does."""
    if not text.lstrip().startswith("{"):
        raise ValueError("the body must be a JSON object")
    # The second count, which leaves out the marks in strings, is rarely needed.
    if _count_values(text) > MAX_JSON_VALUES and _count_values(_JSON_STRING.sub("", text)) > MAX_JSON_VALUES:
        raise ValueError(f"a body takes at most {MAX_JSON_VALUES:,} JSON values; send fewer items")


def _count_values(text: str) -> int:
    """Each value follows one of these marks."""
    return sum(map(text.count, "{[,"))


async def _parsed(request: Request, method: Method) -> Message:
    body = await read_body(request)
    try:
        _check_outline(text := body.decode("utf-8-sig") or "{}")
        return json_format.Parse(text, method.request())
    except (json_format.ParseError, ValueError) as error:
        problem = _NOT_AN_OBJECT.sub("expected a JSON object", str(error)[:300])
        raise invalid(f"not a valid request: {problem!r}") from None


def _code_of(error: CallError | HTTPException) -> StatusCode:
    if isinstance(error, CallError):
        return error.code
    late = error.status_code == HTTPStatus.REQUEST_TIMEOUT
    return StatusCode.DEADLINE_EXCEEDED if late else StatusCode.RESOURCE_EXHAUSTED


async def call_with_json(
    request: Request, dispatcher: Dispatcher, method: Method, *, on_loopback: bool
) -> Message:
    started, code = perf_counter(), StatusCode.CANCELLED
    try:
        scope = scope_of(request, dispatcher, on_loopback=on_loopback)
        message = await _parsed(request, method)
        reply = await while_connected(request, dispatcher.call(method, scope, message))
        code = StatusCode.OK
        return reply
    except (CallError, HTTPException) as error:
        code = _code_of(error)
        raise
    except Exception as error:
        code = (refusal := refusal_of(error)).code
        raise refusal from None
    finally:
        dispatcher.observe(method, code, started, request.headers)


def metrics_route(path: str, dispatcher: Dispatcher, exposition: Exposition, *, on_loopback: bool) -> Route:
    async def metrics(request: Request) -> Response:
        try:
            _refuse_web_pages(request, dispatcher, on_loopback=on_loopback)
        except CallError as error:
            return _refusal(error, http_status(error))
        page = await exposition.page(for_envoy=dispatcher.settings.envoy is not None)
        return Response(page, headers={"content-type": CONTENT_TYPE})

    return Route(path, metrics)


def _refusal(error: CallError, status: HTTPStatus) -> Response:
    """The body is a google.rpc.Status."""
    headers = {"www-authenticate": "Bearer"} if status is HTTPStatus.UNAUTHORIZED else {}
    body = json.dumps({"code": error.code.value[0], "message": str(error)})
    return Response(body + "\n", status, {**headers, **dict(error.trailers)}, JSON)


def api_routes(dispatcher: Dispatcher, is_ready: Callable[[], bool], *, on_loopback: bool) -> list[Route]:
    def endpoint(method: Method) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            if not is_json(request):
                error = invalid(f"send `content-type: {JSON}`")
                return _refusal(error, HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
            try:
                reply = await call_with_json(request, dispatcher, method, on_loopback=on_loopback)
            except CallError as error:
                return _refusal(error, http_status(error))
            except HTTPException as error:
                return _refusal(CallError(_code_of(error), error.detail), HTTPStatus(error.status_code))
            text = json_format.MessageToJson(reply, indent=None, always_print_fields_with_no_presence=True)
            return Response(text + "\n", media_type=JSON)

        return answer

    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        ready = is_ready()
        return PlainTextResponse("ready\n" if ready else "not ready\n", 200 if ready else 503)

    methods = [Route(path, endpoint(method), methods=["POST"]) for path, method in METHODS.items()]
    return [Route("/healthz", healthz), Route("/readyz", readyz), *methods]
