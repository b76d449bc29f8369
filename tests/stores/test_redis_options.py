"""What a Redis store is made with: its URL's options, its bound on keys, and its pickle."""

import logging
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ratelimit import KeyedTokenBucket, Result
from ratelimit.redis import RedisStore
from tests.support.backends import MODES
from tests.support.internals import SCRIPT_SOURCES, backend_of, parse_location, script_module
from tests.support.polling import PATIENCE
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, Rule
from tests.support.sentinel import SentinelGroup
from tests.support.stores import exact_again

each_mode = pytest.mark.parametrize("mode", MODES)


@each_mode
def test_an_applications_url_works_as_it_is(stores, redis_server, mode):
    options = "socket_timeout=5&socket_connect_timeout=5&health_check_interval=30&retry_on_timeout=true"
    options += "&max_connections=1&decode_responses=True&encoding=utf-16&socket_keepalive=yes"
    assert stores.limiter(stores.open(f"{redis_server.url}?{options}"), mode).take("é") == Result(True, 10, 9)


def test_an_unknown_option_is_named():
    with pytest.raises(ValueError, match="option 'socket_timeuot' in the Redis URL is unknown"):
        RedisStore("redis://:secret@127.0.0.1:1?db=1&socket_timeuot=5")


def test_no_version_of_redis_py_changes_what_a_url_means():
    settings = parse_location("rediss://127.0.0.1:1/2?password=a%2520b&db=3").settings
    expected = {"password": "a%20b", "db": 3, "socket_keepalive": True, "ssl_check_hostname": True}
    assert expected.items() <= settings.items()
    assert parse_location("rediss://127.0.0.1:1?ssl_cert_reqs=none").settings["ssl_check_hostname"] is False


@each_mode
def test_a_password_file_is_read_for_each_new_connection(stores, tmp_path, mode):
    (file := tmp_path / "password").write_text("first\n")
    with RedisServer(password="first") as server:
        limiter = stores.limiter(stores.open(f"{server.url}?password_file={file}"), mode)
        assert limiter.take("key") == Result(True, 10, 9)
        server.client.config_set("requirepass", "sécond ")
        file.write_bytes("sécond \r\n".encode())
        server.client.client_kill_filter(_type="normal", skipme=True)
        assert exact_again(limiter, "key").remaining == 9

        file.unlink()
        server.client.client_kill_filter(_type="normal", skipme=True)
        assert limiter.check("key").degraded
        assert any("password file cannot be read" in str(error) for error in stores.errors)


def test_sentinels_have_a_password_file_of_their_own(stores, tmp_path):
    for name in "data", "watch":
        (tmp_path / name).write_text(name)
    with SentinelGroup(password="data", sentinel_password="watch") as group:
        url = f"{group.url}?password_file={tmp_path}/data&sentinel_password_file={tmp_path}/watch"
        assert stores.limiter(stores.open(url), "sync").take("key") == Result(True, 10, 9)


@each_mode
def test_one_line_says_that_redis_is_back(stores, caplog, mode):
    caplog.set_level(logging.INFO, "ratelimit")
    with RedisServer() as server:
        limiter = stores.limiter(stores.open(server.url), mode)
        for outages in range(2):
            assert not limiter.take("key").degraded
            server.stop()
            assert all(limiter.take("key").degraded for _ in range(3))
            assert caplog.text.count(f"Redis is back, at {server.address}") == outages
            server.start()
            exact_again(limiter, "key")
        limiter.take("key")
    assert caplog.text.count("Redis is back") == 2


@each_mode
def test_the_fallback_is_bounded_and_is_swept_after_the_outage(stores, clock, mode):
    with RedisServer() as server:
        store = stores.open(server.url, max_keys=5)
        backend_of(store).fallback.nanoseconds = lambda: round(clock.now() * 1e6) * 1000
        limiter = stores.limiter(store, mode, fail="local")
        server.stop()
        assert all(limiter.take(f"user:{index}").degraded for index in range(20))
        assert backend_of(store).occupancy() == (5, 15)
        server.start()
        exact_again(limiter, "key")
        assert backend_of(store).occupancy() == (5, 15)
        clock.advance(3600)
        assert not limiter.take("key").degraded
        assert backend_of(store).occupancy() == (0, 15)


def take_in_a_worker(store):
    return KeyedTokenBucket(10, 10, per=86_400, store=store, name="api").take("key").remaining


def test_a_store_arrives_in_another_process_sharing_the_count(redis_server, prefix):
    store = RedisStore(redis_server.url, prefix=prefix, timeout=PATIENCE)
    assert take_in_a_worker(store) == 9
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(take_in_a_worker, store).result(PATIENCE) == 8
    store.close()


def test_a_store_with_a_client_refuses_to_be_pickled(redis_server):
    client = redis.Redis("127.0.0.1", redis_server.port, retry=Retry(NoBackoff(), 0))
    with pytest.raises(TypeError, match="give it a URL"):
        pickle.dumps(RedisStore(client))


STRICT_FORMAT = b"""
local format = string.format
local string = setmetatable({ format = function(pattern, number)
  assert(number % 1 == 0, 'number has no integer representation')
  return format(pattern, number)
end }, { __index = string })
"""


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_script_formats_no_fraction_which_lua_5_4_would_refuse(
    stores, redis_server, monkeypatch, algorithm
):
    unknown = b"0" * 40  # So that the source is sent.
    monkeypatch.setitem(SCRIPT_SOURCES, unknown, STRICT_FORMAT + SCRIPT_SOURCES[script_module._DIGEST])
    monkeypatch.setattr(script_module, "_DIGEST", unknown)
    limiter = stores.limiter(stores.open(redis_server.url), "sync", Rule(algorithm, 7, 60))
    assert [limiter.take("key").remaining for _ in range(3)] == [6, 5, 4]
    assert stores.errors == []
