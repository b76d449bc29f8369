"""Refunds anywhere in a long sliding log: exact, and at a cost that does not follow the log's length."""

import random
from fractions import Fraction

import pytest

from ratelimit import ManualClock, MemoryStore
from tests.support.backends import redis_store
from tests.support.internals import (
    BLOCKING,
    LATEST,
    LOOK,
    REFUND,
    TAKE,
    Charge,
    Group,
    Limit,
    backend_of,
    build_rule,
    run_sync,
    step,
)
from tests.support.redis import RedisServer
from tests.support.rules import START, unique_name

TICK = Fraction(1, 1_000_000)


class Log:
    """One key of a sliding log in a store, beside a plain table of what each moment still counts."""

    def __init__(self, store, clock, capacity, period):
        self.store, self.clock, self.capacity, self.period = store, clock, capacity, period
        self.limit = Limit(unique_name(), build_rule("sliding_window", capacity, period * TICK))
        self.now, self.units = START * 1_000_000, {}

    def ask(self, n, mode, at=LATEST):
        (outcome,) = run_sync(
            backend_of(self.store).decide(BLOCKING, [Group([Charge(self.limit, "k", n, mode, at=at)])])
        )
        assert outcome.error is None
        allowed, _, left, wait, *_ = outcome.verdicts[0]
        return allowed, left, wait

    def advance(self, ticks):
        self.clock.advance(ticks * TICK)
        self.now += ticks
        self.units = {at: n for at, n in self.units.items() if at > self.now - self.period}

    def take(self, n):
        if self.ask(n, TAKE)[0]:
            self.units[self.now] = self.units.get(self.now, 0) + n

    def refund(self, n, at):
        self.ask(n, REFUND, at)
        for time in reversed(self.units) if at == LATEST else [at]:
            part = min(n, self.units[time])
            self.units[time], n = self.units[time] - part, n - part

    def expected(self, n):
        left = free = self.capacity - sum(self.units.values())
        for at, units in self.units.items():
            if n > left and (free := free + units) >= n:
                return False, left, at + self.period - self.now
        return True, left, 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_refunds_anywhere_in_a_long_log_return_to_their_own_moment(redis_server, kind, seed):
    clock, dice = ManualClock(START), random.Random(seed)
    store = MemoryStore(clock=clock) if kind == "memory" else redis_store(redis_server.url, clock)
    log = Log(store, clock, capacity=5000, period=600)
    for _ in range(1200):
        log.advance(dice.choice([0, 1, 1, 2, 3]) if dice.random() < 0.995 else 200)
        log.take(dice.randint(1, 9))
        if (throw := dice.random()) < 0.4:
            log.refund(dice.randint(1, 9), dice.choice(list(log.units)))
        elif throw < 0.41:
            log.refund(dice.randint(1, 400), LATEST)
        n = dice.randint(log.capacity - sum(log.units.values()), log.capacity)
        assert log.ask(n, LOOK) == log.expected(n)
    store.close()


def test_a_refund_runs_few_commands_in_redis_wherever_it_falls():
    with RedisServer() as redis:
        clock = ManualClock(START)
        log = Log(redis_store(redis.url, clock), clock, capacity=10**6, period=60_000_000)
        for _ in range(4000):
            clock.advance(TICK)
            log.ask(2, TAKE)
        for place in (1, 30, 50, 2047, 3900, 3999, 4000):
            redis.client.config_resetstat()
            log.ask(1, REFUND, log.now + place)
            stats = redis.client.info("commandstats")
            assert sum(one["calls"] for one in stats.values()) < 200
            assert not {"cmdstat_lrange", "cmdstat_rpush"} & stats.keys()
        assert log.ask(1, LOOK) == (True, 10**6 - 8000 + 7, 0)
        log.store.close()


def test_a_refund_changes_few_bytes_in_memory_wherever_it_falls():
    rule, log = build_rule("sliding_window", 10**6, 60), None
    for now in range(1, 20_001):
        _, log = step(rule, log, now, 2, TAKE, LATEST)
    for at in (1, 50, 16_384, 19_999):
        before = bytes(log)
        step(rule, log, 20_000, 1, REFUND, at)
        assert 0 < sum(old != new for old, new in zip(before, log, strict=True)) < 50
