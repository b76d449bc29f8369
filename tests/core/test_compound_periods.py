"""Periods of several units, such as `1h30m`."""

import pytest

from ratelimit._core import parse_duration, parse_limit


@pytest.mark.parametrize(
    ("period", "seconds"),
    [("1h30m", 5400), ("1 hour 30 minutes", 5400), ("1h0m0s", 3600), ("1w1d", 691_200), ("1s500ms", 1.5)],
)
def test_the_parts_add_up_and_the_limit_reads_back(period, seconds):
    rate = parse_limit(f"100/{period}")
    assert rate.period.seconds == parse_duration(period).seconds == seconds
    assert parse_limit(str(rate)) == rate


@pytest.mark.parametrize("period", ["30m1h", "1h1h", "1h30", "h30m", "0h0m", "1mo1d", "1h30M", "1h-30m"])
def test_an_unclear_sum_is_refused(period):
    with pytest.raises(ValueError, match=r"write|smaller"):
        parse_limit(f"100/{period}")
