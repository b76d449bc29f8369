"""Redis fails, moves and comes back under load, and the limit holds wherever Redis kept its data."""

import pytest

import ratelimit
from ratelimit import Result
from tests.support.backends import MODES
from tests.support.cluster import Cluster
from tests.support.polling import eventually
from tests.support.proxy import Proxy
from tests.support.redis import RedisServer
from tests.support.sentinel import SentinelGroup
from tests.support.stores import Load, exact_again

each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(scope="module")
def cluster():
    """Each test leaves it with three working primaries."""
    with Cluster(replicas=2) as cluster:
        yield cluster


def another_primary(cluster, key):
    return next(node for node in cluster.primaries if node is not cluster.owner(key))


def test_a_script_flush_degrades_nothing(stores):
    with RedisServer() as server, Load(stores, server.url) as load:
        for _ in range(3):
            server.client.script_flush()
            load.await_exact_answers()
        with load.paused():
            load.assert_within_the_limit()
    assert stores.errors == []


def test_a_script_flush_on_every_primary_degrades_nothing(stores, cluster):
    with Load(stores, cluster.url, cluster.key_on_each_primary()) as load:
        for node in cluster.primaries:
            node.client.script_flush()
        load.await_exact_answers()
    load.assert_within_the_limit()
    assert load.degraded() == 0


def test_a_restart_that_keeps_the_data_keeps_the_limit(stores, tmp_path):
    with RedisServer("--dir", str(tmp_path), "--appendonly", "yes", "--appendfsync", "always") as server:
        with Load(stores, server.url) as load:
            server.stop()
            load.await_degraded_answers()
            server.start()
            load.await_exact_answers()
        load.assert_within_the_limit()


def test_a_restart_that_loses_the_data_starts_a_full_and_exact_limit(stores):
    with RedisServer() as server:
        with Load(stores, server.url) as load:
            with load.paused():
                server.stop()
                load.forget()
            load.await_degraded_answers()
            server.start()
            load.await_exact_answers()
        load.assert_within_the_limit()


def test_a_silent_redis_gets_the_policy_and_is_used_again_when_it_speaks(stores):
    with RedisServer() as server:
        with Load(stores, server.url, timeout=0.1) as load:
            with server.frozen():
                load.await_degraded_answers()
            load.await_exact_answers()
        load.assert_within_the_limit()


@each_mode
@pytest.mark.parametrize("hang_up", [True, False], ids=["closed", "silent"])
def test_a_take_whose_reply_is_lost_is_charged_once(stores, redis_server, mode, hang_up):
    with Proxy(redis_server) as proxy:
        limiter = stores.limiter(stores.open(proxy.url, timeout=0.25), mode)
        exact_again(limiter, "key")
        proxy.lose_next_reply(hang_up=hang_up)
        assert limiter.take("key") == Result(True, 10, degraded=True)
        assert exact_again(limiter, "key") == Result(True, 10, 9)


def test_replies_lost_under_load_are_never_charged_twice(stores, redis_server):
    with Proxy(redis_server) as proxy:
        with Load(stores, proxy.url) as load:
            for _ in range(5):
                proxy.lose_next_reply(hang_up=True)
                load.await_exact_answers()
        assert load.degraded() > 0
        load.assert_within_the_limit()


def test_a_primary_demoted_with_its_sockets_open_is_left_for_the_new_one(stores):
    with SentinelGroup() as pair, Proxy(pair.primary) as name:
        pair.sentinel.stop()
        with Load(stores, name.url) as load:
            pair.primary.client.execute_command("FAILOVER")
            eventually(pair.replica.is_primary, "the replica to take over")
            name.target = pair.replica
            load.await_exact_answers()
        load.assert_within_the_limit()


def test_sentinel_replaces_a_dead_primary(stores):
    with SentinelGroup(down_after=0.5) as group:
        group.await_failover_readiness()
        with Load(stores, group.url) as load:
            with load.paused():
                group.replica.await_copy_of(group.primary)
                group.primary.stop()
            load.await_degraded_answers()
            group.await_failover()
            load.await_exact_answers()
        load.assert_within_the_limit()


def test_a_primary_that_sentinel_has_replaced_is_left_though_it_still_answers(stores):
    with SentinelGroup() as group:
        group.await_failover_readiness()
        limiters = [stores.limiter(stores.open(group.url), mode) for mode in MODES]
        assert [limiter.take("key").remaining for limiter in limiters] == [9, 8]
        group.replica.await_copy_of(group.primary)
        group.sentinel.client.execute_command("SENTINEL", "FAILOVER", "limits")
        group.await_failover()
        stores.limiter(stores.open(group.replica.url), "sync").take("key", 5)

        def all_have_moved():
            return [limiter.check("key").remaining for limiter in limiters] == [3, 3]

        eventually(all_have_moved, "the stores to follow the Sentinel", pause=0.02)


def test_the_loss_of_every_sentinel_is_no_outage(stores):
    with SentinelGroup() as group:
        with Load(stores, group.url) as load:
            group.sentinel.stop()
            load.await_exact_answers()
        load.assert_within_the_limit()
        assert load.degraded() == 0


def test_a_planned_cluster_failover_loses_nothing(stores, cluster):
    with Load(stores, cluster.url, cluster.key_on_each_primary(), timeout=0.25) as load:
        cluster.fail_over(cluster.primaries[0])
        load.await_exact_answers()
    load.assert_within_the_limit()


def test_a_dead_primary_degrades_only_its_keys_until_its_replica_takes_over(stores, cluster):
    primary = cluster.primaries[1]
    first, orphan, last = keys = cluster.key_on_each_primary()
    with Load(stores, cluster.url, keys) as load:
        with load.paused():
            cluster.replica_of[primary].await_copy_of(primary)
            primary.stop()
        load.await_degraded_answers(orphan)
        cluster.fail_over(primary, "TAKEOVER")
        load.await_exact_answers()
    load.assert_within_the_limit()
    assert load.degraded(first, last) == 0


@each_mode
def test_a_silent_primary_has_a_breaker_of_its_own(stores, cluster, mode):
    limiter = stores.limiter(stores.open(cluster.url, timeout=0.25), mode)
    silent, *others = keys = cluster.key_on_each_primary()
    assert [exact_again(limiter, key).remaining for key in keys] == [10] * 3
    node = cluster.owner(silent)
    before = node.client.info("stats")["total_connections_received"]
    with node.frozen():
        for taken in range(1, 11):
            assert all(limiter.check(silent).degraded for _ in range(10))
            assert [limiter.take(key) for key in others] == [Result(True, 10, 10 - taken)] * 2
    assert exact_again(limiter, silent).remaining == 10
    # A call that waits out the timeout loses its connection, so each of the 100 would have opened one.
    assert node.client.info("stats")["total_connections_received"] - before < 90


@each_mode
def test_a_store_that_starts_while_its_first_address_is_silent_finds_the_others(stores, cluster, mode):
    limiter = stores.limiter(stores.open(cluster.url, timeout=0.1), mode)
    silent = next(node for node in cluster.nodes if cluster.addresses.startswith(node.address))
    with silent.frozen():
        assert exact_again(limiter, cluster.key_on(cluster.primaries[2])).remaining == 10


def test_a_slot_that_moves_under_load_degrades_nothing(stores, cluster):
    key = cluster.key_on(cluster.primaries[0])
    with Load(stores, cluster.url, [key]) as load:
        with cluster.migrating(key, another_primary(cluster, key)) as move:
            load.await_exact_answers()
            move()
            load.await_exact_answers()
        load.await_exact_answers()
    load.assert_within_the_limit()
    assert stores.errors == []


@each_mode
def test_counters_on_both_sides_of_a_migration_stay_exact(stores, cluster, mode):
    store = stores.open(cluster.url)
    limiters = [stores.limiter(store, mode, name=name) for name in ("one", "two", "new")]
    key = cluster.key_on(cluster.primaries[2])
    assert all(limiter.take(key, 4) for limiter in limiters[:2])
    with cluster.migrating(key, another_primary(cluster, key)) as move:
        move(1)
        # Started together, async calls share a script call, whose keys are now on two nodes.
        calls = stores.loop.call(lambda: [limiter.start("take", key) for limiter in limiters])
        assert [call.result() for call in calls] == [Result(True, 10, left) for left in (5, 5, 9)]
        limiters[0].reset(key)
    assert [limiter.check(key).remaining for limiter in limiters] == [10, 5, 9]
    assert stores.errors == []


def test_a_group_split_by_a_migration_is_never_half_charged(stores, cluster):
    store = stores.open(cluster.url, timeout=0.25)
    limiters = [stores.limiter(store, "sync", name=name, fail="closed").limiter for name in ("one", "two")]
    both = ratelimit.KeyedMulti(*limiters)
    key = cluster.key_on(cluster.primaries[2])
    assert both.take(key, 4)
    with cluster.migrating(key, another_primary(cluster, key)) as move:
        move(1)
        left = 5 if both.take(key) else 6
    assert [exact_again(limiter, key).remaining for limiter in limiters] == [left, left]
