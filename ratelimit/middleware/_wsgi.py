"""The middleware for WSGI."""

from collections.abc import Callable, Iterable
from http.client import responses
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratelimit._limiters import KeyedResultLimiter
from ratelimit._runtime import BLOCKING, run_sync
from ratelimit._web import Headers, WSGIRequest
from ratelimit.middleware._core import Middleware


class WSGIMiddleware(Middleware[WSGIApplication, KeyedResultLimiter]):
    """Limits the requests of a WSGI app, with a sync keyed limiter."""

    _runtime = BLOCKING

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = WSGIRequest(environ)
        decision = run_sync(self._decide(request))
        if decision is None:
            return self.app(environ, start_response)
        result, quotas = decision
        if not result:
            status, headers, body = run_sync(self._refusal(request, result, quotas))
            start_response(f"{status:d} {responses.get(status, 'Denied')}", headers)
            return [body]

        quota_headers = self._admit(request, quotas)

        def start(status: str, headers: Headers, exc_info: Any = None) -> Callable[[bytes], object]:
            added = quota_headers(name for name, _ in headers)
            return start_response(status, [*headers, *added], exc_info)

        return self.app(environ, start)
