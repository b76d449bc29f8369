"""Limits on the routes of a Flask app."""

from typing import Any

import flask
from werkzeug.exceptions import HTTPException, TooManyRequests

from ratelimit._core import Result
from ratelimit._runtime import BLOCKING, run_sync
from ratelimit._web.request import WSGIRequest
from ratelimit._web.route_limits import AppRouteLimits
from ratelimit._web.route_rules import PlacedRules, check_marks
from ratelimit._web.user_input import Key

__all__ = ["RateLimited", "RouteLimits"]


class RateLimited(TooManyRequests):
    """Handle it, or the code 429, with `app.errorhandler`. The headers are added to whatever that returns."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


class RouteLimits(AppRouteLimits):
    """`RouteLimits(app)`, then `@limits.limit("100/minute")` on a view. Limits apply in `before_request`."""

    _blocking, _aborts = True, (HTTPException,)

    def take(self, limit: Any, key: Key, n: int = 1, *, scope: str = "messages") -> Result:
        """Charge something that is no request, such as a message on a socket."""
        return run_sync(self._take(BLOCKING, limit, key, n, scope))

    def _guard(self, target: Any) -> None:
        if isinstance(target, flask.Blueprint):
            # Its `before_request` refuses once it is registered, and the app has copied its hooks by then.
            target.before_request_funcs[None].append(self._needing_app(lambda: None))
        elif hasattr(target, "dispatch_request"):
            target.dispatch_request = self._needing_app(target.dispatch_request)

    def _install(self, app: flask.Flask) -> None:
        hooks = _Hooks(self, app)
        app.before_request(hooks.admit)
        app.after_request(hooks.respond)
        app.teardown_request(hooks.end)


class _Hooks:
    def __init__(self, limits: RouteLimits, app: flask.Flask) -> None:
        self._limits, self._app, self._slot = limits, app, f"ratelimit.route.{id(limits)}"
        self._rules: dict[str, dict[str, PlacedRules]] = {}
        self._changes = -1

    def _scan(self) -> None:
        """Flask has no start of its own, but refuses new routes once it has served a request."""
        app, limits, changes = self._app, self._limits, self._limits._changes
        rules = {}
        layers: list[object] = []
        for endpoint, view in app.view_functions.items():
            names = endpoint.split(".")[:-1]
            blueprints = [app.blueprints.get(".".join(names[:depth])) for depth in range(len(names), 0, -1)]
            view_class = getattr(view, "view_class", None)
            around = view, getattr(view_class, "dispatch_request", None), view_class, *blueprints, app
            rules[endpoint] = limits._rules_of(view_class, around, layers)
            if endpoint.rpartition(".")[2] == "static" and rules[endpoint][""] is limits._default:
                rules[endpoint] = {"": ()}
        check_marks(limits, limits._marked, layers)
        self._rules, self._changes = rules, changes

    def admit(self) -> None:
        limits, request = self._limits, flask.request._get_current_object()  # type: ignore[attr-defined]
        if self._changes != limits._changes:
            self._scan()
        if not (limits.enabled and (by_method := self._rules.get(request.endpoint))):
            return
        if (rules := by_method.get(request.method, by_method[""])) and self._slot not in request.environ:
            seen = WSGIRequest(request.environ, request.path)
            admission = run_sync(
                limits._admit(BLOCKING, self._app.name, request.endpoint, rules, request, seen)
            )
            request.environ[self._slot] = seen, admission
            if not admission.allowed:
                raise RateLimited(admission.result())

    def respond(self, response: flask.Response) -> flask.Response:
        if decided := flask.request.environ.pop(self._slot, None):
            seen, admission = decided
            if admission.is_open:
                run_sync(admission.settle(response))
            for name, value in self._limits._headers(seen, admission, response.headers.keys()):
                response.headers.add(name, value)
        return response

    def end(self, _: BaseException | None) -> None:
        if decided := flask.request.environ.pop(self._slot, None):
            run_sync(decided[1].settle())
