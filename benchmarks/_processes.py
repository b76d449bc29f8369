"""The programs of a benchmark, each pinned to a core and listening on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NamedTuple

from benchmarks._measure import BenchmarkError

_PATIENCE: Final = 30.0
_LISTENING: Final = r"listening on (\S+) \(gRPC\)\n(?:listening on (\S+) \(fast gRPC\))?"


class Cores(NamedTuple):
    server: int
    load: int
    """Redis shares this one."""


class Running(NamedTuple):
    address: str
    errors: Path
    """The file that receives the program's standard error."""
    pid: int
    fast_address: str


def two_cores() -> Cores:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchmarkError("two cores are needed: one for the server, and one for the load")
    return Cores(cores[0], cores[-1])


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Pin this process for the length of the block."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def pinned(core: int, program: str, *arguments: str) -> list[str]:
    for needed in ("taskset", program):
        if shutil.which(needed) is None:
            raise BenchmarkError(f"{needed} is not on PATH; see docs/operating/performance.md")
    return ["taskset", "--cpu-list", str(core), program, *arguments]


@contextmanager
def _running(command: Sequence[str], ready: str) -> Iterator[tuple[re.Match[str], Path, int]]:
    """Run `command` for the length of the block, which starts once it has printed `ready`."""
    # A developer's own RATELIMIT_STORE must not receive the load.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("RATELIMIT_")}
    with tempfile.TemporaryDirectory() as directory:
        output, errors = Path(directory, "stdout"), Path(directory, "stderr")
        with output.open("wb") as stdout, errors.open("wb") as stderr:
            process = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)
        try:
            deadline = time.monotonic() + _PATIENCE
            while not (match := re.search(ready, output.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    said = output.read_text() + errors.read_text()
                    raise BenchmarkError(f"`{' '.join(command)}` did not start:\n{said}")
                time.sleep(0.02)
            yield match, errors, process.pid
        finally:
            process.kill()
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def redis_server(core: int, *more_options: str) -> Iterator[str]:
    """Yields the URL of an empty Redis that saves nothing."""
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        options = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", directory
        with _running(pinned(core, "redis-server", *options, *more_options), "Ready to accept connections"):
            yield f"redis://127.0.0.1:{port}/0"


@contextmanager
def _python_server(core: int, module: str, *arguments: str) -> Iterator[Running]:
    with _running(pinned(core, sys.executable, "-m", module, *arguments), _LISTENING) as (match, errors, pid):
        yield Running(match[1], errors, pid, match[2])


@contextmanager
def ratelimit_server(core: int, config: str, *flags: str) -> Iterator[Running]:
    """`ratelimit serve`, with `config` as the text of its file."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(config, file=file, flush=True)
        arguments = "serve", "--config", file.name, "--listen", "127.0.0.1:0", *flags
        with _python_server(core, "ratelimit_server", *arguments) as server:
            yield server


@contextmanager
def empty_server(core: int, path: str) -> Iterator[Running]:
    """The baseline, which answers the method at `path` with an empty message."""
    with _python_server(core, "benchmarks._empty_server", path) as server:
        yield server
