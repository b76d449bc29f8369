"""Runs a server as one process or as several workers, until a signal stops it."""

import asyncio
import logging
import re
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from ratelimit._memory import MemoryStore
from ratelimit._store import Store
from ratelimit_server._logs import start_logging
from ratelimit_server._server import STOP_GRACE, Server
from ratelimit_server._settings import Settings
from ratelimit_server._sockets import reserved
from ratelimit_server._workers import STOP_SIGNALS, Supervisor, Worker

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

_SERVED = {
    "listen": "gRPC",
    "http_listen": "HTTP",
    "envoy_http_listen": "HTTP: /healthcheck, /json",
    "envoy_debug_listen": "HTTP: /rlconfig",
}


def serve(settings: Settings) -> None:
    start_logging(settings.log_level, settings.log_format)
    for warning in settings.warnings:
        logging.getLogger("ratelimit").warning("%s", warning)
    if settings.workers == 1:
        run(_serve_until(asyncio.Event(), settings, _print_banner))
        return
    with ExitStack() as ports:
        held = {key: ports.enter_context(reserved(address)) for key, address in settings.addresses.items()}
        settings = settings.listening_on(held)
        supervisor = Supervisor(settings.workers, partial(_work, settings), stop_timeout=2 * STOP_GRACE)
        supervisor.run(on_started=partial(_print_banner, settings))


def _work(settings: Settings, worker: Worker) -> None:
    run(_serve_as(worker, settings))


async def _serve_as(worker: Worker, settings: Settings) -> None:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(worker.lifeline.fileno())
        stopping.set()

    loop.add_reader(worker.lifeline.fileno(), stop)
    await _serve_until(stopping, settings, lambda _: worker.report())


async def _serve_until(
    stopping: asyncio.Event, settings: Settings, on_listening: Callable[[Settings], None]
) -> None:
    """A stop signal sets `stopping` too. `on_listening` gets the settings with their real ports."""
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    store = _open_store(settings)
    server = Server(settings, store)
    await server.start()
    on_listening(settings.listening_on(server.addresses))
    await stopping.wait()
    # A second signal could find the loop closed.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    await server.stop()
    await store.aclose()


def _open_store(settings: Settings) -> Store:
    if settings.store == "memory":
        return MemoryStore(max_keys=settings.max_keys)
    from ratelimit.redis import RedisStore

    return RedisStore(settings.store, prefix=settings.store_prefix, timeout=settings.store_timeout)


def _print_banner(settings: Settings) -> None:
    store = re.sub(r"(?<=://)[^/]*@|\?.*", "", settings.store)  # Both parts can hold a password.
    lines = [f"listening on {address} ({_SERVED[key]})" for key, address in settings.addresses.items()]
    if settings.tls_cert:
        lines.append(f"{'mutual TLS' if settings.tls_client_ca else 'TLS'}: {settings.tls_cert}")
    lines.append(f"store: {store}")
    if settings.workers > 1:
        lines.append(f"workers: {settings.workers}")
    lines += [f"limiter {name}: {one.limit.rule.name}, {one.text}" for name, one in settings.limiters.items()]
    if settings.envoy:
        lines += [f"Envoy domain {domain!r}" for domain in settings.envoy.domains]
    print("\n".join(lines), flush=True)
