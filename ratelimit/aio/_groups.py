"""All-or-nothing groups for asyncio."""

from ratelimit._algorithms.step import LOOK, TAKE
from ratelimit._groups import Charges, group_call
from ratelimit._result import MultiResult
from ratelimit._runtime import ASYNCIO
from ratelimit._time import Duration


async def take_all(charges: Charges) -> MultiResult:
    """`ratelimit.take_all` as a coroutine."""
    return await group_call(ASYNCIO, charges).decide(TAKE)


async def check_all(charges: Charges) -> MultiResult:
    """`ratelimit.check_all` as a coroutine."""
    return await group_call(ASYNCIO, charges).decide(LOOK)


async def wait_all(charges: Charges, *, timeout: Duration | None = None) -> MultiResult:
    """`ratelimit.wait_all` as a coroutine."""
    return await group_call(ASYNCIO, charges).wait(timeout)
