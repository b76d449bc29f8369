"""Finds the limits of a path."""

from collections.abc import Mapping
from typing import Final, Generic, TypeVar

from ratelimit._base import BadValueError

T = TypeVar("T")

_DISPUTED: Final = frozenset({"", ".", ".."})


def resolved(path: str) -> list[str]:
    """The path's segments, without empty ones, `.` and `..`."""
    segments: list[str] = []
    for segment in path.split("/"):
        if segment == "..":
            del segments[-1:]
        elif segment not in ("", "."):
            segments.append(segment)
    return segments


class PathTable(Generic[T]):
    """The longest prefix wins, in whole segments. None stands for no limit."""

    def __init__(self, default: T | None, prefixes: Mapping[str, T | None]) -> None:
        table: dict[tuple[str, ...], T | None] = {}
        for prefix, entry in prefixes.items():
            if not (isinstance(prefix, str) and prefix.startswith("/")) or set(prefix) & set("*?{<"):
                raise BadValueError(f"a path must be a plain prefix such as '/api', not {prefix!r}")
            if (segments := tuple(resolved(prefix))) in table:
                raise BadValueError(f"the path {prefix!r} is given twice")
            table[segments] = entry
        self._table = {(): default} | table
        self._depth = max(map(len, self._table))

    def find(self, path: str) -> list[T]:
        """Routers disagree about `//` and `..`, so a path gets the limit of every way to read it.

        Resolving alone would let `/files/../health` reach a route under `/files` for free.
        """
        literal = path.removeprefix("/").split("/")
        if _DISPUTED.isdisjoint(literal):
            return [] if (entry := self._longest(literal)) is None else [entry]
        readings = resolved(path), list(filter(None, literal)), literal
        return [entry for entry in dict.fromkeys(map(self._longest, readings)) if entry is not None]

    def _longest(self, segments: list[str]) -> T | None:
        prefix = tuple(segments[: self._depth])
        while prefix not in self._table:
            prefix = prefix[:-1]
        return self._table[prefix]
