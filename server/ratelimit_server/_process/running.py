"""Runs a server as one process or as several workers, until a signal stops it."""

import asyncio
import gc
import logging
import re
import signal
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory

from ratelimit._base import StoreError
from ratelimit._stores import backend_of
from ratelimit_server._config import POLL_INTERVAL, FileSource, Settings, Source, StartError, open_kept
from ratelimit_server._envoy.config.xds.source import XdsSource
from ratelimit_server._listeners import raise_descriptor_limit, reserved
from ratelimit_server._process.listeners import LISTENERS
from ratelimit_server._process.server import STOP_GRACE, Server
from ratelimit_server._process.workers import RELOAD_SIGNALS, STOP_SIGNALS, Supervisor, Worker, ignore
from ratelimit_server._telemetry import start_logging

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run


def serve(settings: Settings) -> None:
    ignore(RELOAD_SIGNALS)  # Until there is a handler, SIGHUP would end the process.
    raise_descriptor_limit()
    start_logging(settings.log_level, settings.log_format)
    for warning in settings.warnings:
        logging.getLogger("ratelimit").warning("%s", warning)
    if settings.workers == 1:
        run(_serve_until(asyncio.Event(), settings, _sources_of(settings, None), _print_banner))
        return
    with ExitStack() as stack:
        held = {key: stack.enter_context(reserved(address)) for key, address in settings.addresses.items()}
        try:
            shared = Path(stack.enter_context(TemporaryDirectory(prefix="ratelimit-")))
        except OSError:
            raise StartError("workers need a directory to write in; name one with TMPDIR") from None
        sources = _sources_of(settings, shared)
        settings = replace(settings.listening_on(held), metrics_dir=shared)
        supervisor = Supervisor(
            settings.workers,
            partial(_work, settings, sources),
            stop_timeout=settings.drain_delay + 2 * STOP_GRACE,
        )
        supervisor.run(partial(_print_banner, settings), partial(_poll, sources), POLL_INTERVAL)


def _sources_of(settings: Settings, shared: Path | None) -> list[Source]:
    """Where two sources supply the same setting, the later one wins. `shared` is the workers' directory."""
    files = FileSource(settings)
    return [files, XdsSource(settings.xds, shared)] if settings.xds else [files]


def _poll(sources: Sequence[Source], forced: bool) -> None:
    for source in sources:
        source.poll(forced)


def _work(settings: Settings, sources: Sequence[Source], worker: Worker) -> None:
    run(_serve_as(worker, settings, sources))


async def _serve_as(worker: Worker, settings: Settings, sources: Sequence[Source]) -> None:
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop() -> None:
        loop.remove_reader(worker.lifeline.fileno())
        stopping.set()

    loop.add_reader(worker.lifeline.fileno(), stop)
    await _serve_until(stopping, settings, sources, lambda _: worker.report(), worker.index)


async def _serve_until(
    stopping: asyncio.Event,
    settings: Settings,
    sources: Sequence[Source],
    on_listening: Callable[[Settings], None],
    worker: int = 0,
) -> None:
    """A stop signal sets `stopping` too. `on_listening` gets the settings with their real ports."""

    def latest() -> Settings:
        return reduce(lambda merged, source: source.updated(merged), sources, settings)

    def report(succeeded: bool) -> None:
        server.count_reload(succeeded)
        if succeeded:
            server.apply(latest())

    def request_reload() -> None:
        for source in sources:
            source.request_reload()

    _call_on(STOP_SIGNALS, stopping.set)
    for source in sources:
        await _unless(stopping, source.start(quiet=settings.workers > 1))
    if stopping.is_set():
        ignore(STOP_SIGNALS)
        return
    _call_on(RELOAD_SIGNALS, request_reload)
    try:
        kept, store = open_kept(latest())
    except StoreError as error:
        raise StartError(str(error)) from None
    server = Server(latest(), store, worker)
    await server.start()
    _calm_the_collector()
    for source in sources:
        server.chores.start_after(0, source.name, partial(source.follow, report))
    on_listening(replace(latest(), snapshot=kept.snapshot).listening_on(server.addresses))
    await stopping.wait()
    ignore(STOP_SIGNALS | RELOAD_SIGNALS)  # A further signal could find the loop closed.
    await server.begin_stop()
    await asyncio.sleep(settings.drain_delay)
    await server.stop()
    await store.aclose()
    if backend_of(store).lost_writes:
        raise SystemExit(1)  # The store has said why.


async def _unless(stopping: asyncio.Event, work: Coroutine[object, object, None]) -> None:
    """Await `work`, but give it up once `stopping` is set."""
    tasks = asyncio.create_task(work), asyncio.create_task(stopping.wait())
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    for task in done:
        task.result()


def _calm_the_collector() -> None:
    """Collect less often: objects from start-up live for ever, and a call's are freed when it ends."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


def _call_on(numbers: Iterable[int], callback: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    for number in numbers:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))


def _print_banner(settings: Settings) -> None:
    store = re.sub(r"(?<=://)[^/]*@|\?.*", "", settings.store)  # Both parts can hold a password.
    lines = [
        f"listening on {address} ({LISTENERS[key].label})" for key, address in settings.addresses.items()
    ]
    if settings.tls_cert:
        lines.append(f"{'mutual TLS' if settings.tls_client_ca else 'TLS'}: {settings.tls_cert}")
    lines.append(f"store: {store}")
    if settings.store == "memory":
        lines.append(f"snapshot: {settings.snapshot or 'off'}")
    if settings.workers > 1:
        lines.append(f"workers: {settings.workers}")
    lines += [f"limiter {name}: {one.rule.name}, {one.text}" for name, one in settings.limiters.items()]
    lines += [f"site {name}: /auth/{name}" for name in settings.sites]
    if settings.xds:
        lines.append(f"xDS: {settings.xds.address}, as node {settings.xds.node_id!r}")
    if settings.envoy:
        lines += [f"Envoy domain {domain!r}" for domain in settings.envoy.domains]
    if settings.transport != "grpcio":
        lines.append(f"transport: {settings.transport}")
    print("\n".join(lines), flush=True)
