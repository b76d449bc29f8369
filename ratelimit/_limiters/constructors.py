"""The constructors of the local limiters. Each builds a rule; a shell gives it its methods."""

from datetime import UTC
from fractions import Fraction
from typing import ClassVar, Literal, TypedDict, Unpack

from ratelimit._base import Duration
from ratelimit._core import Limit, Policy, Rule, build_rule, calendar_rule, whole, zone_named
from ratelimit._engine import Member, StoreGate, check_counters
from ratelimit._limiters.methods import Shell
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


class Local(Shell):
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
            raise ValueError(f"ratelimit: store must be a MemoryStore or a RedisStore, not a {kind}")
        limit = Limit(options.get("name"), rule, options.get("fail", "open"), options.get("local_share", 1))
        store._check(limit, self._runtime)
        self._attach(StoreGate([Member(store, limit, self._keyed)], keyed=self._keyed))


class TokenBucketRule(Local):
    def __init__(
        self, rate: float | Fraction, burst: int, *, per: Duration = 1, **options: Unpack[Options]
    ) -> None:
        self._build(build_rule("token_bucket", rate, per, whole(burst, "burst")), options)


class LeakyBucketRule(Local):
    def __init__(
        self, rate: float | Fraction, capacity: int, *, per: Duration = 1, **options: Unpack[Options]
    ) -> None:
        self._build(build_rule("leaky_bucket", rate, per, whole(capacity, "capacity")), options)


class _WindowRule(Local):
    _algorithm: ClassVar[str]

    def __init__(self, limit: int, window: Duration, **options: Unpack[Options]) -> None:
        self._build(build_rule(self._algorithm, limit, window), options)


class FixedWindowRule(Local):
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
            raise ValueError("ratelimit: a timezone needs a window of 'day', 'week', 'month' or 'year'")


class SlidingWindowRule(_WindowRule):
    _algorithm = "sliding_window"


class SlidingWindowCounterRule(_WindowRule):
    _algorithm = "sliding_window_counter"


class MultiRule(Local):
    def __init__(self, *limiters: Local) -> None:
        members = [member for limiter in limiters for member in members_of(limiter, self._runtime)]
        if not self._keyed and any(member.keyed for member in members):
            raise ValueError("ratelimit: Multi has no key to give a keyed limiter; use KeyedMulti")
        check_counters(members, ["any key"] * len(members))
        self._attach(StoreGate(members, keyed=self._keyed))


def members_of(limiter: Local, runtime: Runtime) -> list[Member]:
    if not isinstance(limiter, Local):
        raise ValueError(f"ratelimit: only this library's own limiters can be grouped, not {limiter!r}")
    for member in limiter._gate.members:
        member.store._check(member.limit, runtime)
    return list(limiter._gate.members)
