"""Reads a store URL. No message here repeats any of the URL, which may hold a password."""

import inspect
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
_ESCAPE: Final = "in a password, write / ? # @ as %2F %3F %23 %40"

# These would let redis-py re-send, decode, or keep a time of its own.
_OURS_TO_SET: Final = re.compile(r"retry|decode_responses|socket_(connect_)?timeout|health_check|encoding")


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
    if any(option and "=" not in option for option in query[1:].split("&")):  # redis-py would drop it.
        raise ValueError(f"ratelimit: an option in the Redis URL is not NAME=VALUE; {_ESCAPE}")

    settings = _settings(f"{scheme}://{parts['user'] or ''}{path}{query}")
    if kind == "cluster" and settings.get("db"):
        raise ValueError("ratelimit: Redis Cluster has only database 0; take the number out of the URL")
    own = {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    _check_options(settings)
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


def _check_options(settings: dict[str, Any]) -> None:
    kind = settings.get("connection_class", redis.Connection)
    known = {"connection_class"}.union(
        *(inspect.signature(base.__init__).parameters for base in kind.__mro__)
    )
    for name in settings:
        if _OURS_TO_SET.match(name) and name in known:
            raise ValueError(f"ratelimit: the store sets {name} itself; take it out of the Redis URL")
        if name not in known:
            hint = (
                "ssl_* options need rediss://" if name.startswith("ssl_") else "see redis-py's for the names"
            )
            raise ValueError(
                f"ratelimit: the Redis URL has an option that a connection does not take; {hint}"
            )
