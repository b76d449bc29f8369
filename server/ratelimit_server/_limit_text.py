"""Numbers, durations and limits as people write them. A mistake is a ValueError that says the fix."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from ratelimit._text import quoted

SHORTEST_TIME = 0.001

_DAY = 86_400
_UNITS: dict[str, tuple[Fraction | int, tuple[str, ...]]] = {
    "millisecond": (Fraction(1, 1000), ("ms", "msec", "msecs")),
    "second": (1, ("s", "sec", "secs")),
    "minute": (60, ("m", "min", "mins")),
    "hour": (3600, ("h", "hr", "hrs")),
    "day": (_DAY, ("d",)),
    "week": (7 * _DAY, ("w", "wk", "wks")),
    "month": (30 * _DAY, ("mo", "mos")),
    "year": (365 * _DAY, ("y", "yr", "yrs")),
}
_UNIT_BY_SPELLING = {
    spelling: unit for unit, (_, short) in _UNITS.items() for spelling in (unit, f"{unit}s", *short)
}

_MAX_DIGITS = 24
_NUMBER = re.compile(r"[0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?|\.[0-9]+")
# One thousand in some countries, and one in others.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_DURATION = re.compile(r"(?P<multiple>[-0-9_.,]*) ?(?P<unit>[a-z]+)", re.IGNORECASE)
_LIMIT = re.compile(
    r"(?P<count>[-0-9_.,]+) ?(?:r|reqs?|requests?|calls?|tokens?)? ?(?:/|per ) ?(?P<period>.+)", re.IGNORECASE
)


@dataclass(frozen=True)
class Duration:
    """A length of time that remembers its unit, since a month need not always mean 30 days."""

    multiple: Decimal
    unit: str

    @property
    def seconds(self) -> float:
        length, _ = _UNITS[self.unit]
        return float(Fraction(self.multiple) * length)


@dataclass(frozen=True)
class Rate:
    """So many units in a period."""

    amount: Decimal
    period: Duration

    @property
    def count(self) -> int | Fraction:
        exact = Fraction(self.amount)
        return int(exact) if exact.denominator == 1 else exact

    def __str__(self) -> str:
        if self.period.multiple == 1:
            return f"{self.amount:f}/{self.period.unit}"
        return f"{self.amount:f} per {self.period.multiple:f} {self.period.unit}s"


def parse_number(text: str) -> Decimal:
    """Read a number above 0, such as `100`, `1_000` or `0.5`."""
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        raise ValueError(
            f"{quoted(text)} reads differently from country to country; write {text[:-4]}{text[-3:]} "
            f"for thousands, or {text[:-4]}.{text[-3:]}0 for a fraction"
        )
    if len(text) > _MAX_DIGITS:
        raise ValueError(f"{quoted(text)} is too long for a number; use at most {_MAX_DIGITS} characters")
    if not _NUMBER.fullmatch(text) or not Decimal(text):
        raise ValueError(f"{quoted(text)} is not a number above 0; write one such as 100, 1_000 or 0.5")
    return Decimal(text).normalize()


def parse_whole_number(text: str) -> int:
    """Read a whole number above 0."""
    number = parse_number(text)
    if number != int(number):
        raise ValueError(f"{quoted(text)} is not a whole number; write one such as {int(number) + 1}")
    return int(number)


def parse_duration(text: str) -> Duration:
    """Read `250ms`, `15 minutes` or `hour`."""
    match = _DURATION.fullmatch(_single_spaced(text))
    if match is None:
        raise ValueError(f"{quoted(text)} is not a duration; write a number and a unit, such as 250ms or 15m")
    if match["unit"] == "M":
        raise ValueError("'M' could be a month or a minute; write month or minute")
    unit = _UNIT_BY_SPELLING.get(match["unit"].lower())
    if unit is None:
        raise ValueError(f"{quoted(match['unit'])} is not a unit of time; use one of: {', '.join(_UNITS)}")
    return Duration(parse_number(match["multiple"] or "1"), unit)


def parse_limit(text: str) -> Rate:
    """Read `100/s`, `5/15m` or `5 per 15 minutes`."""
    match = _LIMIT.fullmatch(_single_spaced(text))
    if match is None:
        raise ValueError(
            f"{quoted(text)} is not a limit; write a count and a period, such as 100/minute or 5/15m"
        )
    return Rate(parse_number(match["count"]), parse_duration(match["period"]))


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
