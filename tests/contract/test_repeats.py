"""A request_id makes a call safe to repeat."""

import pytest

import ratelimit
from ratelimit_client import InvalidRequestError
from tests.support.backends import failing_writes, in_thread, serving, site_fixture
from tests.support.internals import backend_of
from tests.support.listeners import TAKE, Visitor
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import unique_name

site = site_fixture()

LIMITERS = {
    "api": {"algorithm": "fixed_window", "limit": "10/hour"},
    "slots": {"algorithm": "concurrency", "limit": 5},
}


@pytest.fixture
def client(site):
    return site.serve(LIMITERS)


@pytest.fixture
def once():
    return {"request_id": unique_name()}


def test_a_repeat_gets_the_first_answer_for_ten_minutes(site, client, once):
    api = client.keyed("api")
    first = api.take(site.key, 3, **once)
    api.take(site.key)
    site.clock.advance(599.999)
    assert api.take(site.key, 3, **once) == api.wait(site.key, 3, **once) == first
    assert api.check(site.key).remaining == 6
    site.clock.advance(0.001)
    assert api.take(site.key, 3, **once).remaining == 3


def test_repeats_at_the_same_moment_are_charged_once(site, client, once):
    charges = [("api", key, 3) for key in site.keys]
    racing = [in_thread(client.take_all, charges, **once) for _ in range(8)]
    (answer,) = {future.result(PATIENCE) for future in racing}
    assert answer
    assert client.inspect("api", site.key).used == 3 * site.keys.count(site.key)


def test_a_repeated_reserve_is_the_same_reservation_even_after_it_has_ended(site, client, once):
    charges = [("api", site.key, 4), ("slots", site.keys[1])]
    first, second = (client.reserve(charges, **once) for _ in range(2))
    assert (first.id, first.expires_at) == (second.id, second.expires_at)
    assert [second.settle({"api": 1}), first.cancel()] == [True, False]
    late = client.reserve(charges, **once)
    assert (late.id, late.expires_at, late.cancel()) == (first.id, site.clock.now(), False)
    assert [client.inspect(name, key).used for name, key, *_ in charges] == [1, 0]


def test_the_same_id_with_other_charges_is_an_error(site, client, once):
    charges, other = [("api", site.key), ("api", site.keys[1])], unique_name()
    assert client.take_all(charges, **once)
    for verb, changed in (
        (client.take_all, [("api", other)]),
        (client.take_all, [("api", site.key, 2), charges[1]]),
        (client.take_all, charges[:1]),
        (client.reserve, charges),
    ):
        with pytest.raises(InvalidRequestError, match="other charges"):
            verb(changed, **once)
    assert client.inspect("api", other).used == 0


def test_a_denial_is_not_remembered(site, client, once):
    api = client.keyed("api")
    api.take(site.key, 10)
    assert not client.take_all([("api", site.key), ("api", site.keys[1])], **once)
    api.reset(site.key)
    assert api.take(site.key, 2, **once).remaining == 8


def test_an_id_that_is_empty_or_too_long_is_refused(request, backends):
    backend = backends(request, "memory", "remote")
    api = backend.serve(LIMITERS).limiter("api")
    too_long = {"limiter": "api", "key": "ann", "request_id": "\xe9" * 129}
    status, problem = Visitor(backend.server.addresses).call("grpc", TAKE, too_long)
    assert (status, "at most 256 bytes" in problem) == ("INVALID_ARGUMENT", True)
    for request_id in "", too_long["request_id"]:
        with pytest.raises(ValueError, match="1 to 256 bytes"):
            api.take(request_id=request_id)


def test_memory_keeps_only_the_latest_ids(clock):
    store = ratelimit.MemoryStore(max_keys=3, clock=clock)
    with serving(store, LIMITERS) as client:
        api = client.keyed("api")
        assert [api.take("key", request_id=name).remaining for name in "abcdeea"] == [9, 8, 7, 6, 5, 5, 4]
        assert backend_of(store).occupancy()[0] == 1 + 3
        clock.advance(3600)
        eventually(lambda: backend_of(store).occupancy()[0] == 0, "the ids to be swept")


def test_another_replica_knows_the_id_and_redis_forgets_it(redis_server, stores, prefix, once):
    first, second = (serving(stores.open(redis_server.url, clock=None), LIMITERS) for _ in range(2))
    with first as one, second as other:
        assert one.keyed("api").take("key", **once) == other.keyed("api").take("key", **once)
    (receipt,) = redis_server.keys(f"{prefix}:v1:@receipt")
    assert 0 < redis_server.client.ttl(receipt) <= 600


def test_with_a_primary_away_no_slot_is_stranded_and_a_repeat_is_whole(redis_cluster, stores):
    """Whichever primary keeps the id, and whether it is the one that is away."""
    keys = redis_cluster.key_on_each_primary()
    charges = [("api", keys[0], 2), ("slots", keys[1]), ("api", keys[2], 2)]
    with serving(stores.open(redis_cluster.url), LIMITERS) as client:
        with failing_writes(redis_cluster.primaries[2]):
            for request_id in "abcd":
                degraded = client.reserve(charges, request_id=request_id)
                assert (bool(degraded), degraded.degraded, degraded.id) == (True, True, None)
            assert client.inspect("slots", keys[1]).used == 0
        eventually(lambda: not client.check_all(charges).degraded, "the primary to be asked again")
        held = [client.reserve(charges, request_id=request_id) for request_id in "abcd"]
        assert [client.inspect(name, key).used for name, key, *_ in charges] == [8, 4, 8]
        assert all(reservation.cancel() for reservation in held)
        assert [client.inspect(name, key).used for name, key, *_ in charges] == [0, 0, 0]


def test_a_limiter_without_keys_remembers_every_request_id():
    limiter = ratelimit.TokenBucket(10, 10, per=3600)
    assert [limiter.take(request_id=name).remaining for name in "abab"] == [9, 8, 9, 8]
