"""Brings what format 1 stored to format 2, whose keys hold no credential.

Overrides move when they are first read. All else moves when a key is next used: a block in counters.lua,
and usage through a limit's `former`.
Any number of processes may do this at once, and one that is stopped halfway loses nothing.
"""

import logging
from typing import Final

from ratelimit._base import ResetAllUnsupportedError
from ratelimit._core import SEPARATOR, check_key
from ratelimit._runtime import Runtime
from ratelimit.redis._history import RedisHistory
from ratelimit.redis._keys import Keys
from ratelimit.redis._keyspace import Keyspace, key_of_stored, renamed, slot_of_stored
from ratelimit.redis._transport import Router, Topology

_FORMAT: Final = 2
_BLOCKED: Final = b"B"
_LOG_EXPIRY: Final = 32

_log = logging.getLogger("ratelimit")


async def migrate(
    runtime: Runtime,
    topology: Topology,
    router: Router,
    keyspace: Keyspace,
    keys: Keys,
    history: RedisHistory,
) -> None:
    marker = keyspace.format()
    (found,) = await router.ask(runtime, slot_of_stored(marker), (b"MGET", marker))
    if found is not None:
        return
    try:
        for node in await topology.primaries(runtime):
            async for names in keys.scan(runtime, node, keyspace.pattern("", f"*{SEPARATOR}*")):
                for name in names:
                    await _seal(runtime, keys, name)
    except ResetAllUnsupportedError:
        _log.info(
            "Redis offers no SCAN, so any counter that is named by a credential in clear is left to expire"
        )
    await history.repack(runtime)
    await router.ask(runtime, slot_of_stored(marker), (b"SET", marker, _FORMAT))


async def _seal(runtime: Runtime, keys: Keys, name: bytes) -> None:
    if (key := check_key(clear := key_of_stored(name))) == clear:
        return
    kind, items = await keys.read(runtime, name)
    if items:
        await keys.write_new(runtime, renamed(name, key), kind, items, _expiry(kind, items[0]))
        await keys.unlink(runtime, [name])


def _expiry(kind: bytes, head: bytes) -> int:
    block, state = (head[1:9], head[9:]) if head.startswith(_BLOCKED) else (b"", head)
    start = _LOG_EXPIRY if kind == b"list" else 0
    return max(int.from_bytes(block), int.from_bytes(state[start : start + 8]))
