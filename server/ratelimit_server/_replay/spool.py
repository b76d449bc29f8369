"""Sorts any number of requests by time, in bounded memory and one temporary file."""

import heapq
import marshal
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import IO, Final, TypeAlias

from ratelimit._engine import NamedCost

Entry: TypeAlias = tuple[int, Sequence[NamedCost]]
"""A request's time, and what it is charged."""

_RUN: Final = 50_000
"""So many requests are sorted at once."""
_BLOCK: Final = 200
"""So many requests of each run are in memory while the runs are merged."""

time_of: Final = itemgetter(0)


def _batches(entries: Iterator[Entry], size: int) -> Iterator[list[Entry]]:
    return iter(lambda: list(islice(entries, size)), [])


class Spool:
    def __init__(self, entries: Iterator[Entry], file: IO[bytes]) -> None:
        self._file = file
        self._runs: list[tuple[int, list[int]]] = []
        for run in _batches(entries, _RUN):
            run.sort(key=time_of)
            start = file.tell()
            self._runs.append(
                (start, [file.write(marshal.dumps(one)) for one in _batches(iter(run), _BLOCK)])
            )

    def _read(self, start: int, sizes: Iterable[int]) -> Iterator[Entry]:
        for size in sizes:
            self._file.seek(start)
            yield from marshal.loads(self._file.read(size))
            start += size

    def in_order(self) -> Iterator[list[Entry]]:
        return _batches(heapq.merge(*(self._read(*run) for run in self._runs), key=time_of), _RUN)
