"""Why a call was denied, and by whom, from every client."""

import pytest

import ratelimit
from ratelimit import InvalidRequestError, MemoryStore, RateLimitClient, Result, Take, UnknownLimiterError
from ratelimit_client import Client
from tests.support.backends import redis_store, site_fixture
from tests.support.network import refusing_address

site = site_fixture()

LIMITERS = {
    "one": "1/hour",
    "ten": {"limit": "10/hour", "algorithm": "sliding_window", "tiers": {"pro": "20/hour"}},
    "slots": {"algorithm": "concurrency", "limit": 1},
    "trial": {"limit": "1/hour", "shadow": True},
}


def why(result):
    return result.reason, result.denied_by


def test_each_kind_of_denial_has_its_reason(site):
    client, key = site.serve(LIMITERS), site.key
    one, ten = client.keyed("one"), client.keyed("ten")
    assert [why(one.take(key)), why(one.take(key))] == [(None, ()), ("limit", ("one",))]
    assert why(ten.take(key, 11)) == why(ten.take(key, 0)) == ("never", ("ten",))
    ten.block(key, 60)
    assert [why(ten.check(key)), why(ten.take(key, 11))] == [("blocked", ("ten",)), ("never", ("ten",))]
    assert client.reserve([("slots", key)])
    assert why(client.reserve([("slots", key)])) == ("concurrency", ("slots",))
    assert [why(client.keyed("trial").take(key)) for _ in range(2)] == [(None, ())] * 2
    assert list(map(why, client.batch([Take("one", key), Take("trial", key)]))) == [
        ("limit", ("one",)),
        (None, ()),
    ]


def test_several_limiters_name_all_that_refused_and_the_reason_of_the_last_to_open(site):
    client, key = site.serve(LIMITERS), site.key
    both = client.keyed("ten", "one")
    assert [why(both.take(key)), why(both.take(key))] == [(None, ()), ("limit", ("one",))]
    client.keyed("ten").block(key, 86_400)
    assert why(both.take(key)) == ("blocked", ("ten", "one"))
    group = client.take_all([("one", key), ("ten", key)])
    assert list(map(why, group.results)) == [("limit", ("one",)), ("blocked", ("ten",))]


def test_a_reservation_is_found_by_its_id(site):
    client, key = site.serve(LIMITERS), site.key
    held = client.reserve([("ten", key, 15), ("slots", None)], tier="pro")
    found = client.reservation(held.id)
    assert (found.limiters, found.expires_at) == (("ten", "slots"), None)
    assert found.renew(120)
    assert found.expires_at == site.clock.now() + 120
    assert [found.settle({"ten": 4}), held.cancel()] == [True, False]
    assert (client.inspect("ten", key).used, client.inspect("slots").used) == (4, 0)
    for wrong in "", "r", None, held.id[:-9] + "!":
        with pytest.raises(InvalidRequestError, match="not a reservation's id"):
            client.reservation(wrong)


def test_limiters_are_listed_and_a_misspelt_one_is_an_error(site):
    client = site.serve(LIMITERS)
    listed = {one.name: one for one in client.list_limiters()}
    assert list(listed) == list(LIMITERS)
    assert (listed["ten"].algorithm, listed["ten"].tiers) == ("sliding_window", {"pro": "20/hour"})
    assert (listed["trial"].shadow, listed["slots"].limit, listed["one"].fail) == (True, "1 at once", "open")
    with pytest.raises(UnknownLimiterError, match="no limiter is named 'tne'"):
        client.keyed("tne").take("key")


def test_both_clients_fit_one_protocol():
    assert isinstance(Client(), RateLimitClient)
    assert isinstance(ratelimit.EmbeddedClient({"limiters": LIMITERS}), RateLimitClient)


def test_the_librarys_limiters_give_reasons_and_see_blocks_on_every_path(clock):
    store = MemoryStore(clock=clock)
    api, site = (
        ratelimit.KeyedTokenBucket(5, 5, store=store, name="api"),
        ratelimit.TokenBucket(1, 1, per=3600),
    )
    both = ratelimit.KeyedMulti(api, site)
    assert [why(both.take("a")), why(both.take("a"))] == [(None, ()), ("limit", ("",))]
    api.block("a", 60)
    assert why(api.take("a")) == why(ratelimit.take_all([(api, "a")])) == ("blocked", ("api",))
    assert api.take("a").retry_after == 60
    assert [api.take("b", request_id="once").remaining for _ in range(2)] == [4, 4]
    with pytest.raises(InvalidRequestError, match="'api' has no tier 'pro'"):
        api.take("b", tier="pro")


@pytest.mark.parametrize(
    ("fail", "n", "reason"), [("closed", 1, "outage"), ("local", 6, "outage"), ("open", 1, None)]
)
def test_a_policy_that_denies_says_outage(fail, n, reason):
    with refusing_address() as address:
        store = redis_store(f"redis://{address}", timeout=0.1, on_error=lambda _: None)
        api = ratelimit.KeyedFixedWindow(10, 60, store=store, name="api", fail=fail, local_share=0.5)
        assert api.take("key", n).reason == reason
        store.close()


def test_a_result_built_by_hand_still_equals_a_real_one(clock):
    api = ratelimit.TokenBucket(1, 1, store=MemoryStore(clock=clock), name="api")
    api.take()
    assert api.take() == Result(False, 1, 0, 1.0)


def test_a_request_id_does_not_pass_from_one_unnamed_limiter_to_another():
    store = MemoryStore()
    one, other = (ratelimit.KeyedTokenBucket(1, 1, store=store) for _ in range(2))
    assert one.take("key", request_id="same")
    with pytest.raises(InvalidRequestError, match="other charges"):
        other.take("key", request_id="same")
