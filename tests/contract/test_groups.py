"""All-or-nothing groups, the same in the library and through MultiService, on every store."""

import grpc
import pytest

import ratelimit
from ratelimit import ExceedsLimitError, InvalidNError, WaitTimeoutError
from ratelimit.v1.multi_service_pb2 import MultiServiceTakeRequest
from ratelimit.v1.multi_service_pb2_grpc import MultiServiceStub
from ratelimit_client import Client, UnknownLimiterError
from tests.support.backends import MODULES, WAYS, Driver, asleep
from tests.support.network import refusing_address
from tests.support.rules import ALGORITHMS, Rule, unique_name


class Groups(Driver):
    """Has `take_all` and its kin, and makes the limiters that they take."""

    def __init__(self, backend, mode):
        self.backend, self._mode, self._remote = backend, mode, hasattr(backend, "clients")
        self._owner = backend.clients[mode] if self._remote else MODULES[mode]
        super().__init__(self._owner, backend.loop if mode == "async" else None)

    def define(self, count, period=100, algorithm="fixed_window", keyed=True):
        """Return a driver whose `ref` is what a charge names it by."""
        name = unique_name()
        driver = self.backend.limiter(Rule(algorithm, count, period), self._mode, name=name, keyed=keyed)
        driver.name, driver.ref = name, name if self._remote else driver.limiter
        return driver

    def together(self, *drivers):
        build = self._owner.keyed if self._remote else self._owner.KeyedMulti
        return Driver(build(*(driver.ref for driver in drivers)), self._loop)


@pytest.fixture(params=WAYS, ids="-".join)
def groups(request, backends):
    store, route, mode = request.param
    return Groups(backends(request, store, route), mode)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_group_is_charged_whole_or_not_at_all_and_says_who_refused(groups, algorithm):
    calls, tokens = groups.define(10, algorithm=algorithm), groups.define(100, algorithm=algorithm)
    charges = [(calls.ref, "ann"), (tokens.ref, "team", 60)]
    assert [one.remaining for one in groups.check_all(charges).results] == [10, 100]
    first = groups.take_all(charges)
    assert (first.allowed, first.retry_after, first.denied_by) == (True, 0, ())
    assert [one.remaining for one in first.results] == [9, 40]

    second = groups.take_all(charges)
    assert not second
    assert second.denied_by == (tokens.name,)
    assert second.results == (calls.check("ann"), tokens.check("team", 60))
    assert [one.remaining for one in second.results] == [9, 40]


def test_retry_after_satisfies_every_limit_and_is_tight(groups):
    short, long = groups.define(1, 10), groups.define(1, 60)
    charges = [(short.ref, "a", 1), (long.ref, "b", 1)]
    assert groups.take_all(charges)
    denied = groups.take_all(charges)
    assert (denied.retry_after, denied.denied_by) == (60, (short.name, long.name))
    groups.backend.clock.advance(59.999)
    assert not groups.take_all(charges)
    groups.backend.clock.advance(0.001)
    assert groups.take_all(charges)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_limit_named_twice_is_charged_twice(groups, algorithm):
    limit = groups.define(10, algorithm=algorithm)
    twice = [(limit.ref, "key", 3), (limit.ref, "key", 3)]
    assert groups.take_all(twice).remaining == 4
    denied = groups.take_all(twice)
    assert not denied
    assert limit.check("key").remaining == 4
    groups.backend.clock.advance(denied.retry_after)
    assert groups.take_all(twice)
    hopeless = groups.take_all([(limit.ref, "other", 6), (limit.ref, "other", 6)])
    assert (hopeless.allowed, hopeless.retry_after) == (False, 0)


def test_one_users_denied_calls_cost_the_site_nothing(groups):
    user, site = groups.define(2), groups.define(10, keyed=False)
    assert sum(groups.take_all([(user.ref, "ann"), (site.ref, None)]).allowed for _ in range(50)) == 2
    assert site.check().remaining == 8


@pytest.mark.parametrize(("n", "error"), [(0, InvalidNError), (-1, InvalidNError), (11, ExceedsLimitError)])
def test_one_impossible_cost_makes_the_group_impossible(groups, n, error):
    one, other = groups.define(10), groups.define(10)
    charges = [(one.ref, "a", 1), (other.ref, "b", n)]
    denied = groups.take_all(charges)
    assert (denied.allowed, denied.retry_after, denied.denied_by) == (False, 0, (other.name,))
    with pytest.raises(error):
        groups.wait_all(charges)
    assert one.check("a").remaining == 10


def test_wait_all_holds_nothing_while_it_waits(groups):
    free, spent = groups.define(5), groups.define(1)
    charges = [(free.ref, "a", 2), (spent.ref, "b", 1)]
    assert spent.take("b")
    with pytest.raises(WaitTimeoutError):
        groups.wait_all(charges, timeout=50)
    waiter = groups.start("wait_all", charges)
    asleep(1)
    assert free.check("a").remaining == 5
    groups.backend.clock.advance(100)
    assert [one.remaining for one in waiter.result(10).results] == [3, 0]


def test_several_limits_on_one_key_answer_as_the_tightest(groups):
    loose, tight = groups.define(10), groups.define(3, 200)
    both = groups.together(loose, tight)
    taken = both.take("key", 2)
    assert (taken.limit, taken.remaining) == (3, 1)
    assert both.take("key", 2).retry_after == 200
    assert loose.check("key").remaining == 8
    both.reset("key")
    assert (loose.check("key").remaining, tight.check("key").remaining) == (10, 3)


@pytest.mark.parametrize("size", [0, 129])
def test_a_group_has_1_to_128_charges(groups, size):
    limit = groups.define(1000)
    with pytest.raises(ValueError, match="1 to 128"):
        groups.take_all([(limit.ref, "key")] * size)
    assert groups.take_all([(limit.ref, "key")] * 128).remaining == 872


@pytest.mark.parametrize("rest", [(), ("",), ("key", 1, 1)])
def test_a_malformed_charge_is_refused_and_charges_nothing(groups, rest):
    limit = groups.define(10)
    with pytest.raises(ValueError, match="ratelimit: "):
        groups.take_all([(limit.ref, "key"), (limit.ref, *rest)])
    assert limit.check("key").remaining == 10


def test_a_local_keyed_limiter_needs_a_key():
    with pytest.raises(ValueError, match="needs a key"):
        ratelimit.take_all([(ratelimit.KeyedTokenBucket(1, 1), None)])


def test_the_server_refuses_a_bad_group_whole(request, backends):
    groups = Groups(backends(request, "memory", "remote"), "sync")
    limit = groups.define(10)
    good = {"limiter": limit.name, "key": "key"}
    with pytest.raises(UnknownLimiterError):
        groups.take_all([(limit.name, "key"), ("absent", "key")])
    with grpc.insecure_channel(groups.backend.server.address) as channel:
        take = MultiServiceStub(channel).Take
        for charges in [], [good] * 129, [good, {**good, "key": ""}]:
            with pytest.raises(grpc.RpcError) as refusal:
                take(MultiServiceTakeRequest(charges=charges), timeout=10)
            assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        assert take(MultiServiceTakeRequest(charges=[good]), timeout=10).results[0].remaining == 9
        denied = take(MultiServiceTakeRequest(charges=[{**good, "n": 10}]), timeout=10)
        assert (denied.allowed, denied.retry_after.seconds) == (False, 100)


def test_a_group_call_can_name_its_own_failure_policy():
    charges = [("a", "key"), ("b", "key")]
    with refusing_address() as address, Client(address, on_error=lambda _: None) as client:
        opened, closed = client.take_all(charges), client.take_all(charges, fail="closed")
    assert (opened.allowed, opened.degraded) == (True, True)
    assert (closed.allowed, closed.degraded, closed.retry_after) == (False, True, 1)
