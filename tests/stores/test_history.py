"""The history in Redis: shared by processes, bounded, expiring, and never counted twice."""

import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from ratelimit import EmbeddedClient, ManualClock, MemoryStore
from ratelimit_client import Client
from tests.support.backends import failing_writes, redis_store
from tests.support.internals import BLOCKING, CAPACITY, backend_of, run_sync, shared_history_module
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.server import ServerProcess

CONFIG = {"limiters": {"api": "1/hour"}}


def share(store):
    run_sync(backend_of(store).history.share(BLOCKING))


def denied(client, **options):
    return {one.key: one.denied for one in client.top(**options)}


def test_workers_and_an_idle_embedded_client_all_show_by_themselves(
    redis_server, prefix, tmp_path, monkeypatch
):
    monkeypatch.setattr(shared_history_module, "_SHARE_INTERVAL", 0.01)
    config = tmp_path / "limits.yaml"
    config.write_text(
        f"{{store: '{redis_server.url}', store_timeout: 10s, store_prefix: '{prefix}', {str(CONFIG)[1:]}"
    )
    with ServerProcess("--config", config, "--workers", "2") as server, EmbeddedClient(config) as embedded:
        for _ in range(9):
            with Client(server.address, timeout=PATIENCE) as client:
                client.keyed("api").take("ann")
        embedded.keyed("api").take("ann")
        with EmbeddedClient(config) as reader:
            eventually(lambda: denied(reader) == {"ann": 9}, "every denial to show", pause=0.05)


def test_writers_that_merge_at_once_lose_and_repeat_nothing(stores, redis_server, prefix):
    def write(store):
        api = EmbeddedClient(CONFIG, store=store).keyed("api")
        for _ in range(40):
            api.take("ann")
            share(store)

    with ThreadPoolExecutor(4) as threads:
        shared = stores.open(redis_server.url)
        list(
            threads.map(write, [shared, shared, stores.open(redis_server.url), stores.open(redis_server.url)])
        )
    assert denied(EmbeddedClient(CONFIG, store=shared)) == {"ann": 159}
    summaries, _ = keys = sorted(redis_server.keys(f"{prefix}:v1:@history"))
    assert redis_server.client.llen(summaries) < 20
    assert all(3590 < redis_server.client.ttl(key) <= 3660 for key in keys)


def test_a_flood_of_keys_leaves_a_bounded_record_that_has_the_heavy_key(stores, redis_server, prefix):
    client = EmbeddedClient(CONFIG, store=(store := stores.open(redis_server.url)))
    for second in range(12):
        keys = [f"bot:{second}:{index}" for index in range(990)] + ["heavy"] * 10
        for start in range(0, 1000, 100):
            client.check_all([("api", key, 2) for key in keys[start : start + 100]])
        share(store)
    first, *others = client.top(size=1000)
    assert (first.key, first.denied) == ("heavy", 120)
    assert 0 < first.denied_error < 12_000 / CAPACITY
    assert len(others) < 3 * CAPACITY


@pytest.mark.parametrize("n", [1, 2], ids=["granted", "denied"])
def test_new_keys_in_one_instant_do_not_pile_up_in_the_process(n):
    client = EmbeddedClient(CONFIG, store=MemoryStore(max_keys=100, clock=ManualClock()))
    api = client.keyed("api")

    def bytes_held_after(keys):
        assert {api.take(f"{key:0500}", n).allowed for key in keys} == {n == 1}
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = bytes_held_after(range(5000))
        growth = bytes_held_after(range(5000, 17_500)) - before
    finally:
        tracemalloc.stop()
    assert growth < 12_500 * 500 / 3


def test_what_an_outage_held_back_arrives_once_and_rubbish_is_skipped(stores, prefix):
    with RedisServer() as redis:
        client = EmbeddedClient(CONFIG, store=(store := stores.open(redis.url)))
        client.keyed("api").take("ann", 2)
        with failing_writes(redis):
            share(store)
        unsent = backend_of(store).history._writer.get().unsent
        lost_reply = unsent[0]
        share(store)
        unsent.append(lost_reply)
        redis.client.rpush(min(redis.keys(f"{prefix}:v1:@history")), b"\xff", b"[1]", b'{"api":[1,2,3,4]}')
        assert denied(client) == {"ann": 1}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_report_its_parents_decisions(stores, redis_server):
    client = EmbeddedClient(CONFIG, store=(store := stores.open(redis_server.url)))
    client.keyed("api").take("parent", 2)
    if (child := os.fork()) == 0:
        try:
            client.keyed("api").take("child", 2)
            share(store)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert denied(client) == {"parent": 1, "child": 1}


def test_long_keys_take_a_bounded_room_and_the_heaviest_stays_whole(redis_server, prefix):
    store, chance = redis_store(redis_server.url, prefix=prefix), random.Random(1)
    keys = ["".join(chance.choices("\x01\x02\x03é日", k=340)) for _ in range(250)]
    with EmbeddedClient({"limiters": {"api": "1/hour"}}, store=store) as client:
        for key in keys * 2 + keys[7:8] * 100:
            client.keyed("api").take(key)
        assert client.top(size=1)[0].key == keys[7]
    store.close()
    summaries = [redis_server.client.lrange(name, 0, -1) for name in redis_server.keys(f"{prefix}*summaries")]
    assert 0 < max(len(one) for minute in summaries for one in minute) < 48 * 1024
