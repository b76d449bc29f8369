"""Reads a snapshot of format 1, which docs/reference/stored-formats.md describes."""

import json
import re
import zlib
from collections.abc import Iterator
from itertools import accumulate, pairwise
from struct import Struct
from struct import error as StructError  # noqa: N812
from typing import Final

from ratelimit._core import BLOCK_TAG, State, check_key
from ratelimit._stores.overrides import StoredOverride
from ratelimit._stores.sql.overrides import name_of, packed

MAGIC: Final = b"ratelimit snapshot\n"
_KINDS: Final = {"counters": "counter", "blocks": "block", "answers": "record", "held": "held"}
_SECTION: Final = Struct(">IQ")
_START: Final = len(MAGIC) + 4


def read_format_1(data: bytes) -> dict[str, tuple[str, State]]:
    """Return each kind and state by its name, or raise ValueError in words that follow the file's name."""
    if (end := len(data) - 4) < _START:
        raise ValueError("is damaged: it is cut short")
    if (version := int.from_bytes(data[len(MAGIC) : _START])) != 1:
        raise ValueError(f"has format {version}, which this release cannot read")
    if zlib.crc32(memoryview(data)[:end]) != int.from_bytes(data[end:]):
        raise ValueError("is damaged: its checksum does not match")
    try:
        return {name: (kind, state) for name, kind, state in _rows(data, end)}
    except (ValueError, LookupError, TypeError, StructError):
        raise ValueError("is damaged: a section cannot be read") from None


def _rows(data: bytes, end: int) -> Iterator[tuple[str, str, State]]:
    """Format 1 did not seal its keys, and named a block as its counter."""
    offset = _START
    while offset < end:
        head_size, body_size = _SECTION.unpack_from(data, offset)
        body = offset + _SECTION.size + head_size
        head, offset = json.loads(data[body - head_size : body]), body + body_size
        if head["kind"] == "overrides":
            for limiter, key, *terms in head["rows"]:
                override = StoredOverride(limiter, key and check_key(key), *terms)
                yield name_of(limiter, override.key), "override", packed(override)
            continue
        kind, logs, edges = _KINDS[head["kind"]], set(head["logs"]), accumulate(head["sizes"], initial=body)
        for index, (name, (start, stop)) in enumerate(zip(head["names"], pairwise(edges), strict=True)):
            yield (
                _renamed(name, kind),
                kind,
                bytearray(data[start:stop]) if index in logs else data[start:stop],
            )


def _renamed(name: str, kind: str) -> str:
    if not (parts := re.fullmatch(r"((?:@(?:route|shadow):)?[^:]*):([^:]*):(.*)", name, re.DOTALL)):
        return name  # A record's name has no key.
    stem, tag, key = parts.groups()
    return f"{stem}:{BLOCK_TAG if kind == 'block' else tag}:{key and check_key(key)}"
