"""Runs a server, a stand-in upstream and fifty workers on loopback, and kills one process midway."""

import argparse
import asyncio
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Final

from ratelimit_client import Client

from . import worker
from .report import report
from .upstream import Account, Upstream

_LIMITS: Final = Path(__file__).parent.parent / "limits.yaml"
# (prompt, max_tokens) for each process. The large requests have one to themselves, where no queue helps them.
_SIZES: Final = [(1_100, 400), *[(200, 100)] * 4]
_LARGE, _VICTIM, _SMALL_SURVIVORS = 0, 1, (2, 3, 4)
_PATIENCE: Final = 60


@contextmanager
def _server(minute: float) -> Iterator[str]:
    """Serves the example's limits with a minute of that many seconds, and gives the address."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as limits:
        print(_LIMITS.read_text().replace("/minute", f"/{minute:f}s"), file=limits, flush=True)
        command = [str(Path(sys.executable).with_name("ratelimit")), "serve", "--config", limits.name]
        environment = {name: text for name, text in os.environ.items() if not name.startswith("RATELIMIT_")}
        environment |= {"RATELIMIT_LISTEN": "127.0.0.1:0", "RATELIMIT_LOG_LEVEL": "warning"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                if not (server.stdout and (listening := server.stdout.readline())):
                    sys.exit("the server did not start")
                yield listening.split()[2]
            finally:
                server.terminate()


async def _supervise(
    account: Account, listener: socket.socket, processes: Sequence[BaseProcess], seconds: float
) -> float:
    """Be the upstream until the workers have gone. Returns when they were told to stop."""
    upstream = Upstream(account)
    everyone = asyncio.gather(*map(upstream.next_call_from, range(len(processes))))
    async with await asyncio.start_server(upstream.answer, sock=listener):
        await asyncio.wait_for(everyone, _PATIENCE)
        await asyncio.sleep(seconds / 2)
        async with asyncio.timeout(_PATIENCE):
            await upstream.next_call_from(_VICTIM)
        processes[_VICTIM].kill()
        print(f"killed process {_VICTIM} during a call, {time.monotonic() - account.calls[0].at:.1f} s in")
        await asyncio.sleep(seconds / 2)
        end = time.monotonic()
        for process in processes:
            process.terminate()
        for process in processes:
            await asyncio.to_thread(process.join, _PATIENCE)
    return end


def _run(minute: float, minutes: float, turnstile: bool) -> list[str]:
    account, turn_ttl = Account(minute), minute / 40 if turnstile else None
    with ExitStack() as stack:
        server = stack.enter_context(_server(minute))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        processes = []
        for index, (prompt, max_tokens) in enumerate(_SIZES):
            job = worker.Job(index, prompt, max_tokens, server, listener.getsockname()[1], turn_ttl)
            process = multiprocessing.get_context("fork").Process(target=worker.run, args=(job,))
            process.start()
            stack.callback(process.kill)
            processes.append(process)
        end = asyncio.run(_supervise(account, listener, processes, minutes * minute))
        with Client(server, timeout=_PATIENCE) as client:
            print(f"slots still held: {client.inspect('inflight', worker.ACCOUNT).used}")
    faults = report(account, end, _LARGE, _SMALL_SURVIVORS)
    return faults + [
        f"process {index} failed"
        for index, process in enumerate(processes)
        if index != _VICTIM and process.exitcode != 0
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.llm", description=__doc__)
    parser.add_argument("--minute", type=float, default=60, metavar="SECONDS", help="default: 60")
    parser.add_argument("--minutes", type=float, default=1.25, help="how long to run; default: 1.25")
    parser.add_argument("--no-turnstile", action="store_true", help="see large requests starve")
    options = parser.parse_args()
    if not (0.1 <= options.minute <= 60 and 0 < options.minutes <= 60):
        parser.error("--minute must be from 0.1 to 60, and --minutes above 0 and at most 60")
    if faults := _run(options.minute, options.minutes, not options.no_turnstile):
        sys.exit(f"failed: {'; '.join(faults)}")
    print("passed")


if __name__ == "__main__":
    main()
