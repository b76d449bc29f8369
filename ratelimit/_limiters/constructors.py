"""The constructors of the local limiters. Each builds a rule; `methods.py` has what they can do."""

from collections.abc import Hashable, Sequence
from datetime import UTC
from fractions import Fraction
from typing import ClassVar, Literal, NamedTuple, TypedDict, Unpack

from ratelimit._base import BadValueError, Duration, ResetAllUnsupportedError, StoreError, quoted
from ratelimit._core import (
    SHARED_KEY,
    Limit,
    Policy,
    Rule,
    build_rule,
    calendar_rule,
    check_group_size,
    whole,
    zone_named,
)
from ratelimit._engine import Engine, LimiterConfig, SpanningEngine, StoreEngine
from ratelimit._limiters.methods import LimiterMethods, Member
from ratelimit._runtime import Runtime
from ratelimit._stores import MemoryStore, Store, backend_of


class Options(TypedDict, total=False):
    store: Store | None
    """Where to count. By default, a `MemoryStore` of the limiter's own."""
    name: str | None
    """Limiters with one name in one store share their counts. Redis needs one."""
    fail: Policy
    """What answers when the store cannot: "open" (the default), "closed" or "local"."""
    local_share: float
    """With fail="local", the part of the limit that this process enforces alone. By default all."""


class Part(NamedTuple):
    """One of the limits behind a local limiter."""

    store: Store
    limit: Limit
    keyed: bool


class LocalLimiter(LimiterMethods):
    """A limiter whose rule is given in code."""

    @property
    def limit(self) -> int:
        """The most units that one call can take."""
        return min(part.limit.rule.capacity for part in self._parts)

    def _assemble(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._attach(*engine_over(parts, ["any key"] * len(parts)))

    async def _reset_member(self, member: Member, key: str | None) -> None:
        try:
            await super()._reset_member(member, key if member.keyed else SHARED_KEY)
        except ResetAllUnsupportedError:
            raise
        except StoreError:  # The store has reported it.
            pass

    def _build(self, rule: Rule, options: Options) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        store = options.get("store")
        if store is None:
            store = MemoryStore()
        elif not isinstance(store, Store):
            kind = type(store).__name__
            raise BadValueError(f"store must be a MemoryStore or a RedisStore, not a {kind}")
        if (name := options.get("name")) is not None and not (isinstance(name, str) and name):
            raise BadValueError(f"a name must be non-empty text, not {name!r}")
        limit = Limit(name or "", rule, options.get("fail", "open"), options.get("local_share", 1))
        backend_of(store).check(limit, self._runtime)
        self._assemble([Part(store, limit, self._keyed)])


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
        parts = [part for limiter in limiters for part in parts_of(limiter, self._runtime)]
        if not self._keyed and any(part.keyed for part in parts):
            raise BadValueError("Multi has no key to give a keyed limiter; use KeyedMulti")
        self._assemble(parts)


def parts_of(limiter: LocalLimiter, runtime: Runtime) -> Sequence[Part]:
    if not isinstance(limiter, LocalLimiter):
        raise BadValueError(f"only this library's own limiters can be grouped, not {limiter!r}")
    for part in limiter._parts:
        backend_of(part.store).check(part.limit, runtime)
    return limiter._parts


def engine_over(parts: Sequence[Part], keys: Sequence[str]) -> tuple[Engine, list[Member]]:
    """An engine that charges these parts as one group, and what it calls each."""
    check_group_size(len(parts))
    _check_counters(parts, keys)
    # By position, because a limiter in memory needs no name, and two can have the same.
    members = [Member(str(index), part.limit.name, part.keyed) for index, part in enumerate(parts)]
    limiters = {member.name: LimiterConfig(part.limit) for member, part in zip(members, parts, strict=True)}
    if all(part.store is parts[0].store for part in parts):
        return StoreEngine(parts[0].store, limiters, with_overrides=False), members
    if all(isinstance(part.store, MemoryStore) for part in parts):
        return SpanningEngine({part.limit: part.store for part in parts}, limiters), members
    raise BadValueError("limiters in a group must all be in memory, or share one RedisStore")


def _check_counters(parts: Sequence[Part], keys: Sequence[str]) -> None:
    """Refuse two rules on one counter, where each would expire or spend what the other had counted."""
    rules: dict[Hashable, Rule] = {}
    for (store, limit, keyed), key in zip(parts, keys, strict=True):
        other = rules.setdefault((store, limit.key_prefix, key if keyed else SHARED_KEY), limit.rule)
        if other is not limit.rule and _essence(other) != _essence(limit.rule):
            raise BadValueError(
                f"two different limits in this group are named {quoted(limit.name)} in one store, "
                "so they would share one counter; give each its own name="
            )


def _essence(rule: Rule) -> object:
    return rule.capacity, Fraction(rule.period, rule.count), rule.calendar
