"""All-or-nothing groups on Cluster: atomic on one key, and never over a limit across slots."""

import asyncio

import pytest

import ratelimit
import ratelimit.aio
from ratelimit import Result
from tests.support.backends import MODES, MODULES, in_thread
from tests.support.internals import backend_of
from tests.support.polling import PATIENCE
from tests.support.rules import ALGORITHMS, Rule

each_mode = pytest.mark.parametrize("mode", MODES)
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


class Replica:
    """One store on the cluster, with limits of 10 a minute called "user" and "site"."""

    def __init__(self, stores, cluster, mode, algorithm="token_bucket"):
        self.store = stores.open(cluster.url)
        self.user, self.site = (
            stores.limiter(self.store, mode, Rule(algorithm, 10, 60), name) for name in ("user", "site")
        )
        self._take_all = MODULES[mode].take_all
        self._spawn = stores.loop.submit if mode == "async" else in_thread

    def start(self, user_key, site_key, n=1):
        charges = [(self.user.limiter, user_key, n), (self.site.limiter, site_key, n)]
        return self._spawn(self._take_all, charges)

    def take(self, user_key, site_key, n=1):
        return self.start(user_key, site_key, n).result(PATIENCE)

    def between_round_trips(self, *events):
        """Run the first of `events` after this store's next round trip, the second after the next."""
        events, run_scripts = list(events), backend_of(self.store)._run_scripts

        async def interleaved(*arguments, **options):
            outcomes = await run_scripts(*arguments, **options)
            if events:
                events.pop(0)()
            return outcomes

        backend_of(self.store)._run_scripts = interleaved


@pytest.fixture
def keys(redis_cluster):
    """Two keys on different primaries."""
    return redis_cluster.key_on_each_primary()[:2]


@each_mode
def test_charges_on_one_key_are_one_script_call(stores, redis_cluster, mode):
    replica = Replica(stores, redis_cluster, mode)
    assert replica.site.take("{a}:b", 4)
    before = sum(node.script_calls() for node in redis_cluster.primaries)
    assert [bool(replica.take("{a}:b", "{a}:b", n)) for n in (7, 6)] == [False, True]
    assert sum(node.script_calls() for node in redis_cluster.primaries) - before == 2
    assert [limiter.check("{a}:b").remaining for limiter in (replica.user, replica.site)] == [4, 0]


@each_mode
def test_a_group_across_slots_charges_all_or_says_which_limit_refused(stores, redis_cluster, keys, mode):
    replica = Replica(stores, redis_cluster, mode)
    assert replica.site.take(keys[1], 5)
    assert replica.take(*keys, 3).results == (Result(True, 10, 7), Result(True, 10, 2))
    denied = replica.take(*keys, 3)
    assert (denied.allowed, denied.denied_by, denied.retry_after) == (False, ("site",), 6)
    assert denied.results == (Result(True, 10, 7), Result(False, 10, 2, retry_after=6))
    assert replica.user.check(keys[0]).remaining == 7


def test_a_limit_named_twice_across_slots_is_charged_twice(stores, redis_cluster, keys):
    user = Replica(stores, redis_cluster, "sync").user.limiter
    first, second = keys
    assert not ratelimit.take_all([(user, first, 6), (user, second, 1), (user, first, 6)])
    assert ratelimit.take_all([(user, first, 4), (user, second, 1), (user, first, 4)])
    assert [user.check(key).remaining for key in keys] == [2, 9]


@each_mode
@each_algorithm
def test_a_group_that_loses_a_race_gives_back_what_it_took(stores, redis_cluster, keys, algorithm, mode):
    replica, rival = (Replica(stores, redis_cluster, way, algorithm) for way in (mode, "sync"))
    assert rival.user.take(keys[0], 2)
    meanwhile = []
    replica.between_round_trips(
        lambda: rival.site.take(keys[1], 9),
        lambda: meanwhile.append(rival.user.check(keys[0]).remaining),
    )
    lost = replica.take(*keys, 3)
    assert meanwhile == [5]
    assert (lost.allowed, lost.degraded, lost.denied_by) == (False, False, ("site",))
    assert [result.remaining for result in lost.results] == [8, 1]
    assert [rival.user.check(keys[0]).remaining, rival.site.check(keys[1]).remaining] == [8, 1]


@each_algorithm
def test_a_late_give_back_adds_nothing_to_a_limit_that_has_recovered(
    stores, redis_cluster, keys, clock, algorithm
):
    replica, rival = (Replica(stores, redis_cluster, "sync", algorithm) for _ in range(2))

    def recover_and_use_up():
        clock.advance(120)
        assert rival.user.take(keys[0], 10)

    replica.between_round_trips(lambda: rival.site.take(keys[1], 10), recover_and_use_up)
    assert not replica.take(*keys, 3)
    assert rival.user.check(keys[0]).remaining == 0


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_caller_who_gives_up_still_gives_back(stores, redis_cluster, keys, earlier_calls):
    replica, rival = (Replica(stores, redis_cluster, mode) for mode in ("async", "sync"))
    for _ in range(earlier_calls):
        replica.user.check(keys[0])

    async def take_and_be_cancelled():
        charges = [(replica.user.limiter, keys[0], 3), (replica.site.limiter, keys[1], 3)]
        call = asyncio.ensure_future(ratelimit.aio.take_all(charges))
        replica.between_round_trips(lambda: rival.site.take(keys[1], 10), call.cancel)
        await asyncio.wait([call])
        return call.cancelled()

    assert stores.loop.call(take_and_be_cancelled)
    assert replica.user.check(keys[0]).remaining == 10


@each_algorithm
def test_racing_groups_never_pass_a_limit_and_only_the_admitted_stay_charged(
    stores, redis_cluster, algorithm
):
    replicas = [Replica(stores, redis_cluster, mode, algorithm) for mode in MODES * 2]
    users, sites = [f"user:{index}" for index in range(3)], [f"site:{index}" for index in range(2)]
    pairs = [(user, site) for user in users for site in sites] * 3
    calls = [(pair, replica.start(*pair)) for pair in pairs for replica in replicas]
    admitted = [pair for pair, call in calls if call.result(PATIENCE)]
    assert admitted
    assert stores.errors == []
    for limiter, names in (replicas[0].user, users), (replicas[0].site, sites):
        for key in names:
            assert sum(key in pair for pair in admitted) == 10 - limiter.check(key).remaining
