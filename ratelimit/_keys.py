"""What a caller may pass as a key and as a cost."""

import operator
from typing import Final, TypeVar

from ratelimit._algorithms.step import MAX_USED

T = TypeVar("T")

MAX_KEY_BYTES: Final = 1024


class _Whole(str):
    __slots__ = ()


WHOLE: Final[str] = _Whole()
"""The key of a limiter's one shared state. It is empty, so no caller's key can name it."""


def check_key(key: str) -> str:
    if type(key) is str and key.isascii() and 0 < len(key) <= MAX_KEY_BYTES:
        return key
    if not isinstance(key, str):
        raise ValueError(f"ratelimit: a key must be text, not {type(key).__name__}")
    if not key and key is not WHOLE:
        raise ValueError("ratelimit: a key must not be empty")
    try:
        too_long = len(key) > MAX_KEY_BYTES or len(key.encode()) > MAX_KEY_BYTES
    except UnicodeEncodeError:
        raise ValueError("ratelimit: a key must be valid Unicode, but has a lone surrogate") from None
    if too_long:
        raise ValueError(f"ratelimit: a key must be at most {MAX_KEY_BYTES} bytes of UTF-8")
    return key


def check_n(n: int) -> int:
    try:
        return operator.index(n)
    except TypeError:
        raise TypeError(f"ratelimit: n must be an integer, not {n!r}") from None


def cost_of(n: int) -> int:
    """The cost of a public verb's n. One below 1 gets the answer of one above every limit."""
    n = n if type(n) is int else check_n(n)
    return n if 0 < n < MAX_USED else MAX_USED


def read_charge(charge: tuple[T, str | None] | tuple[T, str | None, int]) -> tuple[T, str, int]:
    """A group's item, checked. Its n defaults to 1, and None names the unkeyed state."""
    if not isinstance(charge, tuple | list) or len(charge) not in (2, 3):
        raise ValueError("ratelimit: each charge of a group must be (limiter, key) or (limiter, key, n)")
    key, n = charge[1], charge[2] if len(charge) == 3 else 1
    return charge[0], WHOLE if key is None else check_key(key), check_n(n)
