"""Result and the errors, as callers use them."""

import copy
import pickle

import pytest

import ratelimit
from ratelimit import RateLimitError, Result

FIELDS = {
    "allowed": False,
    "limit": 10,
    "remaining": 2,
    "retry_after": 1.5,
    "reset_at": 1_800_000_010.0,
    "degraded": True,
}


def test_a_result_is_true_exactly_when_allowed():
    assert Result(True, 10, remaining=0)
    assert not Result(False, 10, remaining=9)


def test_only_allowed_and_limit_must_be_given():
    assert Result(True, 10) == Result(True, 10, 0, 0.0, None, False)


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_is_read_by_name_shown_compared_and_never_changed(field):
    result = Result(**FIELDS)
    assert getattr(result, field) == FIELDS[field]
    assert f"{field}={FIELDS[field]!r}" in repr(result)
    assert result != Result(**{**FIELDS, field: not FIELDS[field]})
    with pytest.raises(AttributeError):
        setattr(result, field, 1)
    with pytest.raises(AttributeError):
        delattr(result, field)


def test_equal_results_hash_alike():
    assert len({Result(**FIELDS), Result(**FIELDS), Result(True, 1)}) == 2


def test_a_result_is_not_a_tuple_so_that_it_can_gain_fields():
    result = Result(**FIELDS)
    assert result != tuple(FIELDS.values())
    with pytest.raises(TypeError):
        iter(result)


def test_a_result_survives_copying_and_pickling():
    result = Result(**FIELDS)
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result


@pytest.mark.parametrize(
    "name",
    [
        "ExceedsLimitError",
        "InvalidNError",
        "RateLimitExceededError",
        "ResetAllUnsupportedError",
        "StoreError",
        "WaitCancelledError",
        "WaitTimeoutError",
    ],
)
def test_every_error_is_a_rate_limit_error(name):
    assert issubclass(getattr(ratelimit, name), RateLimitError)


def test_a_wait_timeout_is_a_timeout_error():
    assert issubclass(ratelimit.WaitTimeoutError, TimeoutError)


def test_callers_can_raise_rate_limit_exceeded_themselves():
    with pytest.raises(RateLimitError, match="slow down"):
        raise ratelimit.RateLimitExceededError("slow down")
