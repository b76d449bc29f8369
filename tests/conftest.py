import gc
import logging
import os

import pytest

import ratelimit
from tests.support.cluster import Cluster
from tests.support.internals import server_module, shared_history_module
from tests.support.loop import LoopThread
from tests.support.redis import RedisServer
from tests.support.rules import START, unique_name
from tests.support.server import clean_environment


@pytest.fixture(scope="session", autouse=True)
def no_polling():
    """Servers and clients would talk to Redis unasked, amid the commands that tests count, hold or lose."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server_module, "_OVERRIDE_INTERVAL", 86_400)
        patch.setattr(server_module, "_HISTORY_INTERVAL", 86_400)
        patch.setattr(shared_history_module, "_SHARE_INTERVAL", 86_400)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_state_at_home(tmp_path_factory):
    """This is for the servers of fixtures that outlast a test. Each test has a directory of its own too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-of-fixtures")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_poller_noise():
    """Where several loops of a process use grpc.aio, an old grpcio logs an error for a wake-up that it lost.

    That does no harm, but would land in the log of whichever test is running.
    """
    logging.getLogger("asyncio").addFilter(lambda record: "PollerCompletionQueue" not in record.getMessage())


@pytest.fixture(scope="module", autouse=True)
def no_long_collections():
    """A full collection of the whole suite's objects can take seconds, and outlast a test's real timeout."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def redis_server():
    """A Redis that all tests share. A test that stops or reconfigures Redis starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster():
    """A Cluster of three primaries that all tests share, on the same terms."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres():
    """A Postgres that all tests share, on the same terms."""
    from tests.support.postgres import PostgresServer

    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def sqlite_file(tmp_path_factory):
    return tmp_path_factory.mktemp("sqlite") / "limits.db"


@pytest.fixture
def prefix():
    """A Redis key prefix that no other test uses."""
    return unique_name()


@pytest.fixture
def clock():
    return ratelimit.ManualClock(START)


@pytest.fixture(scope="session")
def backends():
    """`backends(request, store, route)` gives a running backend, at the start of an hour."""
    from tests.support.backends import shared_backends

    with shared_backends() as get:
        yield get


@pytest.fixture
def loop():
    with LoopThread() as loop:
        yield loop


@pytest.fixture
def stores(loop, clock, prefix):
    """Opens Redis stores that share a prefix and a clock, as replicas would, and closes them."""
    from tests.support.stores import Stores

    with Stores(loop, clock, prefix) as opened:
        yield opened


@pytest.fixture(scope="session")
def envoy_services():
    """`envoy_services(request, store, listener)` gives a running service, at the start of a week."""
    from tests.support.envoy import shared_services

    with shared_services() as get:
        yield get


@pytest.fixture(autouse=True)
def _without_a_developers_settings(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state" / unique_name()))
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
