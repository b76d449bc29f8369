"""Reads a store URL. No message here repeats any of the URL, which may hold a password."""

import os
import re
from dataclasses import dataclass
from typing import Any, Final, TypeAlias
from urllib.parse import unquote

import redis.connection

Address: TypeAlias = tuple[str, int]

_URL: Final = re.compile(
    r"(?P<scheme>rediss?|unix)(?:\+(?P<kind>cluster|sentinel))?://"
    r"(?P<user>[^/?#]*@)?(?P<hosts>[^/?#@]*)(?P<path>/[^?#]*)?(?P<query>\?[^#]*)?",
    re.IGNORECASE,
)
_ADDRESS: Final = re.compile(r"(?:\[(?P<six>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?")
_SCHEMES: Final = "redis://, rediss://, unix://, redis+cluster:// or redis+sentinel://"
_ESCAPE: Final = "in a password, write / ? # @ [ ] as %2F %3F %23 %40 %5B %5D"

_ANY_TEXT: Final = ".*"
# redis-py has more, but those would let it re-send, decode, keep a time of its own, or fail in a call.
_OPTIONS: Final = {
    "db": r"\d+",
    "protocol": "[23]",
    "socket_keepalive": "True|False",
    "ssl_check_hostname": "True|False",
    "ssl_cert_reqs": "none|optional|required",
    **dict.fromkeys(("username", "password", "client_name", "ssl_password", "ssl_ciphers"), _ANY_TEXT),
    **dict.fromkeys(("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile"), _ANY_TEXT),
}


@dataclass(frozen=True, repr=False)
class Location:
    kind: str
    """"standalone", "cluster" or "sentinel"."""
    addresses: list[Address]
    settings: dict[str, Any]
    """redis-py's arguments for a connection to a node that holds data."""
    master: str
    sentinel_settings: dict[str, Any]


def parse_location(url: str) -> Location:
    if not (parts := _URL.fullmatch(url.strip())):
        raise ValueError(f"ratelimit: a Redis URL must start with {_SCHEMES}; {_ESCAPE}")
    scheme, kind, path = parts["scheme"].lower(), (parts["kind"] or "standalone").lower(), parts["path"] or ""
    hosts = parts["hosts"].split(",")
    if kind != "standalone" and not all(map(str.strip, hosts)):
        raise ValueError("ratelimit: an address in the Redis URL is empty; write HOST:PORT,HOST:PORT")
    addresses = [_address(text, 26379 if kind == "sentinel" else 6379) for text in hosts]
    if len(addresses) > 1 and kind == "standalone":
        raise ValueError("ratelimit: several Redis addresses need redis+cluster:// or redis+sentinel://")

    master = ""
    if kind == "sentinel":
        master, _, path = path.removeprefix("/").partition("/")
        path = f"/{path}"
        if not master:
            raise ValueError(
                "ratelimit: a Sentinel URL must name the master: redis+sentinel://HOST:PORT/NAME"
            )
    if scheme == "unix" and (kind != "standalone" or parts["hosts"] or len(path) < 2):
        raise ValueError("ratelimit: write a Redis socket as unix:///ABSOLUTE/PATH")
    if scheme != "unix" and not re.fullmatch(r"/?\d*/?", path):
        raise ValueError(f"ratelimit: the database in a Redis URL must be a number; {_ESCAPE}")

    query = parts["query"] or ""
    if re.search(r"[?&](path|connection_class)=", query):
        raise ValueError(f"ratelimit: a Redis URL takes only these options: {', '.join(_OPTIONS)}")
    if any(option and "=" not in option for option in query[1:].split("&")):  # redis-py would drop it.
        raise ValueError(f"ratelimit: an option in the Redis URL is not NAME=VALUE; {_ESCAPE}")

    settings = _settings(f"{scheme}://{parts['user'] or ''}{path}{query}")
    if kind == "cluster" and settings.get("db"):
        raise ValueError("ratelimit: Redis Cluster has only database 0; take the number out of the URL")
    own = {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    _check_options(settings, tls=scheme == "rediss")
    return Location(kind, addresses, settings, unquote(master), {**settings, **own, "db": 0})


def _address(text: str, default_port: int) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < (port := int(match["port"] or default_port)) <= 65_535:
        raise ValueError(f"ratelimit: an address in the Redis URL is not HOST:PORT; {_ESCAPE}")
    return match["six"] or match["host"] or "localhost", port


def _settings(url: str) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise ValueError(f"ratelimit: an option in the Redis URL has a bad value; {_ESCAPE}") from None
    return settings


def _check_options(settings: dict[str, Any], *, tls: bool) -> None:
    for name in settings.keys() - {"connection_class", "path"}:
        if name not in _OPTIONS:
            raise ValueError(f"ratelimit: a Redis URL takes only these options: {', '.join(_OPTIONS)}")
        if name.startswith("ssl_") and not tls:
            raise ValueError(f"ratelimit: {name} needs a rediss:// URL")
        if not re.fullmatch(_OPTIONS[name], str(settings[name]), re.DOTALL):
            raise ValueError(f"ratelimit: {name} in the Redis URL must match {_OPTIONS[name]}")
        if name.endswith(("_certs", "_path", "file")) and not os.access(settings[name], os.R_OK):
            raise ValueError(f"ratelimit: the file that {name} names in the Redis URL cannot be read")
    if "ssl_keyfile" in settings and "ssl_certfile" not in settings:
        raise ValueError("ratelimit: ssl_keyfile in the Redis URL needs ssl_certfile too")
