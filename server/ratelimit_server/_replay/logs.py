"""Reads logs as one stream of requests in order of time, in bounded memory."""

import gzip
import heapq
import io
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Final, TypeAlias

from ratelimit._engine import NamedCost
from ratelimit_server._replay.errors import ReplayError, UnreadableError
from ratelimit_server._replay.formats import Wanted, recognise
from ratelimit_server._replay.report import SkippedLine
from ratelimit_server._replay.times import time_reader
from ratelimit_server._replay.trial import Trial

Entry: TypeAlias = tuple[int, Sequence[NamedCost]]
"""A request's time, and what it is charged."""

STANDARD_INPUT: Final = "-"
HELD_BACK: Final = 50_000
"""Requests wait until so many more have been read, in case one of those is earlier."""

_LONGEST_LINE: Final = 1 << 18
"""A line is cut after so many characters."""
_BATCH: Final = 1000
_SHOWN_LINES, _SHOWN_CHARACTERS = 5, 100

time_of: Final = itemgetter(0)


class Logs:
    def __init__(
        self, trial: Trial, named: dict[str, str], time_format: str | None, on_read: Callable[[int], None]
    ) -> None:
        self._wanted = Wanted(trial.headers, trial.request_parts, named)
        self._costs, self._time, self._on_read = trial.costs, time_reader(time_format), on_read
        self.skipped = 0
        self.first_skipped: list[SkippedLine] = []

    def in_order(self, paths: Sequence[str]) -> Iterator[list[Entry]]:
        """Yield sorted batches. One starts before the last has ended only if a log is far out of order."""
        held: list[Entry] = []
        # Logs take turns by the batch, so each further log can be that far ahead of the others.
        kept = HELD_BACK + _BATCH * (len(paths) - 1)
        for batch in heapq.merge(*map(self._batches, paths), key=lambda batch: min(map(time_of, batch))):
            held += batch
            if len(held) >= kept * 3 // 2:
                held.sort(key=time_of)
                yield held[:-kept]
                del held[:-kept]
        if held:
            yield sorted(held, key=time_of)

    def _batches(self, path: str) -> Iterator[list[Entry]]:
        name = "standard input" if path == STANDARD_INPUT else path
        try:
            with ExitStack() as stack:
                file: Any = (
                    sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(Path(path).open("rb"))
                )
                plain = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file
                text = io.TextIOWrapper(plain, "utf-8-sig", "replace", newline="\n")
                stack.callback(text.detach)
                done = 0
                for batch in self._read(name, _lines(text)):
                    position = file.tell() if file.seekable() else done + len(batch)
                    self._on_read(position - done)
                    done = position
                    yield batch
        except (OSError, EOFError, zlib.error, ReplayError) as error:
            raise ReplayError(f"{name}: {getattr(error, 'strerror', None) or error}") from None

    def _read(self, name: str, lines: Iterator[str]) -> Iterator[list[Entry]]:
        head: list[str] = []
        while not any(map(str.strip, head[-_BATCH:])):
            if not (more := list(islice(lines, _BATCH))):
                return
            head += more
        log_format = recognise(head, self._wanted)
        read, time, costs = log_format.read, self._time, self._costs
        batch: list[Entry] = []
        first_fault = None
        for number, record in log_format.records(chain(head, lines)):
            if len(batch) == _BATCH and record:
                yield batch
                batch, first_fault = [], ""
            try:
                if visit := read(record):
                    when, address, request, headers = visit
                    batch.append((time(when), costs(address, request, headers)))
            except UnreadableError as error:
                if record.strip():
                    self._skip(name, number, record, error)
                    if first_fault is None:
                        first_fault = f"line {number}: {error}"
        if batch:
            yield batch
        elif first_fault:
            raise ReplayError(f"no line can be read; {first_fault}")

    def _skip(self, name: str, number: int, record: str, error: UnreadableError) -> None:
        self.skipped += 1
        if len(self.first_skipped) < _SHOWN_LINES:
            self.first_skipped.append(SkippedLine(name, number, str(error), record[:_SHOWN_CHARACTERS]))


def _lines(text: io.TextIOBase) -> Iterator[str]:
    """A log that was truncated in use starts with any number of NULs."""
    start = ""
    while piece := text.readline(_LONGEST_LINE):
        start = start or piece.lstrip("\0")
        if piece.endswith("\n"):
            yield start.rstrip("\r\n")
            start = ""
    if start:
        yield start
