"""What `RouteLimits` does in every framework. A cover only finds a request's view, and words a denial."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any, ClassVar, TypeAlias, TypedDict, TypeVar, Unpack
from weakref import WeakKeyDictionary, WeakSet

from ratelimit._base import BadValueError
from ratelimit._core import MAX_LIMIT, Policy, Result, build_key, check_n
from ratelimit._engine import NO_OPTIONS, Cost, Engine, StoreEngine, Subject, check_line
from ratelimit._runtime import BLOCKING, PerProcess, Runtime, run_sync
from ratelimit._store_urls import open_url
from ratelimit._stores import MemoryStore, Store
from ratelimit._web.admission import Admission, Claim, check_blocking
from ratelimit._web.headers import Headers, HeaderStyle, check_style, noted_on, quota_headers, with_earlier
from ratelimit._web.keys import by_address, is_plain
from ratelimit._web.request import Request, budget_of
from ratelimit._web.route_rules import (
    UNAPPLIED,
    PlacedRules,
    RouteName,
    RouteRule,
    RuleOptions,
    handlers_of,
    mark,
    marks_of,
    placed,
    read_methods,
)
from ratelimit._web.text_limits import Counter, all_text_limits, in_flight_limit, read_limits, text_limit
from ratelimit._web.user_input import Key, KeyGuard, fit_key, is_async, outcome, own_limiter, stand_in
from ratelimit._web.worker_store import calling_place, default_store

T = TypeVar("T")

_Forgives: TypeAlias = Callable[[Exception], bool] | None


class RouteOptions(TypedDict, total=False):
    store: str | Store | None
    """A URL, a store or "memory", for limits that are text. By default a server's workers share a file."""
    default: Any
    """The limit of each route that has none of its own and is not exempt."""
    key: Callable[[Any], Any]
    """It serves a limit that names no key, and a request that lacks one. The default is `by_address`."""
    algorithm: str
    """Limits that are text use it. The default, "sliding_window", rounds above 10,000 to save memory."""
    name: str
    """Keeps this app's counts apart from those of other apps in the store. By default the framework's."""
    fail: Policy
    """What answers for limits that are text when the store cannot."""
    headers: HeaderStyle
    enabled: bool


def open_route_store(store: str | Store | Callable[[], Store] | None, owner: str = "") -> Callable[[], Store]:
    """The default store is chosen by the process that serves, which may be forked from this one later."""
    if store is None:
        return PerProcess(functools.partial(default_store, owner or calling_place())).get
    if callable(store):
        return store
    chosen = MemoryStore() if store == "memory" else store if isinstance(store, Store) else open_url(store)
    return lambda: chosen


class BaseRouteLimits(ABC):
    _blocking: ClassVar[bool]
    """Whether every user's function must be sync."""
    _aborts: ClassVar[tuple[type[Exception], ...]]
    """What a key function raises on purpose, to answer the request."""

    def __init__(self, **options: Unpack[RouteOptions]) -> None:
        if unknown := options.keys() - RouteOptions.__optional_keys__:
            raise TypeError(f"ratelimit: RouteLimits has no option {min(unknown)!r}")
        self._enabled = options.get("enabled", True)
        self._style = check_style(options.get("headers", "x"))
        self._fail, self._has_own_store = options.get("fail", "open"), options.get("store") is not None
        store = open_route_store(options.get("store"))
        self._engines = PerProcess(lambda: StoreEngine(store()))
        self._all_texts = all_text_limits(self._fail)
        self._key, self._algorithm = options.get("key", by_address), options.get("algorithm")
        self._name = check_line(options["name"], "name") if "name" in options else None
        self._limiters: WeakKeyDictionary[Engine, set[Subject]] = WeakKeyDictionary()
        """`reset` must reach these limiters."""
        self._keys = KeyGuard(self._is_abort, needs_value=True)
        self._rules: WeakSet[RouteRule] = WeakSet()
        default = options.get("default")
        rule = self._rule("unlimited" if default is None else default)
        self._default = () if default is None else placed([rule])

    def _is_abort(self, error: Exception) -> bool:
        """Werkzeug's error for a missing field is both an abort and a KeyError."""
        return isinstance(error, self._aborts) and not isinstance(error, KeyError)

    @property
    def _engine(self) -> StoreEngine:
        return self._engines.get()

    @property
    def enabled(self) -> bool:
        """Set it to False, as in tests, and no limit applies."""
        return self._enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        self._enabled = enabled

    def limit(
        self, limit: Any, *, count_if: Callable[[Any], Any] | None = None, **options: Unpack[RuleOptions]
    ) -> Callable[[T], T]:
        """Limit a view, a class-based view, or each route of a router or blueprint.

        `limit` is text such as "100/minute;1000/day", a limiter, or a function of the request that gives
        either. Each route counts apart, unless several name one `scope`. With `count_if`, a request counts
        only if that function of its response is true. The other functions get the request. `wait` is how
        long a request may wait for room.
        """
        self._rules.add(rule := self._rule(limit, count_if, **options))

        def decorate(target: T) -> T:
            return self._apply(target, rule)

        # Without its brackets, this takes the view for a limit function, and is itself routed as the view.
        vars(decorate)[UNAPPLIED] = rule
        return decorate

    def exempt(self, target: T) -> T:
        """Spare a view, a class, a router or a blueprint the default and the limits of those around it."""
        return self._apply(target, None)

    def reset(self) -> None:
        """Forget all usage, as between tests. That includes every key of the limiters that it has used."""
        check_blocking(self._engine)
        run_sync(self._engine.reset(BLOCKING, self._all_texts, None))
        for engine, names in list(self._limiters.items()):
            check_blocking(engine)
            for name in list(names):
                run_sync(engine.reset(BLOCKING, name, None))

    def _remember(self, limit: Any) -> None:
        if own := own_limiter(limit):
            self._limiters.setdefault(own._engine, set()).update(member.limiter for member in own._members)

    @abstractmethod
    def _apply(self, target: T, rule: RouteRule | None) -> T: ...

    def _rule(self, limit: Any, count_if: Any = None, /, **options: Unpack[RuleOptions]) -> RouteRule:
        if unknown := options.keys() - RuleOptions.__optional_keys__:
            raise TypeError(f"ratelimit: a limit has no option {min(unknown)!r}")
        fields: dict[str, Any] = {"key": self._key, "algorithm": self._algorithm, "count_if": count_if}
        fields |= {name: value for name, value in options.items() if value is not None}
        fields["methods"] = read_methods(options.get("methods"))
        rule = RouteRule(limit, **fields)
        rule.check(blocking=self._blocking)
        self._remember(limit)
        return rule

    def _call(self, runtime: Runtime, function: Callable[[Any], Any], request: Any) -> Any:
        return function(request)

    async def _value(
        self, runtime: Runtime, option: Any, request: Any, forgives: _Forgives, otherwise: Any = None
    ) -> Any:
        if not callable(option):
            return option
        try:
            return await outcome(runtime, self._call(runtime, option, request))
        except Exception as error:
            if forgives and forgives(error):
                return otherwise
            raise

    async def _key_of(
        self, runtime: Runtime, function: Callable[[Any], Any], request: Any, seen: Request
    ) -> str:
        """A request without a usable key is counted by the default key, and at last by its address."""
        if function is by_address:
            return by_address(seen)
        call = functools.partial(self._call, runtime, function)
        if key := await self._keys.key(runtime, function, call, request):
            return key
        fallback = by_address if function is self._key else self._key
        return stand_in(await self._key_of(runtime, fallback, request, seen))

    async def _terms(
        self,
        runtime: Runtime,
        rule: RouteRule,
        request: Any,
        seen: Request,
        forgives: _Forgives,
        *,
        needs_key: bool,
    ) -> tuple[Any, str, int, str | None] | None:
        """Return the limit, key, cost and tier, or None if the rule spares this request."""
        if (rule.methods and seen.method not in rule.methods) or (
            rule.skip and await self._value(runtime, rule.skip, request, forgives)
        ):
            return None
        n = check_n(await self._value(runtime, rule.cost, request, forgives, 1))
        limit = await self._value(runtime, rule.limit, request, forgives) if rule.is_dynamic else rule.limit
        if not n or limit is None:
            return None
        if not needs_key or is_plain(rule.key):
            key = await self._key_of(runtime, rule.key, request, seen)
        elif (given := await self._value(runtime, rule.key, request, None)) in (None, "", b""):
            raise LookupError("the request has no key yet")
        else:
            key = fit_key(given)
        return limit, key, n, await self._value(runtime, rule.tier, request, forgives)

    async def _admit(
        self,
        runtime: Runtime,
        name: RouteName,
        rules: PlacedRules,
        request: Any,
        seen: Request,
        *,
        holds: bool = False,
        forgives: _Forgives = None,
        may_wait: Container[RouteRule] = (),
        put_off: Callable[[tuple[str, RouteRule]], None] = lambda _: None,
    ) -> Admission:
        """`request` is the framework's own, and `seen` is our view of it.

        A function whose error `forgives` accepts has no say, as if the rule did not name it. A rule
        in `may_wait` goes to `put_off` uncharged, if one of its functions fails or gives no key.
        """
        admission, budget = Admission(runtime), budget_of(seen)
        name = name._replace(app=self._name) if self._name else name
        for place, rule in rules:
            try:
                terms = await self._terms(runtime, rule, request, seen, forgives, needs_key=rule in may_wait)
            except Exception as error:
                if rule not in may_wait or self._is_abort(error):
                    raise
                put_off((place, rule))
                terms, holds = None, True
            if terms:
                limit, key, n, tier = terms
                if rule.is_dynamic and not isinstance(limit, str):
                    self._remember(limit)
                counter = Counter(f"scope {rule.scope}") if rule.scope else name.counter(place)
                admission.patience = max(admission.patience, rule.patience)
                self._claim(
                    admission, rule, limit, counter, build_key(budget, key) if budget else key, n, tier
                )
        await admission.decide(holds=holds)
        noted = noted_on(seen.raw)
        for outer in () if admission.allowed else list(noted):
            if isinstance(outer, Admission):
                await outer.release(runtime)
        noted[admission] = admission
        return admission

    def _claim(
        self,
        admission: Admission,
        rule: RouteRule,
        limit: Any,
        counter: Counter,
        key: str,
        n: int,
        tier: str | None,
    ) -> None:
        count_if, in_flight = rule.count_if, None
        if count_if:
            in_flight = Claim((in_flight_limit(counter), key, min(max(n, 1), MAX_LIMIT)), shown=False)
            admission.claim(self._engine, NO_OPTIONS, in_flight)
        if isinstance(limit, str):
            for text, period in read_limits(limit, rule.algorithm):
                cost: Cost = text_limit(rule.algorithm, text, counter, self._fail), key, n
                claim = Claim(cost, text, period, count_if, in_flight, rolls=rule.algorithm is None)
                admission.claim(self._engine, NO_OPTIONS, claim)
        elif hasattr(limit, "take"):
            rule.check_count_if(limit)
            admission.add(limit, key, n, tier, count_if, in_flight)
        else:
            raise BadValueError(
                f"a limit function must return text, a limiter or None, not {type(limit).__name__}"
            )

    async def _take(self, runtime: Runtime, limit: Any, key: Key, n: int, scope: str) -> Result:
        admission = Admission(runtime)
        if self.enabled and check_n(n):
            rule = RouteRule(limit, self._key, self._algorithm)
            self._remember(limit)
            self._claim(
                admission, rule, limit, Counter(f"scope {check_line(scope, 'scope')}"), fit_key(key), n, None
            )
            await admission.decide()
            await admission.settle()
        return admission.result()

    def _headers(self, seen: Request, admission: Admission, present: Iterable[str]) -> Headers:
        return quota_headers(self._style, with_earlier(seen.raw, admission, admission), present)


class Visit:
    """One request's way through the limits of its route. Those that lack a user wait for the sign-in."""

    def __init__(
        self, limits: BaseRouteLimits, runtime: Runtime, name: RouteName, request: Any, seen: Request
    ) -> None:
        self._limits, self._runtime, self._name, self._request, self._seen = (
            limits,
            runtime,
            name,
            request,
            seen,
        )
        self.waiting: PlacedRules = ()
        self._admissions: list[Admission] = []

    async def admit(
        self, rules: PlacedRules, forgives: _Forgives = None, may_wait: Container[RouteRule] = ()
    ) -> Result | None:
        """Charge these rules, and return the denial if there is one. It gives back the earlier charges."""
        if not rules:
            return None
        # After an error or a denial, nothing more is charged.
        rest, self.waiting = [one for one in self.waiting if one not in rules], ()
        try:
            admission = await self._limits._admit(
                self._runtime,
                self._name,
                rules,
                self._request,
                self._seen,
                holds=bool(rest),
                forgives=forgives,
                may_wait=may_wait,
                put_off=rest.append,
            )
        except Exception:
            for earlier in self._admissions:
                await earlier.release(self._runtime)
            raise
        self._admissions.append(admission)
        if not admission.allowed:
            return admission.result()
        self.waiting = tuple(rest)
        return None

    async def admit_turned_away(self) -> Result | None:
        """A request that never reached its view counts too, though it has no user for a function to read."""
        return await self.admit(self.waiting, lambda _: True)

    @property
    def is_open(self) -> bool:
        return any(admission.is_open for admission in self._admissions)

    async def settle(self, response: object = None) -> None:
        async with AsyncExitStack() as ends:
            for admission in self._admissions:
                ends.push_async_callback(admission.settle, response)

    def headers(self, present: Iterable[str]) -> Headers:
        return self._limits._headers(self._seen, self._admissions[-1], present) if self._admissions else []


class AppRouteLimits(BaseRouteLimits):
    """This serves a framework with an app object, whose hook enforces what the decorators have only noted."""

    def __init__(self, app: Any = None, **options: Unpack[RouteOptions]) -> None:
        super().__init__(**options)
        if self._blocking and self._has_own_store:
            check_blocking(self._engine)
        self._marked: list[tuple[Any, RouteRule]] = []
        self._changes = 0
        """Tells a hook that it must look at the routes again."""
        self._has_app = False
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Any) -> None:
        """Install the limits on an app that is made later, as in a factory."""
        self._install(app)
        self._has_app = True

    @abstractmethod
    def _install(self, app: Any) -> None: ...

    @abstractmethod
    def _guard(self, target: Any) -> None:
        """Have the requests of a class, router or blueprint pass `_needing_app`."""

    def _apply(self, target: T, rule: RouteRule | None) -> T:
        mark(target, self, rule)
        self._changes += 1
        if rule is None:
            return target
        self._marked.append((target, rule))
        if self._has_app or inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            return target
        if inspect.isfunction(target):
            return self._needing_app(target)  # type: ignore[no-any-return]
        self._guard(target)
        return target

    def _rules_of(
        self, view_class: type | None, around: Sequence[object], layers: list[object]
    ) -> dict[str, PlacedRules]:
        """A route's limits by the HTTP method, and under "" for any other.

        `around` leads from its view out to its routers, and an exemption ends that search. All that was
        searched is added to `layers`.
        """
        shared: dict[RouteRule, None] = {}
        exempt = False
        for layer in around:
            layers.append(layer)
            own, exempt = marks_of(layer, self)
            shared |= dict.fromkeys(own)
            if exempt:
                break
        rules = {"": placed(shared) or (() if exempt else self._default)}
        handlers = handlers_of(view_class) if view_class else {}
        for method, handler in handlers.items():
            layers.append(handler)
            own, exempt = marks_of(handler, self)
            if own or exempt:
                # One handler has one counter, though it may answer several methods.
                first = next(name for name, other in handlers.items() if other == handler)
                outer = () if exempt else placed(shared)
                rules[method] = placed(own, f"{first} ") + tuple(one for one in outer if one[1] not in own)
        return rules

    def _check_app(self) -> None:
        """If `init_app` is forgotten, no hook runs. The view must then fail, not serve unlimited."""
        if self.enabled and not self._has_app:
            raise RuntimeError("ratelimit: this view has a limit, but limits.init_app(app) was never called")

    def _needing_app(self, view: Any) -> Any:
        return preceded(view, self._check_app)


def preceded(view: Any, step: Callable[[], None]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        step()
        return view(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return functools.wraps(view)(call_async if is_async(view) else call)
