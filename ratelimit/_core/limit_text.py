"""Numbers, durations and limits as people write them. A mistake is a ValueError that says the fix."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from ratelimit._base import quoted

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

_UNIT_BY_ADVERB = {"hourly": "hour", "daily": "day", "weekly": "week", "monthly": "month", "yearly": "year"}
_SCALES = {"k": 3, "thousand": 3, "m": 6, "million": 6, "bn": 9, "billion": 9}

_MAX_DIGITS = 24
_MAX_LIMIT_LENGTH = 256
# A small m is left out, because it is a minute everywhere else.
_NUMBER = re.compile(
    r"(?P<digits>.*?)(?:e\+?(?P<exponent>[0-9]{1,2})| ?(?P<scale>k|thousand|(?-i:M)|million|bn|billion))?",
    re.IGNORECASE | re.ASCII,
)
_DIGITS = re.compile(r"[0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?|\.[0-9]+")
_GROUPED_DIGITS = re.compile(
    r"[1-9][0-9]{0,2}(?P<mark>[,.'\u2019 ])[0-9]{3}(?:(?P=mark)[0-9]{3})*(?:(?!(?P=mark))\.[0-9]+)?"
)
# One thousand in some countries, and one in others.
_AMBIGUOUS_DIGITS = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_DURATION = re.compile(r"(?P<multiple>[-0-9_.,]*) ?(?P<unit>[a-z]+)", re.IGNORECASE)
_BETWEEN_DURATIONS = re.compile(r"(?<=[a-z]) ?(?=[0-9])", re.IGNORECASE)
_LIMIT = re.compile(
    rf"""
    (?P<count> [-0-9_.,] (?:[0-9_.,'\u2019-]|[ ][0-9])* (?:e\+?[0-9]+|[ ]?(?:{"|".join(_SCALES)}))? ) [ ]?
    (?:
        [rqt]p(?P<initial>[smhd])  # rps, qps, tpm
      | (?:r|(?:req|request|call|token|hit|op|message|attempt|unit|time)s?|query|queries)? [ ]?
        (?: (?:/|(?:per|an?|each|every|in)[ ]) [ ]? (?P<period>.+) | (?P<adverb>{"|".join(_UNIT_BY_ADVERB)}) )
    )
    """,
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
# A comma parts two limits only after a unit, since it also groups digits.
_BETWEEN_LIMITS = re.compile(r"[;|&]| and |(?<=[a-z])(?: ?,| \+| (?=[0-9][0-9_.,]*k? ?/))", re.IGNORECASE)


@dataclass(frozen=True)
class Period:
    """A length of time that remembers its unit, since a month need not always mean 30 days."""

    multiple: Decimal
    unit: str

    @property
    def seconds(self) -> float:
        length, _ = _UNITS[self.unit]
        return float(Fraction(self.multiple) * length)


@dataclass(frozen=True)
class Rate:
    """A rate is a number of units in a period."""

    amount: Decimal
    period: Period

    @property
    def count(self) -> int | Fraction:
        exact = Fraction(self.amount)
        return int(exact) if exact.denominator == 1 else exact

    def __str__(self) -> str:
        """Write the rate in its plainest spelling."""
        if self.period.multiple == 1:
            return f"{_written(self.amount)}/{self.period.unit}"
        return f"{_written(self.amount)} per {_written(self.period.multiple)} {self.period.unit}s"


def _written(number: Decimal) -> str:
    text = f"{number:f}"
    return f"{text}0" if _AMBIGUOUS_DIGITS.fullmatch(text) else text


def parse_number(text: str, *, or_zero: bool = False) -> Decimal:
    """Read a number above 0, such as `100`, `0.5`, `1_000`, `1,000,000`, `10k` or `1e6`."""
    if len(text) > _MAX_DIGITS or not (match := _NUMBER.fullmatch(_single_spaced(text))):
        raise ValueError(f"{quoted(text)} is too long for a number; use at most {_MAX_DIGITS} characters")
    digits = match["digits"]
    if _AMBIGUOUS_DIGITS.fullmatch(digits):
        raise ValueError(
            f"{quoted(digits)} reads differently from country to country; write {digits[:-4]}{digits[-3:]} "
            f"for thousands, or {digits[:-4]}.{digits[-3:]}0 for a fraction"
        )
    if grouped := _GROUPED_DIGITS.fullmatch(digits):
        digits = digits.replace(grouped["mark"], "")
    if not _DIGITS.fullmatch(digits) or not (Decimal(digits) or or_zero):
        raise ValueError(f"{quoted(text)} is not a number above 0; write one such as 100, 1_000, 10k or 0.5")
    exponent = _SCALES[match["scale"].lower()] if match["scale"] else int(match["exponent"] or 0)
    return Decimal(digits).scaleb(exponent).normalize()


def parse_whole_number(text: str, *, or_zero: bool = False) -> int:
    """Read a whole number above 0."""
    number = parse_number(text, or_zero=or_zero)
    if number != int(number):
        raise ValueError(f"{quoted(text)} is not a whole number; write one such as {int(number) + 1}")
    return int(number)


def parse_duration(text: str) -> Period:
    """Read `250ms`, `15 minutes`, `hour` or `1h30m`, which is 90 minutes."""
    parts = [_DURATION.fullmatch(part) for part in _BETWEEN_DURATIONS.split(_single_spaced(text))]
    matches = [part for part in parts if part and (part["multiple"] or len(parts) == 1)]
    if len(matches) < len(parts):
        raise ValueError(f"{quoted(text)} is not a duration; write a number and a unit, such as 250ms or 15m")
    total, *smaller = (_period_of(match, or_zero=len(parts) > 1) for match in matches)
    for part in smaller:
        ratio = Fraction(_UNITS[total.unit][0], _UNITS[part.unit][0])
        if ratio <= 1 or total.unit in ("month", "year"):
            raise ValueError(
                f"{quoted(text)} must go from larger units to smaller, from weeks down, as 1h30m"
            )
        total = Period(total.multiple * int(ratio) + part.multiple, part.unit)
    if not total.multiple:
        raise ValueError(f"{quoted(text)} is no time at all; write a duration above 0")
    return total


def _period_of(match: re.Match[str], *, or_zero: bool) -> Period:
    if match["unit"] == "M":
        raise ValueError("'M' could be a month or a minute; write month or minute")
    unit = _UNIT_BY_SPELLING.get(match["unit"].lower())
    if unit is None:
        raise ValueError(f"{quoted(match['unit'])} is not a unit of time; use one of: {', '.join(_UNITS)}")
    return Period(parse_number(match["multiple"] or "1", or_zero=or_zero), unit)


def parse_limit(text: str, *, or_zero: bool = False) -> Rate:
    """Read `100/s`, `100 rps`, `5/15m` or `5 per 15 minutes`."""
    first, *others = parse_limits(text, or_zero=or_zero)
    if others:
        raise ValueError(
            f"{quoted(text)} is {len(others) + 1} limits, where one is expected; give each a limiter of "
            f"its own, such as `a: {first}` and `b: {others[0]}`, and take from them together as a group"
        )
    return first


def parse_limits(text: str, *, or_zero: bool = False) -> list[Rate]:
    """Read one limit or several, such as `100/day;10/hour`."""
    text = _single_spaced(text)
    if len(text) > _MAX_LIMIT_LENGTH:
        raise ValueError(
            f"{quoted(text)} is too long for a limit; use at most {_MAX_LIMIT_LENGTH} characters"
        )
    parts = [part.strip() for part in _BETWEEN_LIMITS.split(text) if part.strip()]
    return [_parse_rate(part, or_zero) for part in parts or [text]]


def _parse_rate(text: str, or_zero: bool) -> Rate:
    if (match := _LIMIT.fullmatch(text)) is None:
        raise ValueError(
            f"{quoted(text)} is not a limit; write a count and a period, such as 100/minute or 5/15m"
        )
    period = match["period"] or (match["initial"] or _UNIT_BY_ADVERB[match["adverb"].lower()]).lower()
    return Rate(parse_number(match["count"], or_zero=or_zero), parse_duration(period))


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
