"""The constructors of the local limiters. Each builds a rule; a shell gives it its methods."""

from datetime import UTC
from fractions import Fraction
from typing import ClassVar, Literal, TypedDict, Unpack

from ratelimit._base import BadValueError, Duration
from ratelimit._core import Limit, Policy, Rule, build_rule, calendar_rule, whole, zone_named
from ratelimit._engine import Member, StoreGate, check_counters
from ratelimit._limiters.methods import LimiterMethods
from ratelimit._runtime import Runtime
from ratelimit._stores import MemoryStore, Store


class Options(TypedDict, total=False):
    store: Store | None
    """Where to count. By default, a `MemoryStore` of the limiter's own."""
    name: str | None
    """Limiters with one name in one store share their counts. Redis needs one."""
    fail: Policy
    """What answers when the store cannot: "open" (the default), "closed" or "local"."""
    local_share: float
    """With fail="local", the part of the limit that this process enforces alone. By default all."""


class LocalLimiter(LimiterMethods):
    _gate: StoreGate

    @property
    def limit(self) -> int:
        """The most units that one call can take."""
        return min(member.limit.rule.capacity for member in self._gate.members)

    def _build(self, rule: Rule, options: Options) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        store = options.get("store")
        if store is None:
            store = MemoryStore() if self._keyed else MemoryStore(max_keys=1)
        elif not isinstance(store, Store):
            kind = type(store).__name__
            raise BadValueError(f"store must be a MemoryStore or a RedisStore, not a {kind}")
        limit = Limit(options.get("name"), rule, options.get("fail", "open"), options.get("local_share", 1))
        store._check(limit, self._runtime)
        self._attach(StoreGate([Member(store, limit, self._keyed)], keyed=self._keyed))


class TokenBucketInit(LocalLimiter):
    def __init__(
        self, rate: float | Fraction, burst: int, *, per: Duration = 1, **options: Unpack[Options]
    ) -> None:
        self._build(build_rule("token_bucket", rate, per, whole(burst, "burst")), options)


class LeakyBucketInit(LocalLimiter):
    def __init__(
        self, rate: float | Fraction, capacity: int, *, per: Duration = 1, **options: Unpack[Options]
    ) -> None:
        self._build(build_rule("leaky_bucket", rate, per, whole(capacity, "capacity")), options)


class _WindowInit(LocalLimiter):
    _algorithm: ClassVar[str]

    def __init__(self, limit: int, window: Duration, **options: Unpack[Options]) -> None:
        self._build(build_rule(self._algorithm, limit, window), options)


class FixedWindowInit(LocalLimiter):
    def __init__(
        self,
        limit: int,
        window: Duration | Literal["day", "week", "month", "year"],
        *,
        timezone: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        if isinstance(window, str):
            self._build(
                calendar_rule(limit, window, UTC if timezone is None else zone_named(timezone)), options
            )
        elif timezone is None:
            self._build(build_rule("fixed_window", limit, window), options)
        else:
            raise BadValueError("a timezone needs a window of 'day', 'week', 'month' or 'year'")


class SlidingWindowInit(_WindowInit):
    _algorithm = "sliding_window"


class SlidingWindowCounterInit(_WindowInit):
    _algorithm = "sliding_window_counter"


class MultiInit(LocalLimiter):
    def __init__(self, *limiters: LocalLimiter) -> None:
        members = [member for limiter in limiters for member in members_of(limiter, self._runtime)]
        if not self._keyed and any(member.keyed for member in members):
            raise BadValueError("Multi has no key to give a keyed limiter; use KeyedMulti")
        check_counters(members, ["any key"] * len(members))
        self._attach(StoreGate(members, keyed=self._keyed))


def members_of(limiter: LocalLimiter, runtime: Runtime) -> list[Member]:
    if not isinstance(limiter, LocalLimiter):
        raise BadValueError(f"only this library's own limiters can be grouped, not {limiter!r}")
    for member in limiter._gate.members:
        member.store._check(member.limit, runtime)
    return list(limiter._gate.members)
