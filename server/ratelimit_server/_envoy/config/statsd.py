"""Where statsd metrics go, and how they are named."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ratelimit._base import quoted


class Mogrifier(NamedTuple):
    """Gives the metrics that match another name, and tags. In both, `$1` is the pattern's first group."""

    pattern: re.Pattern[str]
    name: str
    tags: Mapping[str, str]


@dataclass(frozen=True)
class StatsdSettings:
    host: str
    port: int
    protocol: str
    interval: float
    datadog: bool
    tags: Mapping[str, str]
    mogrifiers: tuple[Mogrifier, ...]


def parse_tags(text: str) -> dict[str, str]:
    """A tag with an empty name or value is left out."""
    pairs = [[part.strip() for part in pair.split(":")] for pair in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"{quoted(text)} is not a list of tags; write NAME:VALUE,NAME:VALUE")
    return {name: value for name, value in pairs if name and value}


def parse_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{quoted(text)} is not a regular expression: {error}") from None
