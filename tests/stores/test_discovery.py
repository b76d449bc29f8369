"""A store finds the right node though its informers are stale, and survives the nodes that are gone."""

import time

import pytest

from ratelimit.redis import RedisStore
from tests.support.cluster import Cluster
from tests.support.internals import backend_of
from tests.support.network import free_port
from tests.support.redis import RedisServer
from tests.support.sentinel import MASTER, _Sentinel
from tests.support.stores import exact_again


def sentinel_naming(port):
    return _Sentinel([f"monitor {MASTER} 127.0.0.1 {port} 1"])


def test_a_sentinel_that_names_a_dead_primary_gives_way_to_the_next(stores, redis_server):
    with sentinel_naming(free_port()) as stale, sentinel_naming(redis_server.port) as current:
        store = stores.open(f"redis+sentinel://{stale.address},{current.address}/{MASTER}", timeout=1)
        assert exact_again(stores.limiter(store, "sync"), "key").remaining == 10


def test_the_first_call_after_a_pause_goes_to_the_primary_that_sentinel_names_now(stores, redis_server):
    with RedisServer() as deposed, sentinel_naming(deposed.port) as sentinel:
        store = stores.open(f"redis+sentinel://{sentinel.address}/{MASTER}")
        limiter = stores.limiter(store, "sync")
        assert limiter.take("key")
        assert stores.limiter(stores.open(redis_server.url), "sync").take("key", 10)
        sentinel.client.sentinel_remove(MASTER)
        sentinel.client.sentinel_monitor(MASTER, "127.0.0.1", redis_server.port, 1)
        backend_of(store)._topology._asked_at = time.monotonic() - 60
        assert not limiter.take("key")


def test_reset_all_clears_the_primaries_that_are_left_and_reports_the_dead_one(stores):
    with Cluster() as cluster:
        limiter = stores.limiter(stores.open(cluster.url, timeout=1), "sync")
        keys = cluster.key_on_each_primary()
        assert all(limiter.take(key) for key in keys)
        cluster.primaries[0].stop()
        limiter.reset_all()
        assert len(stores.errors) == 1
        assert [limiter.check(key).remaining for key in keys[1:]] == [10, 10]


@pytest.mark.parametrize(
    "option",
    [
        "max_connections=many",
        "sharded=perhaps",
        "password_file=/nonexistent",
        f"password=x&password_file={__file__}",
        "ssl_validate_ocsp=False",
        "parser_class=x",
        "path=/x",
        "protocol=9",
        "db=-1",
        "ssl_cert_reqs=bad",
        "ssl_ca_certs=/nonexistent.pem",
        f"ssl_keyfile={__file__}",
    ],
)
def test_an_option_that_would_break_every_call_is_refused_at_once(option):
    with pytest.raises(ValueError, match=r"^ratelimit: "):
        RedisStore(f"rediss://127.0.0.1:1?{option}")
