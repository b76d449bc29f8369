"""Keeps credentials out of keys, which are stored, listed and shown.

A key of several parts ends in pairs of a name and a value, such as a header's or an Envoy descriptor's.
A value under a credential's name is replaced by a digest. clients/conformance holds all clients to this rule.
"""

import functools
import hashlib
import re
from typing import Final

SEPARATOR: Final = "\x1f"
DIGEST: Final = "\x1e"

_LONGEST_NAME: Final = 64
_NAME: Final = re.compile(
    "(?!(?-i:generic_key)$)"
    "(?:[a-z0-9]+[-_.])*(?:authorization|authentication|auth|bearer|session(?:[-_]?id)?"
    "|(?:api|app|access|auth|client|license|private|secret|session|subscription)?key"
    "|[a-z0-9]*(?:token|secret|password|passcode|cookie|credentials?|signature|jwt))"
    "(?:[-_.]?(?:v[0-9]+|256|assertion|bin|header))*",
    re.ASCII | re.IGNORECASE,
)
_SEALED_PAIR: Final = re.compile(f"([^{SEPARATOR}]+){SEPARATOR}{DIGEST}({DIGEST}[0-9a-f]{{64}})")


_matches: Final = functools.lru_cache(maxsize=1024)(_NAME.fullmatch)


def is_credential(name: str) -> bool:
    return len(name) <= _LONGEST_NAME and _matches(name) is not None


def credential_digest(name: str, value: str) -> str:
    return DIGEST * 2 + hashlib.sha256(f"{name}{SEPARATOR}{value}".encode()).hexdigest()


def sealed(key: str) -> str:
    """The key with a digest for each credential. Sealing it again changes nothing."""
    parts, changed = key.split(SEPARATOR), False
    for index in range(len(parts) - 1, 0, -2):
        if is_credential(parts[index - 1]) and not parts[index].startswith(DIGEST):
            parts[index], changed = credential_digest(parts[index - 1], parts[index]), True
    return SEPARATOR.join(parts) if changed else key


def digest_in(key: str) -> str | None:
    """Return the digest in a sealed name and value. A longer key has the same one for this part."""
    pair = _SEALED_PAIR.fullmatch(key)
    return pair[2] if pair and is_credential(pair[1]) else None
