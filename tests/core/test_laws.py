"""The seven laws, on generated timelines that run through all the stores side by side."""

import itertools
import math
from fractions import Fraction

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ratelimit
from ratelimit import ManualClock, MemoryStore, Result
from tests.support.backends import redis_store, sql_stores
from tests.support.internals import backend_of
from tests.support.model import MICROSECOND, Model
from tests.support.rules import ALGORITHMS, BUCKETS, START, Rule, unique_name

MILLISECOND = Fraction(1, 1000)
YEAR = 365 * 86_400
LONGEST_PERIOD_MS = 366 * 86_400_000
HORIZON = START + 120 * YEAR
"""Timelines stop here, short of the year 2255, when microseconds themselves pass 2^53."""

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
    )


def up_to(most):
    """Whole numbers from 1, of every magnitude, with both ends well tried."""
    digits = st.integers(1, len(str(most)))
    return st.one_of(
        digits.flatmap(lambda d: st.integers(10 ** (d - 1), min(most, 10**d))),
        st.integers(1, 12),
        st.integers(0, 12).map(lambda less: most - less),
    )


@st.composite
def rules(draw, algorithm, exact=True):
    """A rate too fine for 52 bits is rounded, which an `exact` rule never needs."""
    count = draw(up_to(10**12))
    period = draw(up_to(LONGEST_PERIOD_MS)) / 1000
    if algorithm not in BUCKETS:
        return Rule(algorithm, count, period)
    if count < 10**9 and draw(st.booleans()):
        parts = 100 if exact and period > 50 * 86_400 else 1000
        count = max(count, 11) / draw(st.sampled_from([10, parts]))
    refilled_in_99_years = math.floor(99 * YEAR * count / period)
    return Rule(algorithm, count, period, min(draw(up_to(10**12)), refilled_in_99_years))


# A step is described apart from its rule, so that one timeline means something at any scale.
shares = st.integers(0, 10**6).map(lambda millionths: Fraction(millionths, 10**6))
costs = st.one_of(st.sampled_from(["one", "remaining", "one too many", "all"]), shares)
forward = st.one_of(st.sampled_from(["stay", "tick", "window end", "just short"]), shares)
either_way = st.one_of(forward, shares.map(lambda share: -2 * share))
verbs = st.sampled_from(["take", "take", "take", "check"])
offsets = st.integers(0, 10**13).map(lambda microseconds: microseconds * MICROSECOND)


def timelines(moves):
    return st.lists(st.tuples(moves, verbs, costs), min_size=6, max_size=14)


@pytest.fixture(scope="module")
def others(redis_server, postgres):
    """The stores for each timeline in turn. Postgres is slow, and gets one in three."""
    redis = redis_store(redis_server.url)
    with sql_stores(postgres) as sql:
        yield itertools.cycle([[redis, *sql], [redis, sql[0]], [redis, sql[0]]])
    redis.close()


class Twins:
    """One limit in memory and in the other stores, on one clock. Every answer must be the same (law 6)."""

    def __init__(self, others, rule, offset):
        self.now = START + offset
        self.clock = ManualClock(START)
        self.clock.advance(offset)
        self.memory = MemoryStore(clock=self.clock)
        self.stores = self.memory, *next(others)
        for store in self.stores[1:]:
            backend_of(store).clock = self.clock
        self.name = unique_name()
        self.adopt(rule)

    def adopt(self, rule):
        self.model = Model(rule)
        self.limiters = [rule.build(ratelimit, store=s, name=self.name) for s in self.stores]

    def ask(self, verb, n):
        python, *rest = (getattr(limiter, verb)("key", n) for limiter in self.limiters)
        assert rest == [python] * len(rest)
        if verb == "take" and python:
            self.model.charge(self.now, n)
        return python

    def advance(self, seconds):
        seconds = round(Fraction(seconds) / MICROSECOND) * MICROSECOND
        self.clock.advance(seconds)
        self.now += seconds

    def move(self, how):
        to_end = self.model.window_end(self.now) - self.now
        named = {
            "stay": 0,
            "tick": MICROSECOND,
            "window end": to_end,
            "just short": to_end - MICROSECOND,
        }
        self.advance(named[how] if how in named else how * self.model.period)

    def cost(self, how):
        capacity, remaining = self.model.capacity, self.model.remaining(self.now)
        named = {"one": 1, "remaining": remaining, "one too many": remaining + 1, "all": capacity}
        return min(capacity, max(1, named[how] if how in named else int(how * capacity)))

    def has_recovered(self):
        return self.model.used(self.now) == 0


def expected_reset_at(model, now, result):
    if model.algorithm in ("fixed_window", "sliding_window_counter"):
        return pytest.approx(float(model.window_end(now)), rel=0, abs=2e-6)
    if model.algorithm == "sliding_window" and not result:
        return pytest.approx(float(now) + result.retry_after, rel=0, abs=1e-3)
    return None


@each_algorithm
@seeded(60)
@given(data=st.data(), offset=offsets, timeline=timelines(forward))
def test_every_answer_is_the_exact_models(others, algorithm, data, offset, timeline):
    """Laws 1, 2, 3 and 6. The model is charged by allowed takes alone."""
    twins = Twins(others, data.draw(rules(algorithm)), offset)
    model = twins.model
    for move, verb, cost in timeline:
        twins.move(move)
        now, n = twins.now, twins.cost(cost)
        fits = model.fits(now, n)
        result = twins.ask(verb, n)
        assert (result.allowed, result.limit, result.degraded) == (fits, model.capacity, False)
        assert result.remaining == model.remaining(now)
        assert result.reset_at == expected_reset_at(model, now, result)
        assert (result.retry_after == 0) == fits
        if not fits:
            wait = round(Fraction(result.retry_after) / MICROSECOND) * MICROSECOND
            assert model.fits(now + wait, n)
            assert not model.fits(now + max(0, wait - MILLISECOND), n)


@each_algorithm
@seeded(30)
@given(data=st.data(), offset=offsets, timeline=timelines(either_way))
def test_a_clock_that_steps_back_grants_nothing_and_waits_stay_true(
    others, algorithm, data, offset, timeline
):
    """Laws 5 and 2, with each denial followed to its end on the stores themselves."""
    twins = Twins(others, data.draw(rules(algorithm)), offset)
    for move, verb, cost in timeline:
        # A recovered key may be gone (law 7), and then there is no past to step back into.
        twins.move("stay" if twins.has_recovered() else move)
        n = twins.cost(cost)
        fits = twins.model.fits(twins.now, n)
        result = twins.ask(verb, n)
        assert fits or not result
        assert result.remaining <= twins.model.remaining(twins.now)
        if not result and verb == "take" and twins.now + result.retry_after < HORIZON:
            wait = Fraction(result.retry_after)
            sooner = min(wait, MILLISECOND)
            twins.advance(wait - sooner)
            assert not twins.ask("check", n)
            twins.advance(sooner)
            assert twins.ask("take", n)


@each_algorithm
@seeded(15)
@given(data=st.data(), offset=offsets, cost=costs, beyond=up_to(10**18))
def test_an_impossible_n_is_denied_with_only_the_limit(others, algorithm, data, offset, cost, beyond):
    """Law 4."""
    twins = Twins(others, data.draw(rules(algorithm)), offset)
    capacity = twins.model.capacity
    before = twins.ask("take", twins.cost(cost))
    for n in 1 - beyond, capacity + beyond:
        assert twins.ask("take", n) == twins.ask("check", n) == Result(False, capacity)
    assert twins.ask("check", 1).remaining == before.remaining


@each_algorithm
@seeded(20)
@given(data=st.data(), offset=offsets, timeline=timelines(forward))
def test_state_lasts_until_the_key_has_recovered_and_then_goes(others, algorithm, data, offset, timeline):
    """Law 7, and the half of law 1 that says a check stores nothing."""
    twins = Twins(others, data.draw(rules(algorithm)), offset)
    capacity = twins.model.capacity
    assert twins.ask("check", capacity)
    assert len(twins.memory) == 0
    for move, _, cost in timeline:
        twins.move(move)
        twins.ask("take", twins.cost(cost))

    twins.advance(twins.model.recovered_at() - MICROSECOND - twins.now)
    assert not twins.ask("check", capacity)
    assert len(twins.memory) == 1
    twins.advance(MICROSECOND)
    assert twins.ask("check", capacity)
    for _ in range(2):
        twins.advance(5)
        assert twins.ask("check", capacity)
    assert len(twins.memory) == 0


@each_algorithm
@seeded(30)
@given(data=st.data(), offset=offsets, timeline=timelines(forward))
def test_python_and_lua_agree_while_the_rule_of_a_name_changes(others, algorithm, data, offset, timeline):
    """Law 6. One rule in four is of any algorithm."""
    own = rules(algorithm, exact=False)
    changes = st.one_of(own, own, own, st.sampled_from(ALGORITHMS).flatmap(rules))
    twins = Twins(others, data.draw(own), offset)
    for step, (move, verb, cost) in enumerate(timeline):
        if step % 3 == 2:
            twins.adopt(data.draw(changes))
        twins.move(move)
        result = twins.ask(verb, twins.cost(cost))
        assert 0 <= result.remaining <= result.limit == twins.model.capacity
        assert (result.retry_after == 0) == result.allowed


@each_algorithm
@seeded(15)
@given(data=st.data(), offset=offsets, cost=costs, count=up_to(10**12))
def test_a_changed_limit_keeps_the_units_used(others, algorithm, data, offset, cost, count):
    """Law 7."""
    rule = data.draw(rules(algorithm))
    twins = Twins(others, rule, offset)
    used = twins.cost(cost)
    assert twins.ask("take", used)
    twins.adopt(Rule(algorithm, count, rule.period))
    assert twins.ask("check", 1).remaining == max(0, count - used)


@pytest.mark.parametrize("algorithm", BUCKETS)
def test_refill_does_not_drift_when_a_bucket_is_asked_every_millisecond(algorithm, clock):
    """Law 3."""
    rule = Rule(algorithm, 1, 2, 4)
    bucket = rule.build(ratelimit, keyed=False, store=MemoryStore(clock=clock))
    assert bucket.take(4)
    allowed = []
    for milliseconds in range(1, 20_001):
        clock.advance(0.001)
        if bucket.allow():
            allowed.append(milliseconds)
    assert allowed == list(range(2000, 20_001, 2000))


def test_refill_does_not_drift_when_every_take_leaves_a_fraction_behind(others):
    """Law 3. A unit takes 3/7 s, which is no whole number of microseconds."""
    twins = Twins(others, Rule("token_bucket", 7, 3, 1000), 0)
    assert twins.ask("take", 1000)
    for _ in range(300):
        twins.advance(Fraction(1, 2))
        assert twins.ask("take", 1)
    assert twins.ask("check", 1).remaining == 50
    assert twins.ask("check", 51).retry_after == pytest.approx(3 / 7, abs=1e-3)
