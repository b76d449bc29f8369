"""The sources of Lua scripts, by their digests."""

import hashlib
from importlib.resources import files
from typing import Final

from ratelimit.redis._transport.link import Command

_SOURCES: Final[dict[bytes | int, bytes]] = {}


def register(*parts: str) -> bytes:
    """Returns the digest of a script that is made of these files."""
    source = b"".join(files("ratelimit").joinpath(f"{part}.lua").read_bytes() for part in parts)
    digest = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    _SOURCES[digest] = source
    return digest


def with_source(command: Command) -> Command:
    """The same call, for a Redis that does not have the script."""
    return b"EVAL", _SOURCES[command[1]], *command[2:]
