"""Starts a server on loopback and sends it made-up traffic, so that the page at /ui has something to show."""

import argparse
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ratelimit_client import Client

TICK = 0.05
"""Each caller makes at most one call in this many seconds."""


class Caller(NamedTuple):
    limiter: str
    keys: list[str]
    peak: float
    """Calls a second, for all of its keys together."""
    cycle: float
    """Seconds from one peak to the next."""
    tier: str | None = None


CUSTOMERS = [f"customer-{number}" for number in range(1001, 1041)]
CALLERS = [
    Caller("api", CUSTOMERS, 14, 210),
    Caller("api", ["acme-corp"], 9, 130),
    Caller("api", ["globex"], 12, 170, tier="pro"),
    Caller("search", CUSTOMERS, 8, 150),
    Caller("search", ["initech-crawler"], 5, 110),
    Caller("search", ["acme-corp"], 2, 190),
    Caller("login", [f"198.51.100.{host}" for host in range(1, 60)], 2, 240),
    Caller("login", ["203.0.113.7"], 1.5, 100),
    Caller("webhooks", ["hooli", "umbrella", "acme-corp"], 6, 90),
    Caller("webhooks", ["wonka"], 8, 140),
]


@contextmanager
def serving(port: int) -> Iterator[tuple[str, str]]:
    """Gives the addresses of gRPC and of HTTP."""
    command = [sys.executable, "-m", "ratelimit_server", "serve"]
    command += ["--config", str(Path(__file__).with_suffix(".yaml"))]
    command += ["--listen", "127.0.0.1:0", "--http-listen", f"127.0.0.1:{port}"]
    # Your own settings could send the made-up traffic to a real store.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("RATELIMIT_")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            banner = server.stdout.readline() + server.stdout.readline()
            addresses = re.findall(r"listening on (\S+)", banner)
            if not addresses:
                sys.exit("the demo's server did not start")
            yield addresses[0], addresses[1]
        finally:
            server.terminate()


def send_traffic(client: Client, seconds: float) -> None:
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        for caller in CALLERS:
            rate = caller.peak * (0.6 + 0.4 * math.cos(math.tau * elapsed / caller.cycle))
            if random.random() < rate * TICK:
                client.keyed(caller.limiter).take(random.choice(caller.keys), tier=caller.tier)
        time.sleep(TICK)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="for the page; by default, any free port")
    parser.add_argument("--minutes", type=float, default=60, help="stop after this long (default: 60)")
    options = parser.parse_args()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        serving(options.port) as (grpc, http),
        Client(grpc, timeout=5) as client,
    ):
        client.set_override("webhooks", "hooli", "20/second", ttl=3600)
        print(f"Open http://{http}/ui")
        print(f"or try: {Path(sys.executable).with_name('ratelimit')} why acme --server {grpc}")
        print(f"The traffic is made up. It stops on Ctrl-C, or after {options.minutes:g} min.", flush=True)
        send_traffic(client, options.minutes * 60)


if __name__ == "__main__":
    main()
