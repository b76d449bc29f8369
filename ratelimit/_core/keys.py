"""What a caller may pass as a key and as a cost."""

import hashlib
import operator
import re
from typing import Final, TypeVar

from ratelimit._base import BadValueError
from ratelimit._core.algorithms.step import MAX_USED
from ratelimit._core.credentials import DIGEST, SEPARATOR, digest_in, sealed

T = TypeVar("T")

MAX_KEY_BYTES: Final = 1024

_UNFIT: Final = re.compile("[\x1e\x1f\ud800-\udfff]")


class _SharedKey(str):
    __slots__ = ()


SHARED_KEY: Final[str] = _SharedKey()
"""The key of a limiter's one shared state. It is empty, so no caller's key can name it."""


def check_key(key: str) -> str:
    """Return the key as it is stored, which is sealed however the caller came by it."""
    if type(key) is str and key.isascii() and key and len(key) <= MAX_KEY_BYTES:
        return _as_stored(key) if SEPARATOR in key else key
    if not isinstance(key, str):
        raise BadValueError(f"a key must be text, not {type(key).__name__}")
    if not key and key is not SHARED_KEY:
        raise BadValueError("a key must not be empty")
    try:
        too_long = len(key) > MAX_KEY_BYTES or len(key.encode()) > MAX_KEY_BYTES
    except UnicodeEncodeError:
        raise BadValueError("a key must be valid Unicode, but has a lone surrogate") from None
    if too_long:
        raise BadValueError(f"a key must be at most {MAX_KEY_BYTES} bytes of UTF-8")
    return _as_stored(key) if SEPARATOR in key else key


def _as_stored(key: str) -> str:
    if (stored := sealed(key)) is key or len(encoded := stored.encode()) <= MAX_KEY_BYTES:
        return stored
    return _digest(encoded, whole=True)


def build_key(*parts: str | bytes) -> str:
    """A valid key from any parts, however empty, long or odd. Different parts give different keys.

    One part that is a valid key already stays as it is. Several are joined by U+001F. A part that could
    not be a key, or could be mistaken for several, is replaced by U+001E and its SHA-256. A part that
    follows the name of a credential, as in ("x-api-key", value), is replaced by a digest too.
    """
    try:
        key = SEPARATOR.join(parts)  # type: ignore[arg-type]
        plain = key.isascii() and key.count(SEPARATOR) == len(parts) - 1 and DIGEST not in key
    except TypeError:
        plain = False
    if plain and all(parts) and len(key) <= MAX_KEY_BYTES:
        return _as_stored(key)
    key = SEPARATOR.join(map(_key_part, parts))
    encoded = key.encode()
    return _as_stored(key) if 0 < len(encoded) <= MAX_KEY_BYTES else _digest(encoded, whole=len(parts) != 1)


def _key_part(part: str | bytes) -> str:
    text = part if isinstance(part, str) else part.decode(errors="surrogateescape")
    if text and len(text) <= MAX_KEY_BYTES and not _UNFIT.search(text):
        return text
    return digest_in(text) or _digest(text.encode(errors="surrogatepass"), whole=False)


def _digest(data: bytes, *, whole: bool) -> str:
    return DIGEST * (1 + whole) + hashlib.sha256(data).hexdigest()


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
        raise BadValueError("each charge of a group must be (limiter, key) or (limiter, key, n)")
    key, n = charge[1], charge[2] if len(charge) == 3 else 1
    return charge[0], SHARED_KEY if key is None else check_key(key), check_n(n)
