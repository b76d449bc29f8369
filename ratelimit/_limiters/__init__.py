"""The classes that users build and call, sync and async side by side."""

from ratelimit._limiters.access import (
    call_on,
    can_reserve,
    is_keyed,
    members_of,
    policies_of,
    reserve_members,
)
from ratelimit._limiters.client import AsyncRateLimitClient, ClientMethods, ClientPolicy, RateLimitClient
from ratelimit._limiters.constructors import LocalLimiter
from ratelimit._limiters.embedded import EmbeddedClient
from ratelimit._limiters.methods import AsyncKeyed, AsyncSingle, Keyed, LimiterMethods, Single
from ratelimit._limiters.protocols import KeyedLimiter, KeyedResultLimiter, Limiter, ResultLimiter
from ratelimit._limiters.reservation import AsyncReservation, Reservation
from ratelimit._limiters.sync import (
    FixedWindow,
    KeyedFixedWindow,
    KeyedLeakyBucket,
    KeyedMulti,
    KeyedSlidingWindow,
    KeyedSlidingWindowCounter,
    KeyedTokenBucket,
    LeakyBucket,
    Multi,
    SlidingWindow,
    SlidingWindowCounter,
    TokenBucket,
    check_all,
    take_all,
    wait_all,
)

__all__ = [
    "AsyncKeyed", "AsyncRateLimitClient", "AsyncReservation", "AsyncSingle", "ClientMethods", "ClientPolicy",
    "EmbeddedClient", "FixedWindow", "Keyed", "KeyedFixedWindow", "KeyedLeakyBucket", "KeyedLimiter",
    "KeyedMulti", "KeyedResultLimiter", "KeyedSlidingWindow", "KeyedSlidingWindowCounter", "KeyedTokenBucket",
    "LeakyBucket", "Limiter", "LimiterMethods", "LocalLimiter", "Multi", "RateLimitClient", "Reservation",
    "ResultLimiter", "Single", "SlidingWindow", "SlidingWindowCounter", "TokenBucket", "call_on",
    "can_reserve", "check_all", "is_keyed", "members_of", "policies_of", "reserve_members", "take_all",
    "wait_all",
]  # fmt: skip
