"""The HTTP endpoints of envoyproxy/ratelimit."""

from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Final, cast

from google.protobuf import json_format
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ratelimit_server._calls import CallError, Dispatcher
from ratelimit_server._envoy.config.rules import Level
from ratelimit_server._envoy.rls_pb2 import RateLimitResponse
from ratelimit_server._listeners.http.api import call_with_json, caller_of, http_status, is_json
from ratelimit_server._services import METHODS

_METHOD: Final = METHODS["/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"]


def service_routes(
    dispatcher: Dispatcher, is_healthy: Callable[[], bool], *, on_loopback: bool
) -> list[Route]:
    async def healthcheck(_: Request) -> Response:
        return PlainTextResponse("OK") if is_healthy() else Response(None, HTTPStatus.INTERNAL_SERVER_ERROR)

    async def decide(request: Request) -> Response:
        if "origin" in request.headers and not is_json(request):  # A refund would lift a limit.
            return PlainTextResponse("a browser must send JSON as such", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        reply = await call_with_json(request, dispatcher, _METHOD, on_loopback=on_loopback)
        if isinstance(reply, CallError):
            return PlainTextResponse(str(reply), http_status(reply))
        denied = cast(RateLimitResponse, reply).overall_code == RateLimitResponse.OVER_LIMIT
        status = HTTPStatus.TOO_MANY_REQUESTS if denied else HTTPStatus.OK
        return Response(json_format.MessageToJson(reply, indent=None), status, media_type="application/json")

    return [Route("/healthcheck", healthcheck), Route("/json", decide, methods=["GET", "POST", "PUT"])]


def debug_routes(dispatcher: Dispatcher, *, on_loopback: bool) -> list[Route]:
    async def rlconfig(request: Request) -> Response:
        try:
            scope = dispatcher.scope(caller_of(request, dispatcher, on_loopback=on_loopback))
            if scope.settings.tokens:
                scope.require_admin()
        except CallError as error:
            return PlainTextResponse(str(error), http_status(error))
        envoy = scope.settings.envoy
        domains = (
            [item for item in envoy.domains.items() if scope.token.reaches_domain(item[0])] if envoy else []
        )
        return PlainTextResponse("".join(line for name, level in domains for line in _limits(name, level)))

    return [Route("/rlconfig", rlconfig)]


def _limits(parent: str, level: Level) -> Iterator[str]:
    for rule in level.rules:
        path = f"{parent}.{rule.name}"
        modes = f"shadow_mode: {rule.shadow_mode}, quota_mode: {rule.quota_mode}".lower()
        if limit := rule.rate_limit:
            unit = limit.unit.name.upper() if limit.unit else "UNKNOWN"
            yield f"{path}: unit={unit} requests_per_unit={limit.count}, {modes}\n"
        elif rule.limiter:
            yield f"{path}: limiter={rule.limiter}, {modes}\n"
        yield from _limits(path, rule.children)
