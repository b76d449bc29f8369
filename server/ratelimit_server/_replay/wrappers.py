"""What Docker, Kubernetes, Compose and syslog put around the lines of a log."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Final

_DOCKER: Final = '{"log":'
_CONTAINER: Final = r"(?:\[pod/\S+\] |(?:\x1b\[[\d;]*m)?[\w.-]++ ++\| ?(?:\x1b\[0m ?)?)?"
_SYSLOG: Final = r"(?:\w{3} [ \d]\d [\d:]{8}|\d{4}-\S++) \S++ [\w./-]++(?:\[\d+\])?: "
_STAMP: Final = r"\d{4}-\d\d-\d\dT[\w:.+-]++ (?:std(?:out|err) (?:F|(P)) )?"
_PREFIXES: Final = re.compile(f"{_CONTAINER}(?:{_SYSLOG}|{_STAMP})?"), re.compile(_CONTAINER)
"""The second is for a format that itself starts with a time."""


def _inside(pattern: re.Pattern[str], line: str) -> tuple[str, bool]:
    """Return the text, and whether the next line continues it."""
    if line.startswith(_DOCKER):
        with suppress(ValueError, RecursionError):
            if isinstance(text := json.loads(line)["log"], str):
                return text.rstrip("\r\n"), not text.endswith("\n")
    prefix = pattern.match(line)
    return (line[prefix.end() :], any(prefix.groups())) if prefix else (line, False)


def prefixes_of(lines: Sequence[str]) -> list[re.Pattern[str]]:
    """Return each way of unwrapping that changes most of the lines."""
    half = sum(map(bool, lines)) / 2
    return [one for one in _PREFIXES if sum(_inside(one, line)[0] != line for line in lines) > half]


def unwrapped(prefix: re.Pattern[str], lines: Iterable[str], longest: int) -> Iterator[str]:
    """Runtimes split a long line. Its first parts become empty lines, so that lines keep their numbers."""
    start = ""
    for line in lines:
        text, continues = _inside(prefix, line)
        whole = (start + text)[:longest]
        start = whole if continues else ""
        yield "" if continues else whole
    yield start
