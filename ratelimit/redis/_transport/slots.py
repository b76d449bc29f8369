"""Where a caller's key lies on Cluster."""

import functools
from binascii import crc_hqx
from typing import Final

_SLOTS: Final = 16_384


def escaped(text: str) -> str:
    return text.replace("%", "%25").replace("{", "%7B").replace("}", "%7D")


def hash_tag(key: str) -> str:
    # The shared state's key is empty, which cannot be a hash tag. Escaping never gives a lone "%".
    return escaped(key) or "%"


@functools.lru_cache(maxsize=1024)  # One decision asks several times.
def slot_of(key: str) -> int:
    """The Cluster slot of all that is stored for a caller's key."""
    return crc_hqx(hash_tag(key).encode(), 0) % _SLOTS
