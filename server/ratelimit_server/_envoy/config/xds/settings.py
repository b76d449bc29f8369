"""Which management server sends the rules, and how it is reached."""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

_HEADER: Final = re.compile(r"\s*([\w.-]+)\s*:([ -~]*)", re.ASCII)


class Backoff(NamedTuple):
    initial: float
    longest: float
    factor: float
    jitter: bool

    def pauses(self) -> Iterator[float]:
        shortest = ceiling = min(self.initial, self.longest)
        while True:
            yield random.uniform(shortest, ceiling) if self.jitter else ceiling
            ceiling = min(ceiling * self.factor, self.longest)


class XdsTls(NamedTuple):
    pair: tuple[Path, Path] | None
    """The client's certificate and its key."""
    ca: Path | None
    server_name: str
    """The name to verify, if not the address's host."""


@dataclass(frozen=True)
class XdsSettings:
    address: str
    node_id: str
    node_metadata: Mapping[str, str]
    headers: Mapping[str, str] = field(repr=False)
    tls: XdsTls | None
    max_message_bytes: int
    connect_interval: float
    """Seconds between attempts to reach the management server."""
    backoff: Backoff
    """The pauses after streams that ended."""
    waits_for_rules: bool
    """Whether the server listens only once it has rules."""
    merge_domains: bool


def parse_target(text: str) -> str:
    """gRPC would take a port modulo 65536, and so send the headers to some other server."""
    port = re.search(r":([0-9]+)$", text)
    if port and not text.startswith("unix") and not (len(port[1]) <= 5 and 0 < int(port[1]) <= 65535):
        raise ValueError("write a port from 1 to 65535, as in localhost:18000")
    return text


def parse_headers(text: str) -> dict[str, str]:
    """The error does not repeat the text, which may hold a token."""
    headers = {}
    for position, pair in enumerate(text.split(","), 1):
        if not (header := _HEADER.fullmatch(pair)):
            raise ValueError(f"item {position} is not a header; write NAME:VALUE,NAME:VALUE in ASCII")
        headers[header[1].lower()] = header[2].strip()
    return headers
