"""What the two middlewares share: their options, and their response to a denial."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import ClassVar, Generic, TypeAlias, TypeVar

from ratelimit._base import Duration
from ratelimit._core import Result
from ratelimit._runtime import Runtime
from ratelimit._web import (
    Headers,
    HeaderStyle,
    Hook,
    Key,
    Quota,
    Request,
    RequestLimiter,
    budget_of,
    by_address,
    check_function,
    check_style,
    outcome,
    quota_headers,
    with_earlier,
)

App = TypeVar("App")
L = TypeVar("L")

Denial: TypeAlias = tuple[int, Mapping[str, object], str | bytes]

Decision: TypeAlias = tuple[Result, list[Quota]]


def _header_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _too_many_requests(request: Request, result: Result) -> Denial:
    return 429, {}, "Too Many Requests\n"


class Middleware(Generic[App, L]):
    _runtime: ClassVar[Runtime]

    def __init__(
        self,
        app: App,
        limiter: L | None,
        *,
        key: Hook[Request, Key] = by_address,
        cost: Hook[Request, int] | None = None,
        tier: Hook[Request, str | None] | None = None,
        skip: Hook[Request, bool] | None = None,
        paths: Mapping[str, L | None] | None = None,
        denial: Callable[[Request, Result], Denial | Awaitable[Denial]] = _too_many_requests,
        wait: Duration = 0,
        headers: HeaderStyle = "x",
    ) -> None:
        """`paths` maps prefixes to limiters, and `limiter` serves the rest. None is no limit.

        `denial` returns (status, headers, body). `wait` is how long a request may wait for room.
        `headers` chooses `X-RateLimit-*`, the IETF's fields, both or neither.
        """
        check_function(denial, "denial", blocking=self._runtime.blocking)
        self.app = app
        self._denial, self._style = denial, check_style(headers)
        user = type(self).__name__
        self._request_limiter = RequestLimiter(
            self._runtime, user, limiter, paths or {}, key=key, cost=cost, tier=tier, skip=skip, wait=wait
        )

    async def _decide(self, request: Request) -> Decision | None:
        return await self._request_limiter.decide(request, budget_of(request))

    def _admit(self, request: Request, quotas: list[Quota]) -> Callable[[Iterable[str]], Headers]:
        """Return a function from the header names of the app's response to the headers to add."""
        return partial(quota_headers, self._style, with_earlier(request.raw, self, quotas))

    async def _refusal(
        self, request: Request, result: Result, quotas: list[Quota]
    ) -> tuple[int, Headers, bytes]:
        status, own, content = await outcome(self._runtime, self._denial(request, result))
        if not isinstance(content, str | bytes):
            raise TypeError(f"ratelimit: a denial's body must be text or bytes, not {type(content).__name__}")
        body = content.encode() if isinstance(content, str) else content
        defaults = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
        taken = set(map(str.lower, own))
        headers = [(name, _header_text(value)) for name, value in own.items()]
        headers += [header for header in defaults if header[0].lower() not in taken]
        return (
            status,
            headers + quota_headers(self._style, quotas, own),
            b"" if request.method == "HEAD" else body,
        )
