"""Reads a store URL. No message here repeats a part of it that may be a password."""

import os
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias
from urllib.parse import parse_qsl, unquote

import redis.connection

from ratelimit._base import BadValueError

Address: TypeAlias = tuple[str, int]

_URL: Final = re.compile(
    r"(?P<scheme>rediss?|unix)(?:\+(?P<kind>cluster|sentinel))?://"
    r"(?P<user>[^/?#]*@)?(?P<hosts>[^/?#@]*)(?P<path>/[^?#]*)?(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_ADDRESS: Final = re.compile(r"(?:\[(?P<six>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?")
_SCHEMES: Final = "redis://, rediss://, unix://, redis+cluster:// or redis+sentinel://"
_ESCAPE: Final = "in a password, write / ? # @ [ ] as %2F %3F %23 %40 %5B %5D"


def _matching(pattern: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return checked


def _natural(text: str) -> int:
    return int(_matching(r"\s*\d+\s*")(text))


def _readable(path: str) -> str:
    if not os.access(path, os.R_OK):
        raise ValueError
    return path


_Reader: TypeAlias = tuple[Callable[[str], Any], str]
"""What reads an option's value, and what that value must be."""

_TEXT: Final[_Reader] = str, "text"
_FLAG: Final[_Reader] = redis.connection.to_bool, "true or false"
_FILE: Final[_Reader] = _readable, "a file that can be read"
_NUMBER: Final[_Reader] = float, "a number"

_LOGIN: Final = {"username": _TEXT, "password": _TEXT, "password_file": _FILE}
# An application's URL may have these. The store keeps its own time and connections, and never re-sends.
_IGNORED: Final = {
    **dict.fromkeys(("socket_timeout", "socket_connect_timeout", "timeout"), _NUMBER),
    **dict.fromkeys(("health_check_interval", "max_connections", "socket_read_size"), _NUMBER),
    **dict.fromkeys(("retry_on_timeout", "decode_responses", "legacy_responses"), _FLAG),
    **dict.fromkeys(("retry_on_error", "encoding", "encoding_errors", "lib_name", "lib_version"), _TEXT),
}
_OPTIONS: Final[dict[str, _Reader]] = {
    **_LOGIN,
    **{f"sentinel_{name}": reader for name, reader in _LOGIN.items()},
    "db": (_natural, "a whole number"),
    "protocol": (lambda text: int(_matching("[23]")(text)), "2 or 3"),
    "sharded": (lambda text: _matching("true|false")(text.lower()) == "true", "true or false"),
    "ssl_cert_reqs": (_matching("none|optional|required"), "none, optional or required"),
    "ssl_min_version": (lambda text: ssl.TLSVersion(int(text)), "771 for TLS 1.2, or 772 for TLS 1.3"),
    **dict.fromkeys(("socket_keepalive", "ssl_check_hostname"), _FLAG),
    **dict.fromkeys(("client_name", "ssl_password", "ssl_ciphers"), _TEXT),
    **dict.fromkeys(("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"), _FILE),
}


@dataclass(frozen=True, repr=False)
class Location:
    kind: str
    """"standalone", "cluster" or "sentinel"."""
    addresses: list[Address]
    settings: dict[str, Any]
    """redis-py's arguments for a connection to a node that holds data, and `password_file`."""
    master: str
    sentinel_settings: dict[str, Any]
    sharded: bool
    """Whether the address is that of a proxy, which sends a script to the shard of its first key."""


def parse_location(url: str) -> Location:
    if not (parts := _URL.fullmatch(url.strip())):
        raise BadValueError(f"a Redis URL must start with {_SCHEMES}; {_ESCAPE}")
    scheme, kind, path = parts["scheme"].lower(), (parts["kind"] or "standalone").lower(), parts["path"] or ""
    hosts = parts["hosts"].split(",")
    if kind != "standalone" and not all(map(str.strip, hosts)):
        raise BadValueError("an address in the Redis URL is empty; write HOST:PORT,HOST:PORT")
    addresses = [_address(text, 26379 if kind == "sentinel" else 6379) for text in hosts]
    if len(addresses) > 1 and kind == "standalone":
        raise BadValueError("several Redis addresses need redis+cluster:// or redis+sentinel://")

    master = ""
    if kind == "sentinel":
        master, _, path = path.removeprefix("/").partition("/")
        path = f"/{path}"
        if not master:
            raise BadValueError("a Sentinel URL must name the master: redis+sentinel://HOST:PORT/NAME")
    if scheme == "unix" and (kind != "standalone" or parts["hosts"] or len(path) < 2):
        raise BadValueError("write a Redis socket as unix:///ABSOLUTE/PATH")
    if scheme != "unix" and not re.fullmatch(r"/?\d*/?", path):
        raise BadValueError(f"the database in a Redis URL must be a number; {_ESCAPE}")

    options = _options((parts["query"] or "")[1:], tls=scheme == "rediss")
    settings = _settings(f"{scheme}://{parts['user'] or ''}{path}", options)
    sharded = settings.pop("sharded", False)
    if kind == "cluster" and sharded:
        raise BadValueError("sharded in a Redis URL is for a proxy; a Cluster URL needs none")
    if kind == "cluster" and settings.get("db"):
        raise BadValueError("Redis Cluster has only database 0; take the number out of the URL")
    for name in "password", "sentinel_password":
        if name in settings and f"{name}_file" in settings:
            raise BadValueError(f"a Redis URL takes a {name} or a {name}_file, not both")
    own = {name: settings.pop(f"sentinel_{name}", None) for name in _LOGIN}
    return Location(kind, addresses, settings, unquote(master), {**settings, **own, "db": 0}, sharded)


def _address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < (port := int(match["port"] or default_port)) <= 65_535:
        raise BadValueError(f"an address in the Redis URL is not HOST:PORT; {_ESCAPE}")
    return match["six"] or match["host"] or "localhost", port


def _settings(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """As in redis-py, the login before the host wins over an option, and the option `db` over the path."""
    try:
        settings = options | redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise BadValueError(f"the login in the Redis URL cannot be read; {_ESCAPE}") from None
    if "db" in options:
        settings["db"] = options["db"]
    # These defaults differ between versions of redis-py.
    keepalive = settings.pop("socket_keepalive", True)
    if not url.startswith("unix"):
        settings["socket_keepalive"] = keepalive
    if url.startswith("rediss"):
        verifies = settings.get("ssl_cert_reqs") != "none"
        settings["ssl_check_hostname"] = verifies and settings.get("ssl_check_hostname", True)
    return settings  # type: ignore[no-any-return]


def _options(query: str, *, tls: bool) -> dict[str, Any]:
    """Parse the query here, because some versions of redis-py decode a value twice."""
    if any(option and "=" not in option for option in query.split("&")):
        raise BadValueError(f"an option in the Redis URL is not NAME=VALUE; {_ESCAPE}")
    options: dict[str, Any] = {}
    for position, (name, text) in enumerate(parse_qsl(query), 1):
        if not (reader := _OPTIONS.get(name) or _IGNORED.get(name)):
            # A password with a bare ? or & in it reads as options.
            secret = "@" in query or any(earlier.endswith("password") for earlier in options)
            offender = f"number {position}" if secret else repr(name)
            raise BadValueError(f"option {offender} in the Redis URL is unknown; use {', '.join(_OPTIONS)}")
        if name.startswith("ssl_") and not tls:
            raise BadValueError(f"{name} needs a rediss:// URL")
        read, wanted = reader
        try:
            options.setdefault(name, read(text))
        except ValueError:
            raise BadValueError(f"{name} in the Redis URL must be {wanted}") from None
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise BadValueError("ssl_keyfile in the Redis URL needs ssl_certfile too")
    return {name: value for name, value in options.items() if name not in _IGNORED}
