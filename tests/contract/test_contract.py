"""What every limiter promises: any algorithm, any store, local or remote, sync or async."""

import itertools
from datetime import timedelta

import pytest

from ratelimit import ExceedsLimitError, InvalidNError, Result, WaitTimeoutError
from tests.support.backends import MODULES, WAYS, asleep
from tests.support.polling import PATIENCE
from tests.support.rules import ALGORITHMS, BUCKETS, Rule, unique_name

DAY = 86_400


class Subject:
    """One point on the axes. It builds limiters, and moves their clock."""

    def __init__(self, request, backends):
        self.algorithm, store, route, self.mode, shape = request.param
        self.keyed = shape == "keyed"
        self.backend = backends(request, store, route)
        self.advance = self.backend.clock.advance
        self.start = self.backend.clock.now()

    def build(self, count, period, burst=None, *, algorithm=None, **options):
        rule = Rule(algorithm or self.algorithm, count, period, burst)
        return self.backend.limiter(rule, self.mode, keyed=self.keyed, **options)

    def limiter(self, *args, **options):
        """One allowance: a single limiter, or one key of a keyed one."""
        built = self.build(*args, **options)
        return built.on("user:42") if self.keyed else built


def across(*algorithms, shapes=("single", "keyed")):
    axes = itertools.product(algorithms or ALGORITHMS, WAYS, shapes)
    points = [(algorithm, *way, shape) for algorithm, way, shape in axes]
    return pytest.mark.parametrize("subject", points, ids="-".join, indirect=True)


everywhere = across()
keyed_only = across(shapes=["keyed"])


@pytest.fixture
def subject(request, backends):
    return Subject(request, backends)


def first_wait(algorithm):
    """Seconds until one unit fits, once all of 10 in 10 s went at the start of a window."""
    return {"fixed_window": 10, "sliding_window": 10, "sliding_window_counter": 11}.get(algorithm, 1)


@everywhere
def test_allow_and_take_spend_the_same_allowance_one_unit_by_default(subject):
    limiter = subject.limiter(3, 10)
    assert limiter.allow() is True
    assert limiter.take().remaining == 1
    assert limiter.allow() is True
    assert limiter.allow() is False
    assert not limiter.take()


@everywhere
def test_a_limiter_has_both_interfaces_of_its_shape(subject):
    limiter = subject.build(3, 10).limiter
    for name in "Limiter", "ResultLimiter":
        assert isinstance(limiter, getattr(MODULES[subject.mode], f"Keyed{name}" if subject.keyed else name))


@everywhere
def test_costs_of_7_3_and_1_fill_a_limit_of_10_and_results_say_how(subject):
    limiter = subject.limiter(10, 10)
    end = subject.start + 10
    aligned = end if subject.algorithm in ("fixed_window", "sliding_window_counter") else None
    on_denial = None if subject.algorithm in BUCKETS else end
    denied = Result(False, 10, 0, first_wait(subject.algorithm), on_denial)

    assert limiter.take(7) == Result(True, 10, 3, 0.0, aligned)
    assert limiter.take(n=3) == Result(True, 10, 0, 0.0, aligned)
    assert limiter.take(1) == denied
    assert limiter.check() == denied


@everywhere
def test_neither_a_check_nor_a_denial_spends(subject):
    limiter = subject.limiter(10, 10)
    unused = limiter.check(10)
    assert (unused.allowed, unused.remaining, unused.retry_after) == (True, 10, 0)
    assert limiter.allow(8)
    for result, allowed in (limiter.check(2), True), (limiter.check(5), False):
        assert (result.allowed, result.remaining) == (allowed, 2)
    denied = limiter.take(5)
    assert (denied.allowed, denied.remaining) == (False, 2)
    assert not limiter.allow(5)
    assert limiter.take(2)


@everywhere
def test_retry_after_is_enough_and_a_millisecond_less_is_not(subject):
    limiter = subject.limiter(7, 10)
    subject.advance(1.25)
    assert limiter.take(7)
    denied = limiter.take(3)
    assert denied.retry_after > 0
    subject.advance(denied.retry_after - 0.001)
    assert not limiter.take(3)
    subject.advance(0.001)
    assert limiter.take(3)


@everywhere
def test_what_remains_can_be_taken_and_one_more_cannot(subject):
    limiter = subject.limiter(100, 10)
    assert limiter.take(60)
    subject.advance(7.77)
    assert limiter.take(35)
    subject.advance(3.33)
    remaining = limiter.check().remaining
    assert remaining > 0
    assert not limiter.take(remaining + 1)
    assert limiter.take(remaining)
    assert not limiter.take()


@everywhere
def test_an_impossible_n_is_denied_with_only_the_limit_and_wait_names_the_cause(subject):
    limiter = subject.limiter(10, 10)
    assert limiter.take(4)
    for n, error in (0, InvalidNError), (-1, InvalidNError), (11, ExceedsLimitError):
        assert limiter.allow(n) is False
        assert limiter.take(n) == limiter.check(n) == Result(False, 10)
        with pytest.raises(error):
            limiter.wait(n, timeout=PATIENCE)
    assert limiter.check().remaining == 6


@across("token_bucket")
def test_an_n_beyond_64_bits_is_impossible_too(subject):
    limiter = subject.limiter(10, 10)
    assert limiter.take(10**30) == limiter.take(-(10**30)) == Result(False, 10)
    assert limiter.check().remaining == 10


@across("token_bucket")
def test_an_n_that_is_not_an_integer_is_a_type_error(subject):
    limiter = subject.limiter(10, 10)
    for verb, n in itertools.product(["allow", "take", "check", "wait"], [1.5, 0.0, "2", None]):
        with pytest.raises(TypeError):
            getattr(limiter, verb)(n)
    assert limiter.check().remaining == 10


@everywhere
def test_wait_charges_at_once_if_it_can_and_otherwise_when_the_units_fit(subject):
    limiter = subject.limiter(10, 3600)
    now = limiter.wait(10, timeout=0)
    assert (now.allowed, now.remaining) == (True, 0)

    waiter = limiter.start_wait(10)
    asleep(1)
    assert not waiter.done()
    subject.advance(limiter.check(10).retry_after)
    assert waiter.result().allowed
    assert limiter.check().remaining == 0


@everywhere
def test_a_wait_that_cannot_end_in_time_raises_at_once_and_uncharged(subject):
    limiter = subject.limiter(10, DAY)
    assert limiter.take(8)
    # Sleeping out either timeout would outlast the test's patience.
    for timeout in 600, timedelta(minutes=10):
        error = limiter.start("wait", 5, timeout=timeout).exception(PATIENCE)
        assert isinstance(error, WaitTimeoutError)
    assert limiter.check().remaining == 2


@everywhere
def test_reset_restores_the_whole_allowance(subject):
    limiter = subject.limiter(10, 10)
    assert limiter.take(10)
    subject.advance(11)
    assert limiter.take(1)
    assert limiter.reset() is None
    assert limiter.take(10)


@everywhere
def test_concurrent_callers_get_exactly_the_limit(subject):
    limiter = subject.limiter(4, 10)
    calls = [limiter.start("take") for _ in range(8)]
    results = [call.result(PATIENCE) for call in calls]
    assert sorted(result.remaining for result in results if result) == [0, 1, 2, 3]
    assert not any(result.degraded for result in results)


@everywhere
def test_a_clock_that_steps_back_grants_nothing(subject):
    limiter = subject.limiter(10, 10)
    subject.advance(100)
    assert limiter.take(10)
    subject.advance(-10)
    assert not limiter.take()
    subject.advance(10)
    assert not limiter.take()


@everywhere
def test_a_charge_made_while_the_clock_is_behind_still_counts_when_it_catches_up(subject):
    limiter = subject.limiter(10, 10)
    subject.advance(100)
    assert limiter.take(1)
    subject.advance(-50)
    taken = limiter.check().remaining
    assert taken <= 9
    assert limiter.allow(taken) == (taken > 0)
    subject.advance(50)
    assert limiter.check().remaining == 9 - taken


@keyed_only
@pytest.mark.parametrize(
    ("count", "period"), [(1, 1), (1_000_000, 1), (1, 365 * DAY), (30_000_000_000, 30 * DAY)]
)
def test_extreme_limits_count_exactly(subject, count, period):
    limiter = subject.limiter(count, period)
    assert limiter.allow(count - 1) == (count > 1)
    assert limiter.check().remaining == 1
    last = limiter.take()
    assert (last.allowed, last.limit, last.remaining) == (True, count, 0)
    assert 0 < limiter.take().retry_after <= 2 * period


@everywhere
def test_a_changed_limit_keeps_what_was_used(subject):
    name = unique_name()
    assert subject.limiter(10, 10, name=name).take(8)
    assert subject.limiter(10, 10, name=name).check().remaining == 2
    lowered = subject.limiter(5, 10, name=name).take()
    assert (lowered.allowed, lowered.limit, lowered.remaining) == (False, 5, 0)
    assert subject.limiter(20, 10, name=name).check().remaining == 12


@keyed_only
def test_a_name_can_change_to_any_other_algorithm_and_still_limits(subject):
    for other in (other for other in ALGORITHMS if other != subject.algorithm):
        name = unique_name()
        assert subject.limiter(10, 10, name=name).take(3)
        changed = subject.limiter(10, 10, name=name, algorithm=other)
        first = changed.take(6)
        assert (first.allowed, first.degraded) == (True, False)
        assert changed.check().remaining == first.remaining <= 4


@keyed_only
def test_keys_count_and_reset_apart_and_reset_all_forgets_them_all(subject):
    limiter = subject.build(10, 10)
    for used, key in enumerate("abc", 1):
        assert limiter.take(key, used)
    limiter.reset("a")
    limiter.reset("never used")
    assert [limiter.check(key).remaining for key in "abc"] == [10, 8, 7]
    assert limiter.reset_all() is None
    assert [limiter.check(key).remaining for key in "abc"] == [10, 10, 10]


@across("token_bucket", "sliding_window", shapes=["keyed"])
@pytest.mark.parametrize("mark", ["_", ":", "{", "}", "*", "}:{", "?", "[", "\\"])
def test_a_name_and_a_key_never_run_together(subject, mark):
    stem = unique_name()
    long = subject.build(10, 10, name=f"{stem}{mark}b")
    short = subject.build(10, 10, name=stem)
    lookalike = subject.build(10, 10, name=f"{stem}xb")
    holders = long.on("c"), short.on(f"b{mark}c"), lookalike.on("c")

    def remaining():
        return [holder.check().remaining for holder in holders]

    for used, holder in enumerate(holders, 1):
        assert holder.take(used)
    assert remaining() == [9, 8, 7]
    short.reset_all()
    assert remaining() == [9, 10, 7]
    assert holders[1].take(2)
    long.reset_all()
    assert remaining() == [10, 8, 7]


@across("token_bucket", "sliding_window", shapes=["keyed"])
def test_any_text_up_to_1024_bytes_is_a_key_of_its_own(subject):
    limiter = subject.build(20, 10)
    keys = ["k", "K", " k", "k\n", "\0", "*", "{}", "{k}", "%7Bk%7D", "é" * 512, "x" * 1024]
    for used, key in enumerate(keys, 1):
        assert limiter.take(key, used).remaining == 20 - used
    limiter.reset("*")
    assert limiter.check("k").remaining == 19


@across("token_bucket", shapes=["keyed"])
def test_any_other_key_is_a_value_error(subject):
    limiter = subject.build(10, 10)
    keys = ["", "x" * 1025, "é" * 513, "\ud800", None, 42, b"k"]
    for verb, key in itertools.product(["allow", "take", "check", "wait", "reset"], keys):
        with pytest.raises(ValueError, match="key"):
            getattr(limiter, verb)(key)


@across(*BUCKETS)
def test_a_bucket_holds_its_burst_and_refills_at_its_rate_up_to_it(subject):
    limiter = subject.limiter(1, 1, 100)
    assert limiter.take(100) == Result(True, 100, 0)
    subject.advance(30)
    assert limiter.check().remaining == 30
    subject.advance(1000)
    assert limiter.check().remaining == 100


@across(*BUCKETS, shapes=["keyed"])
def test_refill_does_not_drift_when_a_bucket_is_asked_often(subject):
    limiter = subject.limiter(1, 2, 4)
    assert limiter.take(4)
    allowed = []
    for half_seconds in range(1, 41):
        subject.advance(0.5)
        if limiter.allow():
            allowed.append(half_seconds / 2)
    assert allowed == list(range(2, 21, 2))


@across(*BUCKETS)
def test_a_rate_may_be_fractional(subject):
    limiter = subject.limiter(0.4, 1, 2)
    assert limiter.take(2)
    assert limiter.take().retry_after == 2.5


@across("fixed_window")
def test_a_fixed_window_turns_on_the_epoch_and_not_on_first_use(subject):
    limiter = subject.limiter(10, 60)
    subject.advance(45)
    assert limiter.take(10).reset_at == subject.start + 60
    assert limiter.take().retry_after == 15
    subject.advance(15)
    assert limiter.take() == Result(True, 10, 9, 0.0, subject.start + 120)


@across("sliding_window")
def test_the_log_waits_for_as_many_entries_to_leave_as_the_cost_needs(subject):
    limiter = subject.limiter(3, 10)
    for step in 2, 2, 1:
        assert limiter.take()
        subject.advance(step)
    assert limiter.take(1) == Result(False, 3, 0, 5.0, subject.start + 10)
    assert limiter.take(2) == Result(False, 3, 0, 7.0, subject.start + 12)
    subject.advance(4.999999)
    assert limiter.check().remaining == 0
    subject.advance(0.000001)
    assert limiter.check().remaining == 1


@across("sliding_window_counter")
def test_the_counter_weighs_the_last_window_by_the_share_still_to_run(subject):
    limiter = subject.limiter(10, 10)
    assert limiter.take(8)
    subject.advance(12.5)
    assert limiter.check() == Result(True, 10, 4, 0.0, subject.start + 20)
    assert limiter.take(5) == Result(False, 10, 4, 1.25, subject.start + 20)
    subject.advance(7.5)
    assert limiter.check().remaining == 10
