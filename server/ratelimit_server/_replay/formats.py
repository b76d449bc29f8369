"""The formats of access logs, and how to tell them apart."""

import csv
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any, Final, TypeAlias

from ratelimit._base import quoted
from ratelimit_server._replay.errors import ReplayError, UnreadableError
from ratelimit_server._replay.fields import HEADER, find_fields, missing_fields

Visit: TypeAlias = tuple[str, str, str, tuple[str, ...]]
"""A time, an address, a request line and the values of the wanted headers, as the log spells them."""

_COMMON: Final = re.compile(
    r"""
    [\0- ]*+                                   # A log that was truncated in use starts with NULs.
    (?:[\w.:-]++[ ])??                         # Apache's vhost_combined
    ([\w.:%\[\]-]++(?:,[ ]?[\w.:\[\]-]++)*+)[ ]
    (?:-[ ].{0,256}?|\S++[ ]\S++)[ ]           # A user's name may hold spaces.
    \[(\d[^]]{9,40}+)\][ ]
    "([^"]*+(?:"(?![ ](?:\d{3}\b|-))[^"]*+)*+)"  # Old servers do not escape quotes.
    [ ](?:\d{3}\b|-)
    """,
    re.VERBOSE | re.ASCII,
)
_QUOTED: Final = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_ESCAPE: Final = re.compile(rb'\\(?:x([0-9a-fA-F]{2})|(["\\]))')
_COMBINED_HEADERS: Final = "referer", "user-agent", "x-forwarded-for"
"""The last is in the `main` format of nginx's own configuration."""
_DELIMITERS: Final = ",;\t|"
_MOST_TITLE_LINES: Final = 20
_MOST_LINES_IN_A_ROW: Final = 50
_DEEPEST_FIELD: Final = 5


@dataclass(frozen=True)
class Wanted:
    """What to read from a log."""

    headers: Sequence[str] = ()
    request_parts: Sequence[str] = ()
    """This says which of "method" and "path" matter."""
    named: Mapping[str, str] = field(default_factory=dict)
    """The fields that the user has named, by the part that each holds."""


class Format(ABC):
    def records(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """Each record's text, after the number of its first line."""
        return enumerate(lines, 1)

    @abstractmethod
    def read(self, record: str) -> Visit | None:
        """Return None for a sound record that is no request, and raise UnreadableError for a faulty one."""


class _Common(Format):
    """The common and combined formats of Apache and nginx, with any fields after them."""

    def __init__(self, wanted: Wanted) -> None:
        self._headers = wanted.headers

    def read(self, record: str) -> Visit:
        if (match := _COMMON.match(record)) is None:
            raise UnreadableError("not in the common or combined format")
        address, time, request = match.groups()
        if "\\" in request:
            request = _unescaped(request)
        if not self._headers:
            return time, address, request, ()
        logged = dict(zip(_COMBINED_HEADERS, _QUOTED.findall(record, match.end()), strict=False))
        return time, address, request, tuple([_unescaped(logged.get(name, "")) for name in self._headers])


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    sent = _ESCAPE.sub(lambda match: match[2] or bytes([int(match[1], 16)]), text.encode())
    return sent.decode(errors="replace")


class _Fielded(Format):
    """A format whose records have named fields."""

    def __init__(self, names: Sequence[str], wanted: Wanted) -> None:
        found = find_fields(names, wanted.named, wanted.headers)
        if problem := missing_fields(found, wanted.named, names):
            raise ReplayError(problem)
        found = {**wanted.named, **found}
        request = _request_fields(found, wanted)
        self._time, self._address = self._getter(found["time"]), self._getter(found["address"])
        self._date = self._getter(found["date"]) if "date" in found else None
        self._request = [self._getter(found.get(part)) for part in request]
        self._headers = [self._getter(found.get(HEADER + name)) for name in wanted.headers]

    @abstractmethod
    def _getter(self, name: str | None) -> Callable[[Any], str]:
        """Gives the text of that field of a parsed record, or "" if it has none."""

    def _visit(self, parsed: Any) -> Visit:
        time = self._time(parsed)
        if self._date and ":" in time[:3]:
            time = f"{self._date(parsed)} {time}"
        return (
            time,
            self._address(parsed),
            " ".join([get(parsed).strip() for get in self._request]) if self._request else "",
            tuple([get(parsed) for get in self._headers]) if self._headers else (),
        )


def _request_fields(found: Mapping[str, str], wanted: Wanted) -> Sequence[str]:
    """The parts that, joined by a space, read as a request line."""
    if not wanted.request_parts:
        return ()
    apart = {"method", "path"} <= found.keys() or "path" in wanted.named
    if "request" in wanted.named or ("request" in found and not apart):
        return ("request",)
    for part in wanted.request_parts:
        if part not in found:
            raise ReplayError(f"the site's rules need each request's {part}; give --field {part}=NAME")
    return "method", "path"


_decode_json: Final = json.JSONDecoder(strict=False).raw_decode


def _json_object(line: str) -> dict[str, Any]:
    text = line.strip("\0\t\r ,")
    try:
        parsed, end = _decode_json(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise UnreadableError("not a JSON object")
    if end < len(text):
        raise UnreadableError("more follows the JSON object")
    return parsed


def _leaves(parsed: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, value in parsed.items():
        if not isinstance(value, dict):
            yield *above, name
        elif len(above) < _DEEPEST_FIELD:
            yield from _leaves(value, (*above, name))


class _JsonLines(_Fielded):
    def __init__(self, head: Sequence[str], wanted: Wanted) -> None:
        self._paths: dict[str, tuple[str, ...]] = {}
        for line in head:
            with suppress(UnreadableError):
                self._paths |= {".".join(path): path for path in _leaves(_json_object(line))}
        super().__init__(list(self._paths), wanted)

    def _getter(self, name: str | None) -> Callable[[Any], str]:
        if name is None:
            return lambda _: ""
        path = self._paths.get(name) or name.split(".")

        def get(value: Any) -> str:
            try:
                for step in path:
                    value = value[step]
            except (KeyError, TypeError):
                return ""
            if type(value) is str:
                return value
            if isinstance(value, list):  # Caddy lists the lines of a header.
                return ",".join(map(str, value))
            return "" if value is None else str(value)

        return get

    def read(self, record: str) -> Visit:
        return self._visit(_json_object(record))


class _Csv(_Fielded):
    def __init__(self, header_line: int, header: str, delimiter: str, wanted: Wanted) -> None:
        self._header_line, self._header, self._delimiter = header_line, header.strip(), delimiter
        self._names = [name.strip() for name in self._cells(header)]
        self._needed = 0
        super().__init__(self._names, wanted)

    def _getter(self, name: str | None) -> Callable[[Any], str]:
        if name is None:
            return lambda _: ""
        if name not in self._names:
            raise ReplayError(f"no column is named {quoted(name)}")
        self._needed = max(self._needed, self._names.index(name) + 1)
        return itemgetter(self._names.index(name))

    def _cells(self, record: str) -> list[str]:
        if '"' not in record:
            return record.split(self._delimiter)
        try:
            return next(csv.reader([record], delimiter=self._delimiter, skipinitialspace=True))
        except csv.Error:
            raise UnreadableError("not a row of CSV") from None

    def records(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        """A quoted cell may run over some lines. A quote that is never closed spoils only its own line."""
        held: list[tuple[int, str]] = []
        for numbered in islice(enumerate(lines, 1), self._header_line, None):
            odd = numbered[1].count('"') % 2
            if not (held or odd):
                yield numbered
            elif held and odd and self._is_row(whole := "\n".join(line for _, line in [*held, numbered])):
                yield held[0][0], whole
                held = []
            elif odd or len(held) == _MOST_LINES_IN_A_ROW:
                yield from held
                held = [numbered]
            else:
                held.append(numbered)
        yield from held

    def _is_row(self, text: str) -> bool:
        with suppress(csv.Error):
            cells = next(csv.reader([text], delimiter=self._delimiter, skipinitialspace=True, strict=True))
            return len(cells) == len(self._names)
        return False

    def read(self, record: str) -> Visit | None:
        cells = self._cells(record)
        if not self._needed <= len(cells) <= len(self._names) and (
            len(cells) < self._needed or any(cells[len(self._names) :])
        ):
            raise UnreadableError(f"{len(cells)} cells, where the header has {len(self._names)}")
        # Files that were joined repeat their header.
        if not any(cells) or record.strip() == self._header:
            return None
        return self._visit(cells)


def recognise(head: Sequence[str], wanted: Wanted) -> Format:
    """The format of a log that starts with these lines."""
    problem = None
    for number, line in enumerate(head, 1):
        if _COMMON.match(line):
            return _Common(wanted)
        with suppress(UnreadableError):
            _json_object(line)
            return _JsonLines(head, wanted)
        delimiter = max(_DELIMITERS, key=line.count)
        if number <= _MOST_TITLE_LINES and delimiter in line:
            try:
                return _Csv(number, line, delimiter, wanted)
            except (ReplayError, UnreadableError) as error:
                is_header = re.fullmatch(r"[\w\s\"'().@/,;|-]+", line) and not re.search(r"\d\d", line)
                problem = problem or (error if is_header else None)
    first = next(filter(str.strip, head), "")
    raise ReplayError(
        problem
        or f"in no known format; it starts with {quoted(first)}. The formats are the common and combined "
        "ones of Apache and nginx, JSON lines, and CSV with a header, in UTF-8, plain or gzipped"
    )
