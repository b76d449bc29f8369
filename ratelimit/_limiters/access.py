"""What code that wraps a limiter may ask of one of ours, beyond its public methods."""

from collections.abc import Mapping

from ratelimit._base import Duration
from ratelimit._core import SHARED_KEY
from ratelimit._engine import GroupCall, name_of
from ratelimit._limiters.constructors import LocalLimiter
from ratelimit._limiters.methods import AsyncKeyed, Keyed, LimiterMethods
from ratelimit._limiters.reservation import AsyncReservation, Reservation


def is_keyed(limiter: LimiterMethods) -> bool:
    return limiter._keyed


def can_reserve(limiter: LimiterMethods) -> bool:
    return True


def call_on(limiter: LimiterMethods, key: str, n: int, tier: str | None) -> GroupCall:
    """A single limiter ignores the key."""
    options = (
        limiter._options.changed(tier) if tier and not isinstance(limiter, LocalLimiter) else limiter._options
    )
    return limiter._call(key if limiter._keyed else SHARED_KEY, n, options)


def policies_of(limiter: LimiterMethods) -> list[tuple[str, int]]:
    """The name of each of its limits, and its refill time, which only a limiter built in code knows."""
    return [
        (name_of(one), 0 if isinstance(one, str) else one.rule.refill_time) for _, one, _ in limiter._members
    ]


def members_of(limiter: LimiterMethods) -> list[tuple[str, Keyed | AsyncKeyed]]:
    """Each limit's name in results, and a limiter over that limit alone."""
    members = []
    for member in limiter._members:
        alone = Keyed() if limiter._runtime.blocking else AsyncKeyed()
        alone._attach(limiter._engine, [member], limiter._options)
        members.append((name_of(member.limiter), alone))
    return members


async def reserve_members(
    limiter: LimiterMethods,
    key: str,
    costs: Mapping[str, int],
    *,
    ttl: Duration,
    wait: Duration,
    priority: int,
    tier: str | None,
) -> Reservation | AsyncReservation:
    """`reserve` on the client that made `limiter`, with the limiter's own failure policy."""
    charges, options = [(name, key, n) for name, n in costs.items()], limiter._options.changed(tier)
    call = GroupCall(limiter._runtime, limiter._engine, charges, options)
    kind = Reservation if call.runtime.blocking else AsyncReservation
    return await kind._make(call, ttl, wait, priority)
