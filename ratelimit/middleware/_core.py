"""What the two middlewares share: their options, and how a `Result` reads in HTTP."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import ClassVar, Final, Generic, TypeAlias, TypeVar

from ratelimit._adapters import Hook, Key, Request, RequestLimiter, by_address, check_function, outcome
from ratelimit._base import Duration
from ratelimit._core import Result
from ratelimit._runtime import Runtime

App = TypeVar("App")
L = TypeVar("L")

Headers: TypeAlias = list[tuple[str, str]]
Denial: TypeAlias = tuple[int, Mapping[str, object], str | bytes]

_QUOTA: Final = "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"
_QUOTA_NAMES: Final = frozenset(map(str.lower, _QUOTA))
_PREFLIGHTS: Final = "CORS preflight"  # No header has this name, so `by_header` cannot give the same key.
_ADMISSIONS: Final = "ratelimit.admissions"


def _quota_headers(result: Result, present: Iterable[str]) -> Headers:
    """Return the known quota headers, or none if the response already has some for another limit."""
    if result.degraded or not _QUOTA_NAMES.isdisjoint(map(str.lower, present)):
        return []
    reset = result.reset_at or (time.time() + result.retry_after if result.retry_after else None)
    remaining = result.remaining if result or result.retry_after else None
    values = zip(_QUOTA, (result.limit, remaining, reset), strict=True)
    return [(name, str(math.ceil(value))) for name, value in values if value is not None]


def _is_preflight(request: Request) -> bool:
    return request.method == "OPTIONS" and all(
        map(request.header, ("origin", "access-control-request-method"))
    )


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
    ) -> None:
        """`paths` maps prefixes to limiters, and `limiter` serves the rest. None is no limit.

        `denial` returns (status, headers, body). `wait` is how long a request may wait for room.
        """
        check_function(denial, "denial", blocking=self._runtime.blocking)
        self.app = app
        self._denial = denial
        user = type(self).__name__
        self._request_limiter = RequestLimiter(
            self._runtime, user, limiter, paths or {}, key=key, cost=cost, tier=tier, skip=skip, wait=wait
        )

    async def _decide(self, request: Request) -> Result | None:
        # A browser sends preflights unasked. Anyone can imitate one, so they are not free either.
        return await self._request_limiter.decide(request, _PREFLIGHTS if _is_preflight(request) else None)

    def _admit(self, request: Request, result: Result) -> Callable[[Iterable[str]], Headers]:
        """Return a function from the header names of the app's response to the headers to add.

        Stacked middlewares note their results in the scope or the environ. The innermost sees the response
        first, and reports the tightest for them all.
        """
        admissions: dict[int, Result] = request.raw.setdefault(_ADMISSIONS, {})
        admissions[id(self)] = result
        known = (one for one in admissions.values() if not one.degraded)
        tightest = min(known, key=lambda one: (one.remaining, -(one.reset_at or 0)), default=result)
        return partial(_quota_headers, tightest)

    async def _refusal(self, request: Request, result: Result) -> tuple[int, Headers, bytes]:
        status, own, content = await outcome(self._runtime, self._denial(request, result))
        if not isinstance(content, str | bytes):
            raise TypeError(f"ratelimit: a denial's body must be text or bytes, not {type(content).__name__}")
        body = content.encode() if isinstance(content, str) else content
        defaults = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
        if result.retry_after:
            defaults.append(("Retry-After", str(math.ceil(result.retry_after))))
        taken = set(map(str.lower, own))
        headers = [(name, _header_text(value)) for name, value in own.items()]
        headers += [header for header in defaults if header[0].lower() not in taken]
        return status, headers + _quota_headers(result, own), b"" if request.method == "HEAD" else body
