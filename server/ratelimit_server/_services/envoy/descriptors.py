"""Reads one descriptor of a request: its rule, its key and its cost."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

from ratelimit._core import MAX_USED, SHARED_KEY, build_key
from ratelimit_server._config import DescriptorRule, EnvoySettings, Level
from ratelimit_server._services.envoy.matching import NO_MATCH, MatchedRule, match_of, match_of_override
from ratelimit_server._services.envoy.rls_pb2 import RateLimitRequest

LONGEST_KEPT: Final = 256
"""In bytes, of a descriptor for `keeping_reader`."""


@dataclass(slots=True)
class Descriptor:
    """Requests share these, so nothing changes one."""

    entry_count: int
    """The entries themselves could take 30 times the bytes that they have in a request."""
    matched: MatchedRule
    """If its rule names a limiter, this lacks the limit, which overrides and reloads can change."""
    key: str
    cost: int | None
    """None for that of the request."""
    refunds: bool


def text(value: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def entries_of(message: RateLimitRequest.Descriptor) -> list[tuple[str, str]]:
    entries = []
    for entry in message.entries[:]:  # A slice is quicker to walk than protobuf's own container.
        key, value = pair = entry.key, entry.value
        entries.append(pair if type(key) is type(value) is str else (text(key), text(value)))
    return entries


def read_descriptor(level: Level | None, domain: str, encoded: bytes) -> Descriptor:
    entries = entries_of(message := RateLimitRequest.Descriptor.FromString(encoded))
    if level is not None and message.HasField("limit"):
        matched = match_of_override(domain, message.limit)
    elif level is not None and (path := level.match(entries)):
        matched = match_of(domain, None, *path)
    else:
        matched = NO_MATCH
    if matched.rule.limiter is not None:
        key = _limiter_key(matched.path, entries)
    else:
        key = _plain_key(domain, matched, entries) if matched.counter else ""
    cost = min(message.hits_addend.value, MAX_USED) if message.HasField("hits_addend") else None
    return Descriptor(len(entries), matched, key, cost, message.is_negative_hits)


_kept: Final = functools.lru_cache(maxsize=16_384)(read_descriptor)
_kept_under: EnvoySettings | None = None


def keeping_reader(envoy: EnvoySettings) -> Callable[[Level | None, str, bytes], Descriptor]:
    """A `read_descriptor` with a memory: requests that differ still have most descriptors in common.

    One kept match holds on to a whole tree of rules, so those of earlier rules go at once.
    """
    global _kept_under  # noqa: PLW0603 - it describes caches that are global too.
    if envoy is not _kept_under:
        _kept_under = envoy
        _kept.cache_clear()
        match_of.cache_clear()
    return _kept


def _plain_key(domain: str, matched: MatchedRule, entries: Sequence[tuple[str, str]]) -> str:
    parts = [domain]
    for entry in entries:
        parts += entry
    if matched.shares_threshold:
        for index, rule in enumerate(matched.path):
            if rule.share_threshold:
                parts[2 * index + 2] = rule.value
    return build_key(*parts)


def _limiter_key(path: Sequence[DescriptorRule], entries: Sequence[tuple[str, str]]) -> str:
    open_values = [
        value
        for rule, (_, value) in zip(path, entries, strict=True)
        if not rule.share_threshold and (not rule.value or rule.is_wildcard)
    ]
    return build_key(*open_values) if open_values else SHARED_KEY
