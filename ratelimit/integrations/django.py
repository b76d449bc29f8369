"""Limits on the views of a Django project, and a throttle for Django REST framework."""

import functools
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Final, TypeVar, Unpack

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import BadRequest, ImproperlyConfigured, PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import get_resolver
from django.utils.deprecation import MiddlewareMixin
from django.utils.module_loading import import_string

from ratelimit._adapters import (
    Admission,
    BaseRouteLimits,
    Key,
    Marks,
    Request,
    RouteOptions,
    RouteRule,
    as_request,
    handlers_of,
    is_async,
    mark,
    marks_of,
    open_route_store,
    outcome,
    read_methods,
)
from ratelimit._base import BadValueError, RateLimitExceededError
from ratelimit._core import Result, build_key, exceeded
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync

__all__ = ["DefaultLimitMiddleware", "RateLimited", "RouteLimits"]

T = TypeVar("T")

_MIDDLEWARE: Final = f"{__name__}.DefaultLimitMiddleware"
_WRAPS: Final = "_ratelimit_wraps"

_shared_store = functools.cache(open_route_store)


class RateLimited(RateLimitExceededError):
    """What `handler429` in the root URLconf gets, as `handler403` gets `PermissionDenied`."""

    def __init__(self, result: Result) -> None:
        super().__init__(*exceeded(result).args)
        self.result = result


def _setting() -> dict[str, Any]:
    return {name.lower(): value for name, value in getattr(settings, "RATELIMIT", {}).items()}


def _refusal(request: Any, result: Result) -> Any:
    handler = getattr(get_resolver(getattr(request, "urlconf", None)).urlconf_module, "handler429", None)
    if handler is None:
        return HttpResponse("Too Many Requests\n", content_type="text/plain; charset=utf-8", status=429)
    return (import_string(handler) if isinstance(handler, str) else handler)(request, RateLimited(result))


def _by_user(request: Any) -> str | None:
    return build_key("user", str(request.user.pk)) if request.user and request.user.is_authenticated else None


class RouteLimits(BaseRouteLimits):
    """`limits = RouteLimits()`, then `@limits.limit("100/minute")` on a view.

    The setting RATELIMIT is a dict of its options, such as {"STORE": "redis://localhost:6379/0"}. All
    instances share that store and the switch `enabled`.
    """

    _blocking, _aborts = False, (Http404, PermissionDenied, BadRequest)
    _all_enabled: ClassVar[bool] = True

    def __init__(self, **options: Unpack[RouteOptions]) -> None:
        if "default" in options:
            raise BadValueError(
                "the middleware reads the default from the settings; set RATELIMIT['DEFAULT']"
            )
        merged: Any = _setting() | {"enabled": True} | options
        if isinstance(key := merged.get("key"), str):
            merged["key"] = import_string(key)
        if merged.get("default") is not None and _MIDDLEWARE not in settings.MIDDLEWARE:
            raise ImproperlyConfigured(f"RATELIMIT has a DEFAULT, which needs {_MIDDLEWARE!r} in MIDDLEWARE")
        if "store" not in options:
            merged["store"] = _shared_store(merged.get("store"))
        super().__init__(**merged)

    @property
    def enabled(self) -> bool:
        """Set it, or RATELIMIT["ENABLED"], to False, as in tests, and no limit applies."""
        return self._enabled and RouteLimits._all_enabled and _setting().get("enabled", True)

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        RouteLimits._all_enabled, self._enabled = enabled, True

    def take(self, limit: Any, key: Key, n: int = 1, *, scope: str = "messages") -> Result:
        """Charge something that is no request, such as a message on a WebSocket."""
        return run_sync(self._take(BLOCKING, limit, key, n, scope))

    async def atake(self, limit: Any, key: Key, n: int = 1, *, scope: str = "messages") -> Result:
        return await self._take(ASYNCIO, limit, key, n, scope)

    def throttle(
        self,
        limit: Any,
        *,
        key: Callable[[Any], Any] = _by_user,
        cost: int | Callable[[Any], Any] = 1,
        tier: str | Callable[[Any], Any] | None = None,
        methods: Iterable[str] | None = None,
        scope: str | None = None,
        skip: Callable[[Any], Any] | None = None,
        algorithm: str | None = None,
    ) -> type[Any]:
        """A throttle class for Django REST framework. By default it counts by user, or else by address."""
        from rest_framework.throttling import BaseThrottle

        limits = self
        rule = self._rule(
            limit, key, algorithm, cost=cost, tier=tier, methods=read_methods(methods), scope=scope, skip=skip
        )
        rule.check(blocking=True)

        class Throttle(BaseThrottle):  # type: ignore[misc]
            def allow_request(self, request: Any, view: Any) -> bool:
                if not limits.enabled:
                    return True
                place = [*view.throttle_classes, type(self)].index(type(self))
                route, seen = _route(request, f"throttle {place}"), as_request(request)
                admission = run_sync(limits._admit(BLOCKING, route, (rule,), request, seen))
                run_sync(admission.settle(None))
                self._wait = admission.result().retry_after
                # The framework sends these with any response, and writes Retry-After itself.
                view.headers.update(limits._headers(seen, admission, ["Retry-After"]))
                return admission.allowed

            def wait(self) -> float | None:
                return self._wait or None

        return Throttle

    def _call(self, runtime: Runtime, function: Callable[[Any], Any], request: Any) -> Any:
        """A sync function may use the database, as `request.user` does, which Django forbids on the loop."""
        return (
            function(request) if runtime.blocking or is_async(function) else sync_to_async(function)(request)
        )

    def _apply(self, target: Any, rule: RouteRule | None) -> Any:
        if isinstance(target, list | tuple):  # URL patterns, or what `include` gives.
            held: Any = target if isinstance(target, list) else target[0]
            self._apply_to_patterns(getattr(held, "urlpatterns", held), rule)
            return target
        if isinstance(target, type):
            return self._apply_to_class(target, rule)
        view = self._wrap(target, rule) if rule else target
        mark(view, RouteLimits, rule)
        return view

    def _apply_to_patterns(self, patterns: Iterable[Any], rule: RouteRule | None) -> None:
        for pattern in patterns:
            if hasattr(pattern, "url_patterns"):
                self._apply_to_patterns(pattern.url_patterns, rule)
            elif not _marks(pattern.callback).exempt:
                # On a copy, since another pattern may lead to the same view.
                pattern.callback = self._apply(
                    pattern.callback if rule else _limited(pattern.callback, self, ()), rule
                )

    def _apply_to_class(self, view_class: Any, rule: RouteRule | None) -> Any:
        if not hasattr(view_class, "as_view"):
            raise BadValueError(
                f"{view_class.__name__} is no class-based view, so a limit on it would not apply"
            )
        inherited = inspect.getattr_static(view_class, "as_view")

        def as_view(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return self._apply(inherited.__get__(None, cls)(*args, **kwargs), rule)

        view_class.as_view = classmethod(as_view)
        return view_class

    def _wrap(self, view: Any, rule: RouteRule) -> Any:
        rule.check(blocking=not iscoroutinefunction(view))
        # `functools.wraps` copies the note to other decorators' wrappers, which must not be skipped.
        wrapper, limits, inner, rules = getattr(view, _WRAPS, (None, None, None, ()))
        is_stacked = wrapper is view and limits is self
        limited = _limited(inner, self, (*rules, rule)) if is_stacked else _limited(view, self, (rule,))
        vars(limited).update(
            {
                name: value
                for name, value in getattr(view, "__dict__", {}).items()
                if name not in (_WRAPS, "__wrapped__")
            }
        )
        return limited


def _marks(view: Any, method: str = "") -> Marks:
    """Whether any `RouteLimits` has limited or exempted this view, or its handler of that method."""
    view_class = getattr(view, "view_class", None) or getattr(view, "cls", None)
    action = (getattr(view, "actions", None) or {}).get(method.lower(), "")
    parts = (
        (
            getattr(view_class, "dispatch", None),
            getattr(view_class, action, None),
            handlers_of(view_class).get(method),
        )
        if view_class
        else ()
    )
    found = [marks_of(one, RouteLimits) for one in (view, *parts)]
    return Marks(tuple(chain.from_iterable(one.rules for one in found)), any(one.exempt for one in found))


def _route(request: Any, part: str) -> str:
    return f"{getattr(request.resolver_match, 'route', '')} {part}"


def _limited(view: Any, limits: RouteLimits, rules: tuple[RouteRule, ...]) -> Any:
    # The depth tells apart two limits on one view that another decorator stands between.
    depth = len(marks_of(view, RouteLimits).rules)
    name = f"{getattr(view, '__module__', '')}.{getattr(view, '__qualname__', '')} {depth}"

    async def serve(runtime: Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (rules and limits.enabled):
            return await outcome(runtime, view(*args, **kwargs))
        # A method has its view before the request. The REST framework's request wraps Django's.
        request = next(one for one in args[:2] if isinstance(getattr(one, "_request", one), HttpRequest))
        seen, response = as_request(request), None
        admission = await limits._admit(runtime, _route(request, name), rules, request, seen)
        try:
            if admission.allowed:
                response = await outcome(runtime, view(*args, **kwargs))
            else:
                response = await outcome(
                    runtime, limits._call(runtime, partial(_refusal, result=admission.result()), request)
                )
        finally:
            await admission.settle(response)
        return _with_headers(response, limits, seen, admission)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run_sync(serve(BLOCKING, args, kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await serve(ASYNCIO, args, kwargs)

    wrapper = functools.wraps(view)(call_async if iscoroutinefunction(view) else call)
    vars(wrapper)[_WRAPS] = wrapper, limits, view, rules
    return wrapper


def _with_headers(response: Any, limits: RouteLimits, seen: Request, admission: Admission) -> Any:
    for name, value in limits._headers(seen, admission, response.headers):
        response[name] = value
    return response


class DefaultLimitMiddleware(MiddlewareMixin):  # type: ignore[misc]
    """Applies RATELIMIT["DEFAULT"] to each view that has no limit and is not exempt."""

    def __init__(self, get_response: Any) -> None:
        super().__init__(get_response)
        self._limits = RouteLimits()

    def process_view(self, request: Any, view: Any, *_: object) -> Any:
        limits = self._limits
        if not (limits._default and limits.enabled) or any(_marks(view, request.method)):
            return None
        seen = as_request(request)
        admission = run_sync(
            limits._admit(BLOCKING, _route(request, "default"), limits._default, request, seen)
        )
        run_sync(admission.settle(None))
        request.META[__name__] = seen, admission
        return None if admission.allowed else _refusal(request, admission.result())

    def process_response(self, request: Any, response: Any) -> Any:
        decided = request.META.pop(__name__, None)
        return _with_headers(response, self._limits, *decided) if decided else response
