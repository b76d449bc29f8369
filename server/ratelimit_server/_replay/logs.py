"""Reads logs as one stream of requests in order of time, in bounded memory."""

import gzip
import heapq
import io
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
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

_BLOCK: Final = 1 << 18
"""The characters read at once. A line is cut once it is longer."""
_BATCH: Final = 1000
_SHOWN_LINES, _SHOWN_CHARACTERS = 5, 100

time_of: Final = itemgetter(0)


class _Metered(io.RawIOBase):
    """Tells how many bytes were read. It fills each buffer, so that a peek at a pipe is not cut short."""

    def __init__(self, file: Any, on_read: Callable[[int], None]) -> None:
        self._file, self._on_read = file, on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._file.readinto(buffer)
        self._on_read(size)
        return size


class Logs:
    def __init__(
        self, trial: Trial, named: dict[str, str], time_format: str | None, on_read: Callable[[int], None]
    ) -> None:
        self._wanted = Wanted(trial.headers, trial.request_parts, named)
        self._costs, self._time, self._on_read = trial.costs, time_reader(time_format), on_read
        self.skipped = 0
        self.first_skipped: list[SkippedLine] = []

    def in_order(self, paths: Sequence[str]) -> Iterator[list[Entry]]:
        """Sorted batches. One starts before the last has ended only if a log is far out of order."""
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
                raw = (
                    sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(Path(path).open("rb"))
                )
                file = io.BufferedReader(_Metered(raw, self._on_read), 1 << 16)
                plain = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
                blocks = _blocks(io.TextIOWrapper(plain, "utf-8-sig", "replace", newline="\n"))
                if head := next(blocks, None):
                    yield from self._read(name, head, chain.from_iterable(blocks))
        except (OSError, EOFError, zlib.error, ReplayError) as error:
            raise ReplayError(f"{name}: {getattr(error, 'strerror', None) or error}") from None

    def _read(self, name: str, head: list[str], rest: Iterable[str]) -> Iterator[list[Entry]]:
        log_format = recognise(head, self._wanted)
        read, time, costs = log_format.read, self._time, self._costs
        batch: list[Entry] = []
        first_fault = None
        for number, record in log_format.records(chain(head, rest)):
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


def _blocks(text: io.TextIOBase) -> Iterator[list[str]]:
    """The lines, many at a time. The first block holds a line that is not blank."""
    rest, started = "", False
    while block := text.read(_BLOCK):
        whole = rest + block
        *lines, rest = (whole.replace("\r\n", "\n") if "\r" in whole else whole).split("\n")
        rest = rest.lstrip("\0")[:_BLOCK]
        if started := started or any(map(str.strip, lines)):
            yield lines
    if rest.strip():
        yield [rest]
