"""One process of workers. `_reserve` and `_work` are the recipe."""

import asyncio
import signal
from dataclasses import dataclass
from typing import Final

from ratelimit_client import AsyncClient, AsyncReservation

from .upstream import complete

WORKERS_A_PROCESS: Final = 10
ACCOUNT: Final = "account"

_CALL_TTL: Final = 10
"""Longer than any call. Not scaled, because a slot that lapsed in use would let a ninth call in."""
_PATIENCE: Final = 600


@dataclass(frozen=True)
class Job:
    process: int
    prompt: int
    max_tokens: int
    server: str
    upstream_port: int
    turn_ttl: float | None
    """None to do without the turnstile."""


async def _reserve(client: AsyncClient, job: Job) -> AsyncReservation:
    # The estimate is the most that the call can cost, so settling only ever gives back.
    estimate = job.prompt + job.max_tokens
    charges = [("rpm", ACCOUNT, 1), ("tpm", ACCOUNT, estimate), ("inflight", ACCOUNT, 1)]
    if job.turn_ttl is None:
        return await client.reserve(charges, ttl=_CALL_TTL, wait=_PATIENCE)
    # Only the holder of the turnstile waits for the budget, so small requests cannot keep draining it.
    async with await client.reserve([("turnstile", ACCOUNT)], ttl=job.turn_ttl, wait=_PATIENCE):
        return await client.reserve(charges, ttl=_CALL_TTL, wait=_PATIENCE)


async def _work(client: AsyncClient, job: Job, stop: asyncio.Event) -> None:
    while not stop.is_set():
        async with await _reserve(client, job) as reservation:
            tokens = await complete(job.upstream_port, job.process, job.prompt, job.max_tokens)
            await reservation.settle({"tpm": tokens or 0})


async def _work_until_stopped(job: Job) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with AsyncClient(job.server, timeout=30, fail="closed") as client:
        await asyncio.gather(*(_work(client, job, stop) for _ in range(WORKERS_A_PROCESS)))


def run(job: Job) -> None:
    """On SIGTERM, each worker finishes the request that it has begun."""
    asyncio.run(_work_until_stopped(job))
