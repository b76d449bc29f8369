"""Sends cancelled, expired and malformed calls to a server on loopback, and fails if its memory grows.

grpcio itself leaks on cancelled calls, even with an empty handler (grpc/grpc#43360).
"""

import argparse
import asyncio
import itertools
import json
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Final

import grpc

from benchmarks._measure import BenchmarkError
from benchmarks._processes import Running, free_port, on_core, ratelimit_server, redis_server, two_cores
from ratelimit.v1.keyed_result_limiter_service_pb2 import KeyedResultLimiterServiceTakeRequest

_TAKE: Final = "/ratelimit.v1.KeyedResultLimiterService/Take"
_CONFIG: Final = "limiters: {soak: 10/second}"
_CALLERS_OF_A_KIND: Final = 4
_PATIENCE: Final = 10.0
_PAUSE: Final = 0.02
"""Callers who wait for no answer would outrun the server, and gRPC would refuse their calls unread."""

_Call = Callable[[int], Awaitable[str]]
"""Makes the call with this serial number, and says how it ended."""
_Kinds = dict[str, tuple[str, _Call]]
"""Each kind of call, with the ending that shows it to be of that kind."""


def _request(serial: int, limiter: str = "soak") -> bytes:
    return KeyedResultLimiterServiceTakeRequest(limiter=limiter, key=f"key-{serial}").SerializeToString()


def _post(body: str, missing: int = 0) -> bytes:
    head = f"POST {_TAKE} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body) + missing}\r\n\r\n{body}".encode()


def _grpc_kinds(channel: grpc.aio.Channel, port: str) -> _Kinds:
    take: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_TAKE)

    async def over_grpc(payload: bytes, timeout: float = _PATIENCE) -> str:
        return (await take(payload, timeout=timeout).code()).name

    async def cancelled(serial: int) -> str:
        call = take(_request(serial), timeout=_PATIENCE)
        await asyncio.sleep(serial % 3 / 1000)
        call.cancel()
        return (await call.code()).name

    return {
        f"{port}, sound": ("OK", lambda n: over_grpc(_request(n))),
        f"{port}, cancelled": ("CANCELLED", cancelled),
        f"{port}, expired": ("DEADLINE_EXCEEDED", lambda n: over_grpc(_request(n), 0.001)),
        f"{port}, malformed": ("INVALID_ARGUMENT", lambda n: over_grpc(_request(n)[:-1])),
        f"{port}, unknown limiter": ("NOT_FOUND", lambda n: over_grpc(_request(n, f"limiter-{n}"))),
    }


def _http_kinds(http_port: int) -> _Kinds:
    async def over_http(data: bytes, timeout: float = _PATIENCE) -> str:
        reader, writer = await asyncio.open_connection("127.0.0.1", http_port)
        with closing(writer), suppress(TimeoutError):
            writer.write(data)
            async with asyncio.timeout(timeout):
                return (await reader.readline())[9:12].decode()
        return "hung up"

    def body(serial: int) -> str:
        return json.dumps({"limiter": "soak", "key": f"key-{serial}"})

    return {
        "HTTP, sound": ("200", lambda n: over_http(_post(body(n)))),
        "HTTP, cancelled in the body": ("hung up", lambda n: over_http(_post(body(n), missing=9), 0.005)),
        "HTTP, expired": ("hung up", lambda n: over_http(_post(body(n)), 0.001)),
        "HTTP, malformed JSON": ("400", lambda n: over_http(_post(body(n)[:-1]))),
        "HTTP, malformed request": ("400", lambda n: over_http(b"not http %d\r\n\r\n" % n)),
    }


def _resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def growth(samples: Sequence[float]) -> float:
    """From the middle third to the last, by their medians. The first third is for warming up."""
    third = len(samples) // 3
    return statistics.median(samples[-third:]) - statistics.median(samples[third:-third])


async def _soak(
    server: Running, http_port: int, seconds: int, spare_grpcio: bool
) -> tuple[list[float], list[str]]:
    """The server's memory in each second, and what went wrong with the calls."""
    serials, end = itertools.count(), time.monotonic() + seconds
    samples: list[float] = []

    async def keep_calling(call: _Call, endings: Counter[str]) -> None:
        while time.monotonic() < end:
            endings[await call(next(serials))] += 1
            await asyncio.sleep(_PAUSE)

    connect = grpc.aio.insecure_channel
    async with connect(server.address) as default, connect(server.fast_address) as fast:
        kinds = _grpc_kinds(default, "gRPC") | _grpc_kinds(fast, "fast gRPC") | _http_kinds(http_port)
        if spare_grpcio:
            del kinds["gRPC, cancelled"], kinds["gRPC, expired"]
        endings = {name: Counter[str]() for name in kinds}
        async with asyncio.TaskGroup() as callers:
            for name, (_, call) in [*kinds.items()] * _CALLERS_OF_A_KIND:
                callers.create_task(keep_calling(call, endings[name]))
            for _ in range(seconds):
                await asyncio.sleep(1)
                samples.append(_resident_mib(server.pid))

    problems = []
    for name, (expected, _) in kinds.items():
        print(f"{name:<28} {dict(endings[name])}")
        # A call that was meant to be given up may be answered first.
        if expected not in endings[name] or endings[name].keys() - {expected, "OK", "200"}:
            problems.append(f"calls of the kind `{name}` did not end as {expected}")
    print(f"calls: {next(serials):,}")
    return samples, problems


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="from 6 to 3600; by default 60")
    parser.add_argument("--max-growth", type=float, default=2.0, metavar="MIB", help="by default 2")
    parser.add_argument(
        "--spare-grpcio",
        action="store_true",
        help="abandon no call on the default listener, where grpcio leaks",
    )
    options = parser.parse_args()
    if not 6 <= options.seconds <= 3600:
        parser.error("--seconds must be from 6 to 3600")

    cores, port = two_cores(), free_port()
    serve = partial(ratelimit_server, cores.server, _CONFIG, "--http-listen", f"127.0.0.1:{port}")
    with (
        redis_server(cores.load) as url,
        serve("--store", url, "--transport", "grpcio", "--fast-listen", "127.0.0.1:0") as server,
        on_core(cores.load),
    ):
        samples, problems = asyncio.run(_soak(server, port, options.seconds, options.spare_grpcio))
        if "Traceback" in (log := server.errors.read_text()):
            problems.append(f"the server logged an exception:\n{log[:4000]}")

    print("resident MiB, each second:", *(f"{sample:.1f}" for sample in samples))
    print(f"growth: {growth(samples):+.2f} MiB")
    if growth(samples) > options.max_growth:
        problems.append(f"memory grew by more than {options.max_growth} MiB")
    if problems:
        raise BenchmarkError("\n".join(problems))
    print(f"passed: memory grew by no more than {options.max_growth} MiB")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"failed: {error}")
