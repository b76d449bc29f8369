"""What a provider's headers say about its limits. A missing or malformed one says nothing."""

import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Final

_SECONDS: Final = re.compile(r"[0-9]+(\.[0-9]+)?")
_COUNT: Final = re.compile(r"[0-9]{1,18}")


def _unix_time(text: str) -> float | None:
    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def retry_after(headers: Mapping[str, str]) -> float:
    """In seconds, or 0. A date counts from the response's own `Date`, because the two clocks may differ."""
    text = headers.get("retry-after", "")
    if _SECONDS.fullmatch(text):
        return float(text)
    if (until := _unix_time(text)) is None:
        return 0
    return max(0, until - (_unix_time(headers.get("date", "")) or time.time()))


def count_in(headers: Mapping[str, str], name: str) -> int | None:
    return int(text) if _COUNT.fullmatch(text := headers.get(name, "")) else None
