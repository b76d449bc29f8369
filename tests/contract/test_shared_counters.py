"""Limiters with one name in one store share a counter, so a group must not judge it by two rules."""

import pytest

import ratelimit
from ratelimit import KeyedFixedWindow, KeyedMulti, MemoryStore, take_all
from tests.support.backends import MODES, MODULES, redis_store
from tests.support.rules import ALGORITHMS, Rule

CURE = "named 'api' in one store.*give each its own name="


@pytest.fixture(params=["memory", "redis"])
def store(request, clock, redis_server):
    store = MemoryStore(clock=clock) if request.param == "memory" else redis_store(redis_server.url, clock)
    yield store
    store.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("other", [(1000, 86_400), (100, 3600), (50, 60)])
def test_every_kind_of_group_refuses_two_rules_on_one_counter(store, loop, mode, algorithm, other):
    library = MODULES[mode]
    for keyed, key in [(True, "key"), (False, None)]:
        one, two = (
            Rule(algorithm, *limit).build(library, keyed=keyed, store=store, name="api")
            for limit in ((100, 60), other)
        )
        multi = library.KeyedMulti if keyed else library.Multi
        for members in [(one, two), (multi(one), multi(two))]:
            for group in (multi, library.KeyedMulti):
                with pytest.raises(ValueError, match=CURE):
                    group(*members)
            for call in (library.take_all, library.check_all, library.wait_all):
                with pytest.raises(ValueError, match=CURE):
                    loop.call(call, [(member, key) for member in members])


@pytest.mark.parametrize("other", [{"window": 30 * 86_400}, {"window": "month", "timezone": "Asia/Tokyo"}])
def test_calendars_that_differ_are_two_rules_and_nothing_is_charged(store, other):
    month = KeyedFixedWindow(5, "month", store=store, name="api")
    with pytest.raises(ValueError, match=CURE):
        take_all([(month, "key"), (KeyedFixedWindow(5, **other, store=store, name="api"), "key")])
    assert month.check("key").remaining == 5


def test_with_a_name_each_both_limits_hold(store, clock):
    plan = KeyedMulti(
        KeyedFixedWindow(100, 60, store=store, name="minute"),
        KeyedFixedWindow(1000, 86_400, store=store, name="day"),
    )
    clock.advance(-clock.now() % 86_400)
    admitted = 0
    for _ in range(60):
        admitted += 50 * sum(plan.allow("key", 50) for _ in range(3))
        clock.advance(60)
    assert admitted == 1000


def test_one_name_still_serves_where_the_counters_differ_or_the_rules_agree(store):
    shared = {"store": store, "name": "api"}
    free, pro = KeyedFixedWindow(10, 60, **shared), KeyedFixedWindow(100, 3600, **shared)
    assert take_all([(free, "ann", 4), (pro, "bob")])
    assert pro.check("ann").remaining == 96, "a changed limit keeps the usage"
    assert KeyedMulti(free, ratelimit.FixedWindow(500, 60, **shared)).take("cat").remaining == 9
    assert KeyedMulti(free, ratelimit.KeyedSlidingWindow(500, 3600, **shared)).take("dan").remaining == 9
    assert KeyedMulti(free, KeyedFixedWindow(10, 60, **shared)).take("eve").remaining == 8
    assert KeyedMulti(KeyedFixedWindow(1, 60, name="api"), KeyedFixedWindow(9, 600, name="api")).take("fay")
