"""A server with the fast listener open, on the event loop that `ratelimit serve` uses."""

import asyncio
from contextlib import contextmanager
from unittest import mock

import uvloop

from tests.support.server import InProcessServer, settings_of

FULL = 1_000_000
LIMITERS = settings_of({"api": f"{FULL}/day", "closed": {"limit": f"{FULL}/day", "fail": "closed"}}).limiters


@contextmanager
def fast_server(store, **settings):
    server = InProcessServer(store, fast_listen="127.0.0.1:0", **settings)
    with mock.patch.object(asyncio, "new_event_loop", uvloop.new_event_loop):
        server.start()
    try:
        server.serve(LIMITERS)
        server.fast = server.addresses["fast_listen"]
        yield server
    finally:
        server.stop()


def used(peer, key):
    """What the key had been charged, found by charging it once more."""
    result = peer.reply(peer.take(key)).result
    assert not result.degraded
    return FULL - result.remaining - 1
