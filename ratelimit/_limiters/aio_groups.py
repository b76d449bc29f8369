"""All-or-nothing groups for asyncio."""

from ratelimit._base import Duration
from ratelimit._core import LOOK, TAKE, MultiResult
from ratelimit._limiters.groups import Charges, group_call
from ratelimit._runtime import ASYNCIO


async def take_all(charges: Charges) -> MultiResult:
    """`ratelimit.take_all` as a coroutine."""
    return await group_call(ASYNCIO, charges).decide(TAKE)


async def check_all(charges: Charges) -> MultiResult:
    """`ratelimit.check_all` as a coroutine."""
    return await group_call(ASYNCIO, charges).decide(LOOK)


async def wait_all(charges: Charges, *, timeout: Duration | None = None, priority: int = 0) -> MultiResult:
    """`ratelimit.wait_all` as a coroutine."""
    return await group_call(ASYNCIO, charges).wait(timeout, priority)
