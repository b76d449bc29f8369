"""A request as users' functions see it, whatever the framework or the protocol."""

from collections.abc import Iterable, Mapping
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
        self._headers = list(headers)

    def header(self, name: str) -> str:
        """The header of that name, in any case: empty if absent, and joined by commas if repeated."""
        return ",".join(self._lines_of(name))

    def _lines_of(self, name: str) -> list[str]:
        name = name.lower()
        return [value.strip(" \t") for sent, value in self._headers if sent.lower() == name]


class ASGIRequest(Request):
    def __init__(self, scope: Mapping[str, Any]) -> None:
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        if root and f"{path}/".startswith(f"{root}/"):
            path = path.removeprefix(root)
        peer = (scope.get("client") or [None])[0]
        super().__init__(scope.get("method", "GET"), path or "/", peer=peer or None, raw=scope)

    def _lines_of(self, name: str) -> list[str]:
        wanted = name.lower().encode()
        return [
            value.decode("latin-1").strip(" \t")
            for sent, value in self.raw["headers"]
            if sent.lower() == wanted
        ]


class ForwardedRequest(ASGIRequest):
    """The request that a gateway received, from the ASGI scope of its question about it."""

    def __init__(self, method: str, path: str, chain: str, scope: Mapping[str, Any]) -> None:
        """`chain` is X-Forwarded-For. The gateway writes the last hop, which is its own peer."""
        self.method, self.path, self.raw = method, path, scope
        self._earlier_hops, _, self.peer = chain.rpartition(",")

    def _lines_of(self, name: str) -> list[str]:
        if name.lower() == "x-forwarded-for":
            return [self._earlier_hops.strip(" \t")]
        return super()._lines_of(name)


class WSGIRequest(Request):
    def __init__(self, environ: Mapping[str, Any], path: str | None = None) -> None:
        if path is None:  # WSGI hands over the path's bytes as Latin-1.
            path = environ.get("PATH_INFO", "").encode("latin-1", "replace").decode(errors="replace")
        peer = environ.get("REMOTE_ADDR") or None
        super().__init__(environ.get("REQUEST_METHOD", "GET"), path or "/", peer=peer, raw=environ)

    def _lines_of(self, name: str) -> list[str]:
        # Only WSGI spells `_` and `-` alike. Elsewhere the app takes them for two headers, and so must we.
        name = name.upper().replace("-", "_")
        value = self.raw.get(f"HTTP_{name}", self.raw.get(name) if name.startswith("CONTENT_") else None)
        return [] if value is None else [str(value).strip(" \t")]


def as_request(request: Any) -> Request:
    """Ours as it is, or a view of Django's, Starlette's or Flask's."""
    if isinstance(request, Request):
        return request
    if (environ := getattr(request, "META", None)) is not None:
        return WSGIRequest(environ, request.path_info)
    return (
        ASGIRequest(scope)
        if (scope := getattr(request, "scope", None))
        else WSGIRequest(request.environ, request.path)
    )


def budget_of(request: Request) -> str | None:
    """A browser sends preflights unasked, so they count apart. Anyone can fake one, so none is free."""
    is_preflight = request.method == "OPTIONS" and all(
        map(request.header, ("origin", "access-control-request-method"))
    )
    # No header has this name, so `by_header` cannot give the same key.
    return "CORS preflight" if is_preflight else None
