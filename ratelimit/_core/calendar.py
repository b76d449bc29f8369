"""Days, weeks, months and years as people count them: uneven, and in some time zone."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from ratelimit._base import SECOND, BadValueError, quoted

USUAL_DAYS: Final = {"day": 1, "week": 7, "month": 30, "year": 365}


def zone_named(name: str) -> tzinfo:
    """Reads an IANA name in any letter case."""
    if not isinstance(name, str):
        raise BadValueError(f"timezone must be a name such as 'Europe/Berlin', not {name!r}")
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        if known := [zone for zone in available_timezones() if zone.lower() == name.lower()]:
            return ZoneInfo(known[0])
    raise BadValueError(f"{quoted(name)} is not a time zone; write one such as Europe/Berlin or UTC")


@dataclass(slots=True, unsafe_hash=True)
class Calendar:
    unit: str
    zone: tzinfo = UTC
    _nearby: tuple[int, int, int, int] = field(default=(0, 0, 0, 0), init=False, compare=False, repr=False)

    def boundaries(self, now: int) -> tuple[int, int, int, int]:
        """The starts of four windows in a row, of which the second holds `now`."""
        if not (nearby := self._nearby)[1] <= now < nearby[2]:
            today = datetime.fromtimestamp(now // SECOND, self.zone).date()
            # Where clocks go back over midnight, or skip a day, the date alone does not tell the window.
            starts = sorted({self._midnight(self._first_day(today, shift)) for shift in range(-3, 5)})
            past = [start for start in starts if start <= now]
            nearby = self._nearby = past[-2], past[-1], starts[len(past)], starts[len(past) + 1]
        return nearby

    def _first_day(self, today: date, shift: int) -> date:
        if self.unit == "year":
            return date(today.year + shift, 1, 1)
        if self.unit == "month":
            years, month = divmod(today.month - 1 + shift, 12)
            return date(today.year + years, month + 1, 1)
        return today + timedelta(7 * shift - today.weekday() if self.unit == "week" else shift)

    def _midnight(self, day: date) -> int:
        return int(datetime.combine(day, time(), self.zone).timestamp()) * SECOND
