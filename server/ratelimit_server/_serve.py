"""Runs a server as a process, until a signal stops it."""

import asyncio
import logging
import signal
import sys
from urllib.parse import urlsplit

from ratelimit._memory import MemoryStore
from ratelimit._store import Store
from ratelimit_server._config import Settings
from ratelimit_server._server import Server

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run


def serve(settings: Settings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run(_serve_until_signal(settings))


async def _serve_until_signal(settings: Settings) -> None:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    store = _open_store(settings)
    server = Server(settings, store)
    await server.start()
    print(_banner(settings, server), flush=True)
    await stopping.wait()
    await server.stop()
    await store.aclose()


def _open_store(settings: Settings) -> Store:
    if settings.store == "memory":
        return MemoryStore(max_keys=settings.max_keys)
    from ratelimit.redis import RedisStore

    return RedisStore(settings.store, prefix=settings.store_prefix, timeout=settings.store_timeout)


def _banner(settings: Settings, server: Server) -> str:
    url = urlsplit(settings.store)
    store = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}" if url.scheme else "memory"
    lines = [f"listening on {server.address} (gRPC)", f"store: {store}"]
    lines += [f"limiter {name}: {one.limit.rule.name}, {one.text}" for name, one in settings.limiters.items()]
    return "\n".join(lines)
