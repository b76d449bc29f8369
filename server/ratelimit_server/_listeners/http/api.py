"""Every unary method as JSON over HTTP, and the probes."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine
from functools import partial
from http import HTTPStatus
from typing import Any, Final, NamedTuple

from google.protobuf import json_format
from google.protobuf.message import Message
from grpc import StatusCode
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ratelimit_server._calls import CallError, Dispatcher, Method, invalid, refusal_of
from ratelimit_server._config import Caller
from ratelimit_server._listeners.http import listener
from ratelimit_server._listeners.sockets import is_loopback
from ratelimit_server._listeners.timeouts import seconds_of
from ratelimit_server._services import METHODS
from ratelimit_server._telemetry import CONTENT_TYPE, Exposition

JSON: Final = "application/json"
MAX_BODY_BYTES: Final = 1024 * 1024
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
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.REQUEST_TIMEOUT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}


def http_status(error: CallError) -> HTTPStatus:
    return _HTTP_STATUS.get(error.code, HTTPStatus.INTERNAL_SERVER_ERROR)


def is_json(request: Request) -> bool:
    """A web page cannot send this type to another origin without a preflight, which is never granted."""
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == JSON


def caller_of(request: Request, dispatcher: Dispatcher, *, on_loopback: bool) -> Caller:
    """Say who sent a request, and refuse it if that may be a web page."""
    if on_loopback and not dispatcher.settings.tokens:
        # A page can point its own name at loopback to become same-origin, so the Host is checked too.
        host = request.headers.get("host", "localhost")
        name = host if host.endswith("]") or ":" not in host else host.rpartition(":")[0]
        own_origin = f"{request.scope['scheme']}://{host}"
        if not is_loopback(name) or request.headers.get("origin", own_origin) != own_origin:
            problem = "without tokens, a loopback listener refuses a foreign Host or Origin"
            raise CallError(StatusCode.PERMISSION_DENIED, problem)
    return Caller(request.headers.get("authorization"), on_loopback, request.state.certificate)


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


class _JsonUpload(NamedTuple):
    request: Request

    async def parse(self, kind: type[Message]) -> Message:
        body = bytearray()
        try:
            async with asyncio.timeout(listener.READ_TIMEOUT):
                async for chunk in self.request.stream():
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise CallError(
                            StatusCode.RESOURCE_EXHAUSTED, f"the body is over {MAX_BODY_BYTES:,} bytes"
                        )
            _check_outline(text := body.decode("utf-8-sig") or "{}")
            return json_format.Parse(text, kind())
        except (TimeoutError, ClientDisconnect):
            raise CallError(StatusCode.DEADLINE_EXCEEDED, "the body did not arrive in time") from None
        except (json_format.ParseError, ValueError) as error:
            problem = _NOT_AN_OBJECT.sub("expected a JSON object", str(error)[:300])
            raise invalid(f"not a valid request: {problem!r}") from None

    async def while_connected(self, work: Coroutine[Any, Any, object]) -> None:
        """Cancel `work` if the caller hangs up. Once the body has been read, no other message can arrive."""
        hang_up, working = asyncio.ensure_future(self.request.receive()), asyncio.create_task(work)
        try:
            await asyncio.wait([hang_up, working], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise CallError(StatusCode.DEADLINE_EXCEEDED, "the caller hung up")
            working.result()
        finally:
            hang_up.cancel()
            working.cancel()
            del working  # Its exception's traceback holds this frame, which would make a cycle.


async def call_with_json(
    request: Request, dispatcher: Dispatcher, method: Method, *, on_loopback: bool
) -> Message | CallError:
    identify = partial(caller_of, dispatcher=dispatcher, on_loopback=on_loopback)
    try:
        timeout = seconds_of(dict(request.headers.raw).get(b"grpc-timeout"), StatusCode.INVALID_ARGUMENT)
    except CallError as error:
        return refusal_of(error)
    return await dispatcher.serve(method, identify, request, _JsonUpload(request), request.headers, timeout)


def metrics_route(path: str, dispatcher: Dispatcher, exposition: Exposition, *, on_loopback: bool) -> Route:
    async def metrics(request: Request) -> Response:
        try:
            caller_of(request, dispatcher, on_loopback=on_loopback)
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
    async def answer(method: Method, request: Request) -> Response:
        if not is_json(request):
            return _refusal(invalid(f"send `content-type: {JSON}`"), HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        reply = await call_with_json(request, dispatcher, method, on_loopback=on_loopback)
        if isinstance(reply, CallError):
            return _refusal(reply, http_status(reply))
        text = json_format.MessageToJson(reply, indent=None, always_print_fields_with_no_presence=True)
        return Response(text + "\n", media_type=JSON)

    async def healthz(_: Request) -> Response:
        return PlainTextResponse("ok\n")

    async def readyz(_: Request) -> Response:
        ready = is_ready()
        return PlainTextResponse("ready\n" if ready else "not ready\n", 200 if ready else 503)

    methods = [Route(path, partial(answer, method), methods=["POST"]) for path, method in METHODS.items()]
    return [Route("/healthz", healthz), Route("/readyz", readyz), *methods]
