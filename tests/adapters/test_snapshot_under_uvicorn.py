"""An embedded client's snapshot loses nothing to SIGTERM, which runs no exit handler."""

import asyncio
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ratelimit import EmbeddedClient
from tests.support.polling import PATIENCE, eventually
from tests.support.web_servers import WebServer, get

CONFIG = {"limiters": {"api": "1000000/year"}}


@functools.cache
def client():
    from ratelimit._stores.memory import snapshot

    snapshot._INTERVAL = 3600  # No timely write may stand in for the last one.
    write = snapshot.SnapshotFile.write
    snapshot.SnapshotFile.write = lambda *given: (time.sleep(0.4), write(*given))  # As on a slow disk.
    return EmbeddedClient(CONFIG, snapshot=os.environ["SNAPSHOT"])


def make_app():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] == "/slow":
            await asyncio.to_thread(eventually, Path(os.environ["SNAPSHOT"] + ".go").exists)
        await asyncio.to_thread(lambda: client().keyed("api").take("ann"))
        await send({"type": "http.response.body"})

    if os.environ["MADE"] == "with the app":
        client()
    return app


def used(file):
    with EmbeddedClient(CONFIG, snapshot=file) as restarted:
        return restarted.inspect("api", "ann").used


@pytest.mark.parametrize(
    ("made", "before", "in_flight"),
    [
        ("with the app", 3, False),
        ("with the app", 3, True),
        ("in a thread", 3, False),
        ("in a thread", 3, True),
        ("in a thread", 0, True),
    ],
)
def test_uvicorn_loses_nothing(tmp_path, made, before, in_flight):
    file = tmp_path / "limits.snapshot"
    server = WebServer("uvicorn", f"{__name__}:make_app", "--lifespan=off")
    with server.running(tmp_path, SNAPSHOT=str(file), MADE=made):
        connection = server.connect()
        assert [get(connection, "/")[0] for _ in range(before)] == [200] * before
        if in_flight:
            connection.request("GET", "/slow")
            response = connection.getresponse()
        server.process.terminate()
        if in_flight:
            eventually(lambda: not server.is_listening(), pause=0.02)
            Path(f"{file}.go").touch()
            response.read()
        assert server.process.wait(PATIENCE) == -signal.SIGTERM
    assert used(file) == before + in_flight


PROGRAM = f"""
import signal, sys
from ratelimit import EmbeddedClient

api = EmbeddedClient({CONFIG}, snapshot=sys.argv[1]).keyed("api")
stops = []
if sys.argv[2] == "chained":
    earlier = signal.signal(signal.SIGTERM, lambda *given: stops.append(earlier(*given)))
while not stops:
    print(api.take("ann").remaining, flush=True)
"""


@pytest.mark.parametrize(("handler", "status"), [("none", -signal.SIGTERM), ("chained", 0)])
def test_a_busy_program_loses_nothing_and_ends_as_it_would_have(tmp_path, handler, status):
    command = [sys.executable, "-c", PROGRAM, file := tmp_path / "limits.snapshot", handler]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
        answers = [program.stdout.readline()]
        program.terminate()
        answers += program.stdout.readlines()
    assert program.returncode == status
    assert used(file) - len(answers) in (0, 1)
