"""`python -m benchmarks.against_release [WORD...] [--quick]`: is the checkout slower than the release?

Both do the same work on the same cores, in short rounds that alternate. A row's figure is the median ratio of
neighbouring rounds. The exit status is 1 if any row is more than 5% worse.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Final, NamedTuple
from unittest import mock

from benchmarks._limiters import _CONSTRUCTORS
from benchmarks._measure import BenchmarkError, Round, expect
from benchmarks._processes import pinned, ratelimit_server, redis_server, two_cores
from benchmarks._release import CHECKOUT, RELEASE, NoReleaseError, unpack, variables_for
from benchmarks._workloads import CONFIG, ENVOY, LIMITER, TAKE, Workload, expect_none_degraded, speed_of

_WORST_RATIO: Final = 0.95


class _Side(NamedTuple):
    tree: Path
    redis: str
    quick: bool


_Row = Callable[[_Side], AbstractContextManager[Round]]


@contextmanager
def _in_a_process(core: int, side: _Side, passes: int, *arguments: str) -> Iterator[Round]:
    command = pinned(core, sys.executable, "-m", "benchmarks._rounds", "1" if side.quick else str(passes))
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, *arguments], stdin=pipe, stdout=pipe, text=True) as process:

        def answer() -> str:
            if not (line := process.stdout and process.stdout.readline()):
                raise BenchmarkError(f"the round {arguments[0]!r} failed in {side.tree}")
            return line.strip()

        def calls_a_second() -> float:
            print(file=process.stdin, flush=True)
            return float(answer())

        expect("the library's place", Path(answer()).parents[1], side.tree)
        calls_a_second()  # To warm up.
        yield calls_a_second


def _in_process(algorithm: str, side: _Side) -> AbstractContextManager[Round]:
    return _in_a_process(two_cores().server, side, 4, "in-process", algorithm)


def _on_redis(kind: str, passes: int, side: _Side) -> AbstractContextManager[Round]:
    return _in_a_process(two_cores().server, side, passes, kind, side.redis)


@contextmanager
def _sdk(kind: str, passes: int, side: _Side) -> Iterator[Round]:
    cores = two_cores()
    with (
        ratelimit_server(cores.server, CONFIG) as server,
        _in_a_process(cores.load, side, passes, kind, server.address, LIMITER) as calls_a_second,
    ):
        yield calls_a_second


@contextmanager
def _listener(listener: str, work: Workload, store: str, calls: int, side: _Side) -> Iterator[Round]:
    cores = two_cores()
    flags = "--store", side.redis if store == "Redis" else store, "--fast-listen", "127.0.0.1:0"
    with ratelimit_server(cores.server, CONFIG, *flags) as server:
        address = server.fast_address if listener == "fast" else server.address
        yield speed_of(cores.load, address, work, 700 if side.quick else calls)
        expect_none_degraded(server)


_ROWS: Final[dict[str, _Row]] = {
    **{f"in process, {algorithm}": partial(_in_process, algorithm) for algorithm in _CONSTRUCTORS},
    "library on Redis, sync": partial(_on_redis, "library", 5),
    "library on Redis, 64 async": partial(_on_redis, "async-library", 6),
    "SDK, sync": partial(_sdk, "sdk", 2),
    "SDK, 256 async": partial(_sdk, "async-sdk", 40),
    **{
        f"{listener} {work.name}, {store}": partial(_listener, listener, work, store, calls)
        for listener, work, calls in [("grpcio", TAKE, 1200), ("fast", TAKE, 12_000), ("fast", ENVOY, 12_000)]
        for store in ("memory", "Redis")
    },
}


def _measure(row: _Row, sides: list[_Side], launches: int, pairs: int) -> list[list[float]]:
    """The calls a second of each side's rounds.

    A process can be a little fast or slow for all its life, so each side is launched more than once.
    """
    rates: list[list[float]] = [[] for _ in sides]
    for launch in range(launches):
        with ExitStack() as stack:
            rounds = []
            for side in sides:
                with mock.patch.dict(os.environ, variables_for(side.tree), PYTHONHASHSEED=str(launch)):
                    rounds.append(stack.enter_context(row(side)))
            for pair in range(pairs):
                for index in (1, 0) if pair % 2 else (0, 1):
                    rates[index].append(rounds[index]())
    return rates


def _print_row(*cells: str) -> None:
    padded = (cell.ljust(width) for cell, width in zip(cells, (34, 11, 11, 19, 13, 5), strict=True))
    print(f"| {' | '.join(padded)} |", flush=True)


def _report(name: str, old: list[float], new: list[float]) -> bool:
    """Print a row, and say whether it is too much worse."""
    ratios = [ours / theirs for ours, theirs in zip(new, old, strict=True)]
    low, middle, high = quantiles(ratios, method="inclusive")
    worse = middle < _WORST_RATIO
    speeds = (f"{median(rates):,.0f}/s" for rates in (old, new))
    spread = f"{middle:.3f} ({low:.2f}-{high:.2f})"
    _print_row(name, *speeds, spread, f"{max(new) / max(old):.3f}", "WORSE" if worse else "")
    return worse


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.against_release", epilog=f"The rows: {'; '.join(_ROWS)}."
    )
    parser.add_argument("words", nargs="*", metavar="WORD", help="run the rows whose names hold any of these")
    parser.add_argument("--launches", type=int, default=2, metavar="N", help="more give a steadier figure")
    parser.add_argument("--quick", action="store_true", help="a trial run, too short for figures to quote")
    arguments = parser.parse_args()
    words = [word.lower() for word in arguments.words] or [""]
    if unknown := [word for word in words if not any(word in name.lower() for name in _ROWS)]:
        parser.error(f"no row's name holds {unknown[0]!r}; --help lists them")
    if arguments.launches < 1:
        parser.error("--launches must be at least 1")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, to pin processes")
    chosen = {name: row for name, row in _ROWS.items() if any(word in name.lower() for word in words)}
    launches, pairs = (1, 2) if arguments.quick else (arguments.launches, 6)

    trial = "; a trial run, do not quote it" if arguments.quick else ""
    print(f"The checkout's speed as a multiple of release {RELEASE}'s{trial}\n")
    _print_row("Benchmark", "Release", "Checkout", "Ratio (quartiles)", "Ratio of best", "")
    _print_row(*["---"] * 6)
    try:
        with tempfile.TemporaryDirectory() as directory, redis_server(two_cores().load) as redis:
            compileall.compile_dir(release := unpack(Path(directory)), quiet=1)
            sides = [_Side(tree, redis, arguments.quick) for tree in (release, CHECKOUT)]
            worse = [
                name for name, row in chosen.items() if _report(name, *_measure(row, sides, launches, pairs))
            ]
    except (BenchmarkError, NoReleaseError) as error:
        sys.exit(f"benchmarks: {error}")
    if worse and not arguments.quick:
        sys.exit(f"more than {1 - _WORST_RATIO:.0%} worse than the release: {'; '.join(worse)}")


if __name__ == "__main__":
    main()
