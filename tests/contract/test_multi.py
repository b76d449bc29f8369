"""Multi and KeyedMulti: several limits, charged all together or not at all."""

import pytest

import ratelimit
from ratelimit import ExceedsLimitError, InvalidNError, MemoryStore, Result, WaitTimeoutError
from tests.support.backends import MODES, MODULES, Driver, asleep, redis_store
from tests.support.rules import ALGORITHMS, Rule


class Kit:
    """Builds members and groups of one mode, in one memory store or in one each."""

    def __init__(self, mode, shared, clock, loop):
        self.module = MODULES[mode]
        self._loop = loop if mode == "async" else None
        self._clock = clock
        self._store = MemoryStore(clock=clock) if shared else None

    def member(self, algorithm, count, period, *, keyed=False, **options):
        store = MemoryStore(clock=self._clock) if self._store is None else self._store
        rule = Rule(algorithm, count, period)
        return Driver(rule.build(self.module, keyed=keyed, store=store, **options), self._loop)

    def multi(self, *members):
        return Driver(self.module.Multi(*(member.limiter for member in members)), self._loop)

    def keyed_multi(self, *members):
        return Driver(self.module.KeyedMulti(*(member.limiter for member in members)), self._loop)


@pytest.fixture(params=[f"{mode}-{stores}" for mode in MODES for stores in ("one store", "many stores")])
def kit(request, clock, loop):
    mode, stores = request.param.split("-")
    return Kit(mode, stores == "one store", clock, loop)


def test_a_group_has_the_interfaces_of_its_members(kit):
    multi = kit.multi(kit.member("token_bucket", 1, 1)).limiter
    keyed = kit.keyed_multi(kit.member("token_bucket", 1, 1, keyed=True)).limiter
    assert isinstance(multi, kit.module.Limiter)
    assert isinstance(multi, kit.module.ResultLimiter)
    assert isinstance(keyed, kit.module.KeyedLimiter)
    assert isinstance(keyed, kit.module.KeyedResultLimiter)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("order", [1, -1], ids=["tight first", "tight last"])
def test_a_denial_by_one_member_charges_none(kit, algorithm, order):
    user, site = kit.member(algorithm, 2, 60), kit.member(algorithm, 10, 60)
    both = kit.multi(*[user, site][::order])
    assert sum(both.allow() for _ in range(50)) == 2
    assert site.check().remaining == 8


def test_a_single_member_of_a_keyed_group_is_shared_by_every_key(kit):
    user = kit.member("token_bucket", 2, 60, keyed=True)
    site = kit.member("fixed_window", 5, 60)
    both = kit.keyed_multi(user, site)
    assert [sum(both.allow(key) for _ in range(10)) for key in "abcd"] == [2, 2, 1, 0]
    assert [user.check(key).remaining for key in "abcd"] == [0, 0, 1, 2]


def test_the_tightest_member_answers_and_a_check_charges_none(kit):
    roomy, tight = kit.member("token_bucket", 10, 60), kit.member("token_bucket", 100, 60)
    assert tight.take(95)
    both = kit.multi(roomy, tight)
    assert both.check(2) == Result(True, 100, 5)
    assert both.take(2) == Result(True, 100, 3)
    assert (roomy.check().remaining, tight.check().remaining) == (8, 3)


def test_retry_after_is_that_of_the_slowest_member(kit, clock):
    group = kit.multi(*(kit.member("sliding_window", 1, period) for period in (10, 60, 30)))
    assert group.take()
    assert group.take().retry_after == 60
    clock.advance(59.999)
    assert not group.take()
    clock.advance(0.001)
    assert group.take()


def test_an_n_that_any_member_can_never_hold_is_impossible(kit):
    large, small = kit.member("token_bucket", 10, 60), kit.member("token_bucket", 3, 60)
    assert large.take(9)
    both = kit.multi(large, small)
    assert both.limiter.limit == 3
    for n, error in (0, InvalidNError), (4, ExceedsLimitError):
        assert both.take(n) == both.check(n) == Result(False, 3)
        with pytest.raises(error):
            both.wait(n)
    assert (large.check().remaining, small.check().remaining) == (1, 3)


def test_wait_holds_nothing_until_every_member_has_room(kit, clock):
    roomy, tight = kit.member("fixed_window", 10, 86_400), kit.member("token_bucket", 1, 3600)
    both = kit.multi(roomy, tight)
    assert both.wait()
    with pytest.raises(WaitTimeoutError):
        both.wait(timeout=60)
    waiter = both.start_wait()
    asleep(1)
    assert roomy.check().remaining == 9
    clock.advance(3600)
    assert waiter.result()
    assert roomy.check().remaining == 8


def test_resets_reach_every_member(kit):
    singles = [kit.member(algorithm, 1, 60) for algorithm in ALGORITHMS]
    group = kit.multi(*singles)
    assert group.take()
    group.reset()
    assert group.take()

    keyed = kit.keyed_multi(*(kit.member(algorithm, 1, 60, keyed=True) for algorithm in ALGORITHMS))
    assert all(keyed.allow(key) for key in "ab")
    keyed.reset("a")
    assert [keyed.allow(key) for key in "ab"] == [True, False]
    keyed.reset_all()
    assert all(keyed.allow(key) for key in "ab")


def test_resetting_one_key_does_not_reset_the_limit_that_all_keys_share(kit):
    site = kit.member("fixed_window", 10, 60)
    both = kit.keyed_multi(kit.member("fixed_window", 2, 60, keyed=True), site)
    assert both.take("a", 2)
    both.reset("a")
    assert site.check().remaining == 8


def test_a_group_can_be_a_member(kit):
    members = [kit.member("fixed_window", limit, 60) for limit in (5, 2, 9)]
    nested = kit.multi(kit.multi(*members[:2]), members[2])
    assert sum(nested.allow() for _ in range(5)) == 2
    assert [member.check().remaining for member in members] == [3, 0, 7]


def test_a_group_of_nothing_is_refused(kit):
    for group in kit.multi, kit.keyed_multi:
        with pytest.raises(ValueError, match=r"^ratelimit:"):
            group()


def test_a_keyed_member_of_an_unkeyed_group_is_refused(kit):
    with pytest.raises(ValueError, match=r"^ratelimit:"):
        kit.multi(kit.member("token_bucket", 1, 1, keyed=True))


@pytest.mark.parametrize("keyed", [False, True])
def test_members_that_cannot_be_charged_atomically_are_refused(keyed, redis_server):
    def member(store):
        return Rule("token_bucket", 1, 1).build(ratelimit, keyed=keyed, store=store, name="api")

    group = ratelimit.KeyedMulti if keyed else ratelimit.Multi
    on_redis = member(redis_store(redis_server.url))
    for other in member(MemoryStore()), member(redis_store(redis_server.url)), object():
        with pytest.raises(ValueError, match=r"^ratelimit:"):
            group(on_redis, other)
