"""Errors, units of time, quoting, addresses and the manual clock. It needs only the standard library."""

from ratelimit._base.address import DEFAULT_ADDRESS, parse_address
from ratelimit._base.clock import ON_ADVANCE, ManualClock
from ratelimit._base.errors import (
    BadValueError,
    ConfigError,
    ExceedsLimitError,
    InvalidNError,
    RateLimitError,
    RateLimitExceededError,
    ResetAllUnsupportedError,
    StoreError,
    WaitCancelledError,
    WaitTimeoutError,
    problem_of,
)
from ratelimit._base.text import quoted
from ratelimit._base.time import SECOND, Duration, microseconds, positive_microseconds

__all__ = [
    "DEFAULT_ADDRESS", "ON_ADVANCE", "SECOND", "BadValueError", "ConfigError", "Duration",
    "ExceedsLimitError", "InvalidNError", "ManualClock", "RateLimitError", "RateLimitExceededError",
    "ResetAllUnsupportedError", "StoreError", "WaitCancelledError", "WaitTimeoutError", "microseconds",
    "parse_address", "positive_microseconds", "problem_of", "quoted",
]  # fmt: skip
