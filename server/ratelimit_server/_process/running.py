"""Runs a server as one process or as several workers, until a signal stops it."""

import asyncio
import gc
import logging
import re
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ratelimit_server._config import POLL_INTERVAL, Reloader, Settings
from ratelimit_server._listeners import reserved
from ratelimit_server._process.server import STOP_GRACE, Server
from ratelimit_server._process.workers import RELOAD_SIGNALS, STOP_SIGNALS, Supervisor, Worker, ignore
from ratelimit_server._telemetry import start_logging

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

_SERVED = {
    "listen": "gRPC",
    "fast_listen": "fast gRPC",
    "http_listen": "HTTP",
    "envoy_http_listen": "HTTP: /healthcheck, /json",
    "envoy_debug_listen": "HTTP: /rlconfig",
    "envoy_metrics_listen": "HTTP: metrics",
}


def serve(settings: Settings) -> None:
    ignore(RELOAD_SIGNALS)  # Until there is a handler, as the default is to end the process.
    start_logging(settings.log_level, settings.log_format)
    for warning in settings.warnings:
        logging.getLogger("ratelimit").warning("%s", warning)
    reloader = Reloader(settings)
    if settings.workers == 1:
        run(_serve_until(asyncio.Event(), settings, reloader, _print_banner))
        return
    with ExitStack() as stack:
        held = {key: stack.enter_context(reserved(address)) for key, address in settings.addresses.items()}
        counts = Path(stack.enter_context(TemporaryDirectory(prefix="ratelimit-")))
        settings = replace(settings.listening_on(held), metrics_dir=counts)
        supervisor = Supervisor(
            settings.workers,
            partial(_work, settings, reloader),
            stop_timeout=settings.drain_delay + 2 * STOP_GRACE,
        )
        # The supervisor reloads too, so that a replacement inherits the last sound rules.
        supervisor.run(partial(_print_banner, settings), reloader.poll, POLL_INTERVAL)


def _work(settings: Settings, reloader: Reloader, worker: Worker) -> None:
    reloader.quiet = True
    run(_serve_as(worker, settings, reloader))


async def _serve_as(worker: Worker, settings: Settings, reloader: Reloader) -> None:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(worker.lifeline.fileno())
        stopping.set()

    loop.add_reader(worker.lifeline.fileno(), stop)
    await _serve_until(stopping, settings, reloader, lambda _: worker.report(), worker.index)


async def _serve_until(
    stopping: asyncio.Event,
    settings: Settings,
    reloader: Reloader,
    on_listening: Callable[[Settings], None],
    worker: int = 0,
) -> None:
    """A stop signal sets `stopping` too. `on_listening` gets the settings with their real ports."""
    hung_up = asyncio.Event()
    _set_on(STOP_SIGNALS, stopping)
    _set_on(RELOAD_SIGNALS, hung_up)
    settings = reloader.updated(settings)
    store = settings.open_store()
    server = Server(settings, store, worker)
    await server.start()
    _calm_the_collector()
    server.chores.start_after(0, "reload", partial(_reload, server, settings, reloader, hung_up))
    on_listening(settings.listening_on(server.addresses))
    await stopping.wait()
    ignore(STOP_SIGNALS | RELOAD_SIGNALS)  # A further signal could find the loop closed.
    await server.begin_stop()
    await asyncio.sleep(settings.drain_delay)
    await server.stop()
    await store.aclose()


def _calm_the_collector() -> None:
    """What exists by now lives for ever, and a call's objects end with it. Visiting them is only a pause."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


def _set_on(numbers: Iterable[int], event: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    for number in numbers:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(event.set))


async def _reload(server: Server, settings: Settings, reloader: Reloader, hung_up: asyncio.Event) -> float:
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_INTERVAL):
            await hung_up.wait()
    forced = hung_up.is_set()
    hung_up.clear()
    succeeded = await asyncio.to_thread(reloader.poll, forced)
    if succeeded is not None:
        server.count_reload(succeeded)
    if succeeded:
        server.apply(reloader.updated(settings))
    return 0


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
