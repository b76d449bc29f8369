"""The limits behind one keyed limiter, for code that treats each of them apart."""

from collections.abc import Mapping

from ratelimit._base import Duration
from ratelimit._engine import GroupCall
from ratelimit._limiters.methods import AsyncKeyed, Keyed, LimiterMethods
from ratelimit._limiters.reservation import AsyncReservation, Reservation


def members_of(limiter: LimiterMethods) -> list[tuple[str, Keyed | AsyncKeyed]]:
    """Each limit's name in results, and a limiter over that limit alone."""
    members = []
    for member in limiter._members:
        alone = Keyed() if limiter._runtime.blocking else AsyncKeyed()
        alone._attach(limiter._engine, [member], limiter._options)
        members.append((member.label, alone))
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
    call = GroupCall(limiter._runtime, limiter._engine, charges, options, list(costs))
    kind = Reservation if call.runtime.blocking else AsyncReservation
    return await kind._make(call, ttl, wait, priority)
