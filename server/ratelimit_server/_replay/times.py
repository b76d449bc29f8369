"""The times of logs, as Unix microseconds. One without a zone is taken for UTC."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Final

from ratelimit._base import SECOND, quoted
from ratelimit_server._replay.errors import UnreadableError

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_COMMON: Final = re.compile(r"\[?(\d\d?/\w{3}/[\d:]+)(\.\d{1,6})?\d* ?([+-][\d:]+)?\]?")
_HAS_TIME_OF_DAY: Final = re.compile(r"\d{4}-?\d\d-?\d\d[Tt ]\d\d:?\d\d")
# From 1990 to 2100. In that range, the size of a number tells seconds from milliseconds and finer units.
_FIRST_SECOND, _LAST_SECOND = 631_152_000, 4_102_444_800


def time_reader(layout: str | None) -> Callable[[str], int]:
    """`layout` is for `strptime`. Without one, only the spellings that have one meaning are read."""
    return lru_cache(maxsize=1024)(partial(_read, layout))


def _read(layout: str | None, text: str) -> int:
    text = text.strip()
    try:
        time = _microseconds(datetime.strptime(text, layout)) if layout else _usual(text)  # noqa: DTZ007
    except (ValueError, OverflowError, re.error):
        advice = f"does not fit {quoted(layout)}" if layout else "is in no known form; give --time-format"
        raise UnreadableError(f"the time {quoted(text)} {advice}" if text else "no time") from None
    if not 0 <= time < _LAST_SECOND * SECOND:
        raise UnreadableError(f"the time {quoted(text)} is not between 1970 and 2100")
    return time


def _usual(text: str) -> int:
    if match := _COMMON.fullmatch(text):
        whole, fraction, zone = match.groups()
        return _microseconds(
            datetime.strptime(f"{whole}{fraction or '.0'}{zone or 'Z'}", "%d/%b/%Y:%H:%M:%S.%f%z")
        )
    if _HAS_TIME_OF_DAY.match(iso := text.replace("/", "-")):
        return _microseconds(datetime.fromisoformat(iso.upper().removesuffix(" UTC")))
    number = float(text)
    for units in (1, 10**3, 10**6, 10**9):
        if _FIRST_SECOND <= number / units < _LAST_SECOND:
            return round(number * (SECOND / units))
    raise ValueError(text)


def _microseconds(time: datetime) -> int:
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // timedelta.resolution
