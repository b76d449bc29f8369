"""A request as users' functions see it, whatever the framework or the protocol."""

from collections.abc import Iterable
from typing import Any


class Request:
    """What the key, cost, tier, skip and denial functions get. It has no body."""

    def __init__(
        self,
        method: str = "GET",
        path: str = "/",
        *,
        peer: str | None = None,
        headers: Iterable[tuple[str, str]] = (),
        raw: Any = None,
    ) -> None:
        self.method = method
        self.path = path
        """Decoded, without the query or the app's mount point, and otherwise as it was sent."""
        self.peer = peer
        """The host at the other end of the connection, or None where there is none."""
        self.raw = raw
        """The ASGI scope, the WSGI environ, or the gRPC context."""
        self._lines: dict[str, list[str]] = {}
        for name, value in headers:
            self._lines.setdefault(name.lower(), []).append(value.strip(" \t"))

    def header(self, name: str) -> str:
        """The header of that name, in any case: empty if absent, and joined by commas if repeated."""
        return ",".join(self._lines_of(name))

    def _lines_of(self, name: str) -> list[str]:
        return self._lines.get(name.lower(), [])
