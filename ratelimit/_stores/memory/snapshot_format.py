"""The bytes of a snapshot. This is a released format: docs/reference/stored-formats.md describes it."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from struct import Struct
from struct import error as StructError  # noqa: N812
from typing import Final, NamedTuple

from ratelimit._core import BLOCK_TAG, State, check_key
from ratelimit._stores.memory.table_copy import Piece
from ratelimit._stores.overrides import StoredOverride

TABLES: Final = ("counters", "blocks", "answers", "held")

_MAGIC: Final = b"ratelimit snapshot\n"
_VERSION: Final = 2
_NUMBER: Final = Struct(">I")
_SECTION: Final = Struct(">IQ")
_START: Final = len(_MAGIC) + _NUMBER.size
_WRITE_BYTES: Final = 1 << 20
"""After each write the thread must wait for the interpreter again, so small sections go together."""


class FormatError(Exception):
    """Says what the file is, in words that follow its name."""


class Contents(NamedTuple):
    tables: dict[str, list[Piece]]
    overrides: list[StoredOverride]


def states_section(table: str, piece: Piece) -> bytes:
    slots, states = piece
    logs = [index for index, state in enumerate(states) if type(state) is bytearray]
    head = {"kind": table, "names": slots, "sizes": list(map(len, states)), "logs": logs}
    return _section(head, b"".join(states))


def overrides_section(overrides: list[StoredOverride]) -> bytes:
    return _section({"kind": "overrides", "rows": overrides}, b"")


def _section(head: object, body: bytes) -> bytes:
    text = json.dumps(head, separators=(",", ":")).encode()
    return b"".join((_SECTION.pack(len(text), len(body)), text, body))


def framed(sections: Iterable[bytes]) -> Iterator[bytes]:
    """A whole file, in parts."""
    part, checksum = bytearray(_MAGIC + _NUMBER.pack(_VERSION)), 0
    for section in sections:
        part += section
        if len(part) >= _WRITE_BYTES:
            checksum = zlib.crc32(part, checksum)
            yield bytes(part)
            part.clear()
    yield bytes(part) + _NUMBER.pack(zlib.crc32(part, checksum))


def parse(data: bytes) -> Contents:
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise FormatError("is not a snapshot, or is damaged")
    end = len(data) - _NUMBER.size
    if end < _START:
        raise FormatError("is damaged: it is cut short" if data else "is damaged: it is empty")
    (version,) = _NUMBER.unpack_from(data, len(_MAGIC))
    if version > _VERSION:
        raise FormatError(
            f"is from a newer release: it has format {version}, and this release reads format {_VERSION}"
        )
    if zlib.crc32(memoryview(data)[:end]) != _NUMBER.unpack_from(data, end)[0]:
        raise FormatError("is damaged: its checksum does not match")
    try:
        contents = _contents(data, end)
        return _from_format_1(contents) if version == 1 else contents
    except (ValueError, LookupError, TypeError, StructError):
        raise FormatError("is damaged: a section cannot be read") from None


def _contents(data: bytes, end: int) -> Contents:
    contents, offset = Contents({table: [] for table in TABLES}, []), _START
    while offset < end:
        head_size, body_size = _SECTION.unpack_from(data, offset)
        body = offset + _SECTION.size + head_size
        head, offset = json.loads(data[body - head_size : body]), body + body_size
        if head["kind"] == "overrides":
            contents.overrides.extend(map(StoredOverride._make, head["rows"]))
            continue
        edges = list(accumulate(head["sizes"], initial=body))
        states: list[State] = [data[start:stop] for start, stop in pairwise(edges)]
        if len(states) != len(head["names"]) or edges[-1] != offset or offset > end:
            raise ValueError
        for index in head["logs"]:
            states[index] = bytearray(states[index])
        contents.tables[head["kind"]].append(Piece(head["names"], states))
    return contents


def _from_format_1(contents: Contents) -> Contents:
    """Its keys were not sealed, and a block was named as its counter."""

    def renamed(slot: str, table: str) -> str:
        if not (parts := re.fullmatch(r"((?:@(?:route|shadow):)?[^:]*):([^:]*):(.*)", slot, re.DOTALL)):
            return slot  # A record's name has no key.
        stem, tag, key = parts.groups()
        return f"{stem}:{BLOCK_TAG if table == 'blocks' else tag}:{key and check_key(key)}"

    for table, pieces in contents.tables.items():
        for piece in pieces:
            piece.slots[:] = (renamed(slot, table) for slot in piece.slots)
    overrides = [one._replace(key=one.key and check_key(one.key)) for one in contents.overrides]
    return contents._replace(overrides=overrides)
