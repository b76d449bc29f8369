"""The middleware for WSGI."""

from collections.abc import Callable, Iterable
from http.client import responses
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratelimit._adapters import Request
from ratelimit._limiters import KeyedResultLimiter
from ratelimit._runtime import BLOCKING, run_sync
from ratelimit.middleware._core import Headers, Middleware


class _WSGIRequest(Request):
    def _lines_of(self, name: str) -> list[str]:
        # Only WSGI spells `_` and `-` alike. Elsewhere the app takes them for two headers, and so must we.
        return super()._lines_of(name.replace("_", "-"))


def _request(environ: WSGIEnvironment) -> Request:
    # Some servers give the content's length and type under two names, so these are gathered by name.
    headers = {
        name.removeprefix("HTTP_").replace("_", "-"): str(value)
        for name, value in environ.items()
        if name.startswith(("HTTP_", "CONTENT_"))
    }.items()
    # WSGI hands over the path's bytes as Latin-1.
    path = environ.get("PATH_INFO", "").encode("latin-1", "replace").decode(errors="replace")
    peer = environ.get("REMOTE_ADDR") or None
    return _WSGIRequest(environ["REQUEST_METHOD"], path or "/", peer=peer, headers=headers, raw=environ)


class WSGIMiddleware(Middleware[WSGIApplication, KeyedResultLimiter]):
    """Limits the requests of a WSGI app, with a sync keyed limiter."""

    _runtime = BLOCKING

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = _request(environ)
        result = run_sync(self._decide(request))
        if result is None:
            return self.app(environ, start_response)
        if not result:
            status, headers, body = run_sync(self._refusal(request, result))
            start_response(f"{status:d} {responses.get(status, 'Denied')}", headers)
            return [body]

        quota_headers = self._admit(request, result)

        def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
            added = quota_headers(name for name, _ in headers)
            return start_response(status, [*headers, *added], exc_info)

        return self.app(environ, start)
