"""Threads or asyncio, and what must not cross a fork."""

from ratelimit._runtime.breaker import Breaker
from ratelimit._runtime.fork_safety import PerLoop, PerProcess, fork_safe_lock
from ratelimit._runtime.runtime import ASYNCIO, BLOCKING, Runtime, Signal, run_sync

__all__ = [
    "ASYNCIO",
    "BLOCKING",
    "Breaker",
    "PerLoop",
    "PerProcess",
    "Runtime",
    "Signal",
    "fork_safe_lock",
    "run_sync",
]
