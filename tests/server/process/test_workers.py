"""`--workers`: real processes on one port and one Redis."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from ratelimit import ConfigError, MemoryStore
from tests.support.internals import StartError, check_free, load_settings, reserved
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import connections_of, workers_of
from tests.support.server import InProcessServer, ServerProcess
from tests.support.workers import connect, reach_every_worker, take

LIMIT = 200


@pytest.fixture
def serve(redis_server, prefix, tmp_path):
    config = tmp_path / "limits.yaml"
    config.write_text(
        f"store: {redis_server.url}\nstore_prefix: {prefix}\nstore_timeout: 20s\n"
        f"limiters: {{api: {{limit: 1/hour, burst: {LIMIT}}}}}"
    )
    return lambda workers: ServerProcess("--config", str(config), "--workers", str(workers))


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_servers_and_workers_on_one_redis_admit_exactly_the_limit(serve):
    with serve(3) as several, serve(1) as single, ThreadPoolExecutor(16) as pool:
        assert (len(workers_of(several)), len(workers_of(single))) == (3, 0)
        channels = reach_every_worker(several) + reach_every_worker(single)
        results = list(pool.map(take, (channels[call % len(channels)] for call in range(2 * LIMIT))))
    assert not any(result.degraded for result in results)
    assert sorted(result.remaining for result in results if result.allowed) == list(range(LIMIT))
    assert "workers: 3\n" in several.output
    assert "listening" not in several.output


def test_a_dead_worker_is_replaced_by_one_that_serves(serve):
    with serve(2) as server:
        victim, survivor = workers_of(server)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: len(workers_of(server) - {victim}) == 2, "a replacement")
        assert survivor in workers_of(server)
        assert not any(take(channel).degraded for channel in reach_every_worker(server))
    assert "ended (signal 9); replacing it in 0.1s" in server.errors
    assert "listening" not in server.output


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_no_worker_outlives_its_parent(serve, number, status):
    with serve(2) as server:
        workers = workers_of(server)
        assert len(workers) == 2
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE) == status
        eventually(lambda: not any(map(is_running, workers)), "the workers to end")
    assert server.errors == ""


def test_a_port_that_workers_hold_is_taken_for_another_copy_with_workers(serve):
    with serve(2) as server:
        command = [*server.command[:-1], server.address]
        second = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (second.returncode, second.stdout) == (2, "")
    assert f"cannot listen on {server.address}: Address already in use" in second.stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_reserved_port_is_taken_even_while_no_worker_listens(host):
    with reserved(f"{host}:0") as address:
        with pytest.raises(StartError, match="already in use"):
            check_free(address)
        with pytest.raises(StartError, match="already in use"), reserved(address):
            pass
    check_free(address)


def test_the_port_of_a_server_that_just_stopped_can_be_reserved():
    with socket.create_server(("127.0.0.1", 0)) as old, socket.create_connection(old.getsockname()):
        address = f"127.0.0.1:{old.getsockname()[1]}"
        old.accept()[0].close()
    with reserved(address) as held:
        assert held == address


def supervise(work):
    """Run two workers whose whole job is the Python statements `work`."""
    program = f"""
import os, signal, time
from ratelimit_server._config.errors import StartError
from ratelimit_server._process.workers import Supervisor
def work(worker):
{work}
Supervisor(2, work, stop_timeout=0.1).run(lambda: print("started", flush=True))
"""
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", program], stdout=pipe, stderr=pipe, text=True)


@pytest.mark.parametrize(
    ("failure", "cause"), [("raise StartError('no room')", "no room"), ("os._exit(7)", "exit status 7")]
)
def test_a_worker_that_cannot_start_fails_the_start_and_a_stuck_one_is_killed(failure, cause):
    process = supervise(f" if worker.index == 1: {failure}\n worker.report(); time.sleep(60)")
    # The pipes close only when every worker has ended.
    output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (1, "")
    assert f"worker 1 could not start: {cause}" in errors
    assert "worker 0 did not stop in 0.1s; killing it" in errors


def test_a_worker_that_keeps_dying_is_replaced_ever_more_slowly(tmp_path):
    broken = tmp_path / "broken"
    work = f"""
 worker.report()
 while not worker.lifeline.poll(0.01):
  if worker.index == 1 and os.path.exists({str(broken)!r}): os._exit(3)"""
    with supervise(work) as process:
        try:
            assert process.stdout.readline() == "started\n"
            broken.touch()
            lines = [process.stderr.readline() for _ in range(3)]
        finally:
            process.terminate()
    assert lines == [f"worker 1 ended (exit status 3); replacing it in {s}s\n" for s in (0.1, 0.2, 0.4)]
    assert process.returncode == 0


def test_aged_connections_are_replaced_and_no_call_is_lost(clock):
    server = InProcessServer(MemoryStore(clock=clock), max_connection_age=0.1)
    server.define("api", ("fixed_window", 10**6, 3600))
    connections, results = set(), []
    with server, connect(server.address) as channel, ThreadPoolExecutor(8) as pool:

        def reconnected_often():
            results.extend(pool.map(take, [channel] * 64))
            connections.update(connections_of(os.getpid(), server.address))
            return len(connections) > 4

        eventually(reconnected_often, "four reconnections")
    assert sorted(10**6 - result.remaining for result in results) == list(range(1, len(results) + 1))


def settings_with(**variables):
    environ = {f"RATELIMIT_{key.upper()}": text for key, text in variables.items()}
    return load_settings(limits=["api=1/s"], environ=environ)


def test_workers_and_the_connection_age_are_settings():
    settings = settings_with(store="redis://localhost", workers="4", max_connection_age="2m")
    assert (settings.workers, settings.max_connection_age) == (4, 120)
    assert settings_with(workers="1", listen="unix:a.sock").workers == 1


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"workers": "3"}, "RATELIMIT_WORKERS: with the memory store .* 3 times the limit"),
        ({"workers": "2", "store": "redis://localhost", "listen": "unix:a.sock"}, "share a Unix socket"),
        ({"workers": "0"}, "above 0"),
        ({"workers": "257"}, "at most 256"),
        ({"max_connection_age": "99ms"}, "from 100ms to 24h"),
        ({"max_connection_age": "25h"}, "from 100ms to 24h"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(variables, reason):
    with pytest.raises(ConfigError, match=reason):
        settings_with(**variables)
