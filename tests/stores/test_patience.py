"""Exchanges share a timer at first, yet each has the whole timeout and no more."""

import asyncio

import redis

from tests.support.internals import Patience
from tests.support.loop import run_skipping_time


def test_each_exchange_times_out_as_with_a_timeout_of_its_own():
    starts, lengths = (0, 0.01, 0.09, 0.1, 0.11, 0.55, 7), (0, 0.05, 0.15, 0.99, 1.01, 60)

    async def ending(bound, start, length):
        await asyncio.sleep(start)
        try:
            await bound(asyncio.sleep(length))
        except (TimeoutError, redis.TimeoutError):
            return "timeout", round(asyncio.get_running_loop().time(), 6)
        return "answer", round(asyncio.get_running_loop().time(), 6)

    async def both():
        async def patiently(work):
            with Patience(1):
                await work

        cases = [(start, length) for start in starts for length in lengths]
        ours = asyncio.gather(*(ending(patiently, *case) for case in cases))
        plain = asyncio.gather(*(ending(lambda work: asyncio.wait_for(work, 1), *case) for case in cases))
        return await ours, await plain

    ours, plain = run_skipping_time(both())
    assert ours == plain
    assert ("timeout", 1.09) in ours
