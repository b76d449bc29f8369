"""Lines a second that `ratelimit replay` reads and decides, by this process's CPU time."""

import json
import random
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from benchmarks._measure import Figure, expect
from ratelimit_server._replay.run import replay_logs
from ratelimit_server._replay.trial import trial_of_limit, trial_of_site

_TARGET: Final = 100_000
_LINES_A_SECOND: Final = 50
_START: Final = datetime(2025, 3, 4, tzinfo=UTC)
_AGENT: Final = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"
_CONFIG: Final = """
limiters: {login: 5/minute, api: 30/minute, all: 100/minute}
sites:
  apart: {rules: [{limiter: login, path: /login, methods: [POST]}, {limiter: api, path: /api}]}
  together: {rules: [{limiter: all}, {limiter: api, path: /api}]}
"""
_FORMATS: Final[dict[str, Callable[[datetime, str, str], str]]] = {
    "combined": lambda at, address, path: (
        f'{address} - - [{at:%d/%b/%Y:%H:%M:%S %z}] "GET {path} HTTP/1.1" 200 512 "-" "{_AGENT}"'
    ),
    "JSON": lambda at, address, path: json.dumps(
        {"time": at.isoformat(), "ip": address, "method": "GET", "path": path, "status": 200, "ua": _AGENT}
    ),
    "CSV": lambda at, address, path: f"{at.isoformat()},{address},GET,{path},200,{_AGENT}",
}
_CASES: Final = (
    ("combined, --limit", "combined", None, False),
    ("JSON, --limit", "JSON", None, False),
    ("CSV, --limit", "CSV", None, False),
    ("combined, one rule a request", "combined", "apart", False),
    ("combined, two rules a request", "combined", "together", False),
    ("combined, --limit --suggest", "combined", None, True),
)


def _visits(lines: int) -> Iterator[tuple[datetime, str, str]]:
    """A tenth are from one address, and the rest from visitors who make about 20 each."""
    chance = random.Random(0)
    for line in range(lines):
        visitor = 0 if line % 10 == 0 else line // 20 + chance.randrange(200)
        at = _START + timedelta(seconds=line // _LINES_A_SECOND + chance.randrange(3))
        yield at, f"10.0.{visitor >> 8}.{visitor & 255}", f"/api/items/{chance.randrange(1000)}?page={line}"


def run(quick: bool) -> Iterator[Figure]:
    lines, rounds = (20_000, 1) if quick else (200_000, 5)
    with TemporaryDirectory() as directory:
        (config := Path(directory, "limits.yaml")).write_text(_CONFIG)
        for kind, line_of in _FORMATS.items():
            header = "time,ip,method,path,status,ua\n" * (kind == "CSV")
            Path(directory, kind).write_text(header + "".join(f"{line_of(*one)}\n" for one in _visits(lines)))
        for name, kind, site, suggest in _CASES:
            best = 0.0
            for _ in range(rounds):
                trial = trial_of_site(config, site) if site else trial_of_limit("30/minute", None)
                started = time.process_time()
                report = replay_logs([str(Path(directory, kind))], trial, suggest=suggest)
                best = max(best, lines / (time.process_time() - started))
                expect(
                    "requests, and whether any were denied",
                    (report.requests, report.denied > 0),
                    (lines, True),
                )
            yield Figure(f"replay, {name}", f"{best:,.0f}/s", f">= {_TARGET // 1000}k", best >= _TARGET)
