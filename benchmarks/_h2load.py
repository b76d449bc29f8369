"""Unary gRPC calls from h2load, which is fast enough to keep the server the bottleneck."""

import re
import subprocess
import tempfile
from typing import Final, NamedTuple

from google.protobuf.message import Message

from benchmarks._measure import BenchmarkError, expect
from benchmarks._processes import pinned
from ratelimit_server._listeners.fast.framing import framed

_CONNECTIONS: Final = 4
_STREAMS_EACH: Final = 16
_REPORT: Final = re.compile(r"finished in \S+ ([\d.]+) req/s.* (\d+) succeeded.*\((\d+)\) data", re.DOTALL)


class Load(NamedTuple):
    calls_a_second: float
    reply_bytes: int


def send(core: int, address: str, path: str, request: Message, calls: int) -> Load:
    """Repeat one request, 64 in flight. h2load cannot see a gRPC status, so the caller checks the effect."""
    with tempfile.NamedTemporaryFile(buffering=0) as body:
        body.write(framed(request.SerializeToString()))
        return _load(
            core,
            address,
            path,
            calls,
            f"--clients={_CONNECTIONS}",
            f"--max-concurrent-streams={_STREAMS_EACH}",
            "--header=content-type: application/grpc",
            "--header=te: trailers",
            "--header=grpc-timeout: 5S",
            f"--data={body.name}",
        )


def _load(core: int, address: str, path: str, calls: int, *options: str) -> Load:
    common = f"--requests={calls}", "--connection-inactivity-timeout=30"
    command = pinned(core, "h2load", *common, *options, f"http://{address}{path}")
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or not (report := _REPORT.search(done.stdout)):
        raise BenchmarkError(f"h2load failed:\n{done.stdout}{done.stderr}")
    expect(f"calls answered by {address}", int(report[2]), calls)
    return Load(float(report[1]), int(report[3]))
