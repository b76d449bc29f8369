"""Stopping, probes and logs, with real processes."""

import json
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from ratelimit_client import Client
from tests.support.internals import FORMATTERS
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.server import ServerProcess

BURST = 500_000
FORGERY = 'k\n2030-01-01 00:00:00,000 ERROR forged\r\x1b[2J\x85\u2028"}\n{"message": "forged"}'


@pytest.fixture
def serve(redis_server, prefix, tmp_path):
    def serve(more="", store=redis_server, listen="127.0.0.1:0"):
        config = tmp_path / "limits.yaml"
        config.write_text(
            f"store: {store.url}\nstore_prefix: {prefix}\nstore_timeout: 20s\nhttp_listen: 127.0.0.1:0\n"
            f"limiters: {{api: {{limit: 1/hour, burst: {BURST}}}}}\n{more}"
        )
        return ServerProcess("--config", str(config), listen=listen)

    return serve


def prober(server):
    address = re.match(r"listening on (\S+) \(HTTP\)", server.process.stdout.readline())[1]

    def status(path):
        with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    return status


def test_sigterm_turns_readiness_off_while_calls_still_work(serve):
    with serve("drain_delay: 20s") as server, Client(server.address, timeout=PATIENCE) as client:
        status = prober(server)
        assert status("/readyz") == 200
        server.process.terminate()
        eventually(lambda: status("/readyz") == 503)
        assert status("/healthz") == 200
        assert not client.keyed("api").take("k").degraded
        server.process.kill()


def test_a_rolling_restart_of_two_replicas_under_load_loses_no_call(serve):
    results, done = [], threading.Event()

    def load(api):
        while not done.is_set():
            results.append(api.take("k"))

    def await_more_calls():
        wanted = len(results) + 50
        eventually(lambda: len(results) >= wanted)

    with ExitStack() as stack:
        replicas = [stack.enter_context(serve()) for _ in range(2)]
        target = "ipv4:" + ",".join(replica.address for replica in replicas)
        api = stack.enter_context(Client(target, timeout=PATIENCE)).keyed("api")
        pool = stack.enter_context(ThreadPoolExecutor(4))
        callers = [pool.submit(load, api) for _ in range(4)]
        try:
            for replica in replicas:
                await_more_calls()
                replica.process.terminate()
                assert replica.process.wait(PATIENCE) == 0
                stack.enter_context(serve(listen=replica.address))
            await_more_calls()
        finally:
            done.set()
        for caller in callers:
            caller.result()
    assert not [result for result in results if result.degraded]
    # A call charged twice would leave a gap, and one not charged would repeat a number.
    assert sorted(result.remaining for result in results) == list(range(BURST - len(results), BURST))


def test_a_redis_outage_fails_no_probe_and_its_log_holds_no_forged_line(serve):
    with (
        RedisServer() as redis,
        serve("log_format: json\nlog_level: debug", redis) as server,
        Client(server.address, timeout=PATIENCE) as client,
    ):
        status = prober(server)
        redis.stop()
        result = client.keyed("api").take(FORGERY)
        assert (result.degraded, result.limit) == (True, BURST)
        assert (status("/healthz"), status("/readyz")) == (200, 200)
    records = [json.loads(line) for line in server.errors.splitlines()]
    assert "warning" in {record["level"] for record in records}
    assert "forged" not in {record["message"] for record in records}


@pytest.mark.parametrize("form", FORMATTERS)
def test_a_key_in_a_message_or_a_traceback_cannot_forge_a_log_line(form):
    failure = (ValueError, ValueError(FORGERY), None)
    record = logging.LogRecord("ratelimit", logging.ERROR, "", 0, "key %s", (FORGERY,), failure)
    line = FORMATTERS[form].format(record)
    assert line.isprintable()
    assert line.count("ERROR forged") == 2
    if form == "json":
        assert json.loads(line)["message"].startswith(f"key {FORGERY}")
