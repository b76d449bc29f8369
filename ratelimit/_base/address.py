"""Addresses to listen on or to call."""

import re

from ratelimit._base.text import quoted

DEFAULT_ADDRESS = "127.0.0.1:50051"

_HOST_AND_PORT = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+(?:%[\w.-]+)?\]):(?P<port>\d{1,5})", re.ASCII)
_UNIX_SOCKET = re.compile(r"unix:[^\x00-\x1f]+")
_MAX_PORT = 65_535


def parse_address(text: str) -> str:
    """Return `text` if it is HOST:PORT or unix:PATH.

    gRPC itself would take a missing port for 443, and wrap one that is too large.
    """
    tcp = _HOST_AND_PORT.fullmatch(text)
    if _UNIX_SOCKET.fullmatch(text) or (tcp and int(tcp["port"]) <= _MAX_PORT):
        return text
    raise ValueError(
        f"{quoted(text)} is not an address; write HOST:PORT with a port up to {_MAX_PORT}, "
        f"such as {DEFAULT_ADDRESS}, 0.0.0.0:50051 or [::1]:50051, or write unix:PATH"
    )
