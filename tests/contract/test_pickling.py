"""What is sent to a worker process shares its count, or refuses to go."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
from prometheus_client import REGISTRY, CollectorRegistry

import ratelimit
from ratelimit import KeyedFixedWindow, KeyedMulti, KeyedSlidingWindow, MemoryStore, TokenBucket
from ratelimit.metrics import instrument
from ratelimit_client import AsyncClient, Client
from tests.support.backends import MODES, MODULES, redis_store
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE
from tests.support.rules import ALGORITHMS, Rule, unique_name
from tests.support.server import InProcessServer

YEAR = 366 * 86_400


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def store(redis_server):
    store = redis_store(redis_server.url)
    yield store
    store.close()


@pytest.fixture
def server(clock):
    with InProcessServer(MemoryStore(clock=clock)) as server:
        server.define("api", Rule("token_bucket", 10, YEAR))
        yield server


def test_the_workers_of_a_pool_admit_the_limit_between_them(store, server):
    group = KeyedMulti(
        KeyedSlidingWindow(10, YEAR, store=store, name="log"),
        KeyedFixedWindow(20, "year", timezone="Asia/Tokyo", store=store, name="year"),
    )
    with (
        Client(server.address, timeout=PATIENCE) as client,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        for limiter in (group, client.keyed("api")):
            assert limiter.allow("key")
            assert sum(pool.map(limiter.allow, ["key"] * 30)) == 9
            assert not limiter.allow("key")
        results = list(pool.map(client.take_all, [[("api", "other", 4)]] * 3))
        assert sorted(result.denied_by for result in results) == [(), (), ("api",)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("key", [(), ("key",)])
def test_a_limiter_on_redis_arrives_with_its_rule_and_its_count(store, loop, mode, algorithm, key):
    limiter = Rule(algorithm, 10, YEAR).build(MODULES[mode], keyed=bool(key), store=store, name="api")
    arrived, its_store = sent((limiter, store))
    assert type(arrived) is type(limiter)
    assert arrived._members[0].limiter.rule == limiter._members[0].limiter.rule
    assert [loop.call(one.take, *key, 3).remaining for one in (limiter, arrived, limiter)] == [7, 4, 1]
    for one in (store, its_store):
        loop.call(one.aclose)


def test_a_limiter_keeps_its_calendar_and_its_failure_policy():
    with refusing_address() as nowhere:
        options = {"store": redis_store(f"redis://{nowhere}"), "fail": "local", "local_share": 0.5}
        limiter = KeyedFixedWindow(10, "year", timezone="Asia/Tokyo", name="api", **options)
        arrived, its_store = sent((limiter, options["store"]))
        result = arrived.take("key")
        assert (result.degraded, result.limit, result.reset_at) == (True, 5, limiter.take("key").reset_at)
        for store in (its_store, options["store"]):
            store.close()


def test_an_async_client_and_its_handles_arrive_after_use(server, loop):
    client = AsyncClient(server.address, timeout=PATIENCE)
    assert loop.call(client.limiter("api").take, 3)
    arrived, handle = sent((client, client.limiter("api")))
    assert loop.call(handle.take, 3).remaining == 4
    assert loop.call(arrived.inspect, "api").used == 6
    for one in (client, arrived):
        loop.call(one.close)


def test_a_handle_keeps_its_failure_policy_and_its_clients_handler(capsys):
    with refusing_address() as nowhere:
        client = Client(nowhere, on_error=print)
        arrived, handle = sent((client, client.keyed("api", fail="closed")))
        with arrived:
            assert (handle.allow("key"), arrived.keyed("api").allow("key")) == (False, True)
    assert capsys.readouterr().out.count("cannot reach") == 2


@pytest.mark.parametrize("library", [ratelimit, ratelimit.aio])
def test_what_counts_in_memory_refuses_and_says_what_to_use(library):
    single, keyed = library.TokenBucket(1, 1), library.KeyedFixedWindow(1, 1, name="api")
    for one in (single, keyed, library.KeyedMulti(single, keyed), MemoryStore()):
        with pytest.raises(TypeError, match=r"in memory cannot be pickled.*RedisStore\(URL\), or a server"):
            pickle.dumps(one)


def test_a_shallow_copy_of_a_limiter_in_memory_shares_its_count():
    limiter = TokenBucket(1, 2, per=YEAR)
    assert copy.copy(limiter).allow()
    assert copy.copy(instrument(limiter, "api", CollectorRegistry())).allow()
    assert not limiter.allow()


def test_an_instrumented_limiter_counts_to_the_default_registry_where_it_arrives(store):
    limiter, name = TokenBucket(1, 1, per=YEAR, store=store, name="api"), unique_name()
    arrived, its_store = sent((instrument(limiter, name), store))
    assert (arrived.allow(), limiter.allow()) == (True, False)
    its_store.close()
    labels = {"limiter": name, "method": "allow", "result": "allowed"}
    assert REGISTRY.get_sample_value("ratelimit_limiter_calls_total", labels) == 1
    with pytest.raises(TypeError, match="instrument it in the worker"):
        pickle.dumps(instrument(limiter, name, CollectorRegistry()))
