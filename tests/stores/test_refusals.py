"""A store that answers and refuses us has no outage, so nothing fails open."""

import subprocess

import httpx
import pytest

from tests.support.backends import MODES
from tests.support.network import free_port, refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.server import COMMAND, ServerProcess, clean_environment

MISTAKES = {
    "a wrong password": ("redis://:wrong@{}", "invalid username-password pair"),
    "no password": ("redis://{}", "uthentication required"),
    "database 99": ("redis://:right@{}/99", "DB index is out of range"),
    "no right to run scripts": ("redis://reader:right@{}", "NOPERM"),
    "no Cluster": ("redis+cluster://:right@{}", "cluster support disabled"),
}


@pytest.fixture(scope="module")
def redis():
    with RedisServer(password="right") as server:
        server.client.execute_command("ACL", "SETUSER", "reader", "on", ">right", "~*", "+@read")
        yield server


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_refusal_stops_the_start(redis, mistake, workers):
    url, cause = MISTAKES[mistake]
    assert_start_is_refused(url.format(redis.address), cause, workers)


def assert_start_is_refused(url, cause, workers="1"):
    flags = "--store", url, "--listen", "127.0.0.1:0", "--workers", workers
    command = COMMAND, "serve", "--limit", "api=10/hour", *flags
    done = subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "wrong" not in done.stderr


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_library_limiter_that_is_refused_counts_in_its_process(stores, redis, mistake, mode):
    url, cause = MISTAKES[mistake]
    limiter = stores.limiter(stores.open(url.format(redis.address)), mode)
    answers = [limiter.take("key") for _ in range(12)]
    assert [(one.allowed, one.degraded) for one in answers] == [(True, True)] * 10 + [(False, True)] * 2
    assert cause in str(stores.errors[0])


def test_a_full_redis_lifts_no_limit(stores):
    with RedisServer() as redis:
        limiter = stores.limiter(stores.open(redis.url), "sync")
        assert not limiter.take("other").degraded
        redis.client.config_set("maxmemory", 1)
        assert sum(limiter.allow("key") for _ in range(12)) == 10


def test_a_replica_stops_the_start_and_lifts_no_limit(stores):
    with RedisServer() as redis, refusing_address() as primary:
        running = stores.limiter(stores.open(redis.url), "sync")
        assert not running.take("other").degraded
        redis.client.replicaof(*primary.split(":"))
        for limiter in (running, stores.limiter(stores.open(redis.url), "async")):
            assert sum(limiter.allow("key") for _ in range(12)) == 10
        assert_start_is_refused(redis.url, "READONLY")


@pytest.mark.parametrize("mode", MODES)
def test_a_redis_with_too_many_clients_lifts_no_limit(stores, mode):
    with RedisServer() as redis:
        redis.client.config_set("maxclients", 1)
        limiter = stores.limiter(stores.open(redis.url), mode)
        assert sum(limiter.allow("key") for _ in range(12)) == 10


def test_a_server_is_not_ready_until_it_has_reached_its_store():
    redis, http = RedisServer(), f"127.0.0.1:{free_port()}"

    def status(path):
        return httpx.get(f"http://{http}{path}", trust_env=False).status_code

    with ServerProcess("--limit", "api=10/hour", "--store", redis.url, "--http-listen", http) as server:
        assert (status("/healthz"), status("/readyz")) == (200, 503)
        with redis:
            eventually(lambda: status("/readyz") == 200, "readiness")
        assert status("/readyz") == 200
    assert "not ready until the store has been reached" in server.errors


def test_a_redis_that_cannot_save_lifts_no_limit(stores, tmp_path):
    (directory := tmp_path / "gone").mkdir()
    with RedisServer("--dir", str(directory), "--save", "3600 1") as redis:
        limiter = stores.limiter(stores.open(redis.url), "sync")
        directory.rmdir()
        redis.client.bgsave()
        eventually(lambda: redis.client.info()["rdb_last_bgsave_status"] == "err", "the failed save")
        assert sum(limiter.allow("key") for _ in range(12)) == 10
        assert "MISCONF" in str(stores.errors[0])
