"""Which of the fields of a log hold the parts of a request."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from ratelimit._base import quoted
from ratelimit_server._replay.errors import ReplayError

HEADER: Final = "header:"
FORWARDED_FOR: Final = "x-forwarded-for"

# The names that nginx, Caddy, Traefik, Envoy and log services use. An earlier one wins, so those of
# the client come before those of the peer, which may be a proxy.
_USUAL_NAMES: Final = {
    "time": "StartUTC time timestamp ts time_iso8601 time_local msec datetime start_time EdgeStartTimestamp "
    "event_time date",
    "date": "date",
    "address": "client_ip request.client_ip ClientHost remote_addr remote_ip ip ip_address client_addr "
    "client_address remote_address request.remote_ip request.remote_addr downstream_remote_address "
    "httpRequest.remoteIp source_ip src_ip c-ip remote_host address addr client http_x_forwarded_for "
    "x_forwarded_for",
    "request": "request request_line",
    "method": "method request_method http_method request.method httpRequest.requestMethod "
    "ClientRequestMethod cs-method verb",
    "path": "request_uri path uri url request_path request_url request.uri httpRequest.requestUrl "
    "ClientRequestURI url.path cs-uri-stem cs-uri x-envoy-origin-path x-envoy-original-path",
}


def read_field_names(texts: Iterable[str]) -> dict[str, str]:
    """Read the names from texts of the form `PART=NAME`."""
    named = {}
    for text in texts:
        part, _, name = (word.strip() for word in text.partition("="))
        part = part.lower()
        if not name or not (part in _USUAL_NAMES or (part.startswith(HEADER) and part != HEADER)):
            raise ReplayError(
                f"--field: {quoted(text)} is not PART=NAME, such as address=client_ip; "
                f"the parts are {', '.join(_USUAL_NAMES)} and {HEADER}NAME"
            )
        named[part] = name
    return named


def find_fields(names: Collection[str], named: Mapping[str, str], headers: Iterable[str]) -> dict[str, str]:
    """The one of `names` for each part that has one. Letter case and punctuation do not count."""
    usual = _USUAL_NAMES | {
        HEADER + name: f"http_{name} {name} request.headers.{name} request_{name} headers.{name} cs({name})"
        for name in headers
    }
    by_letters = {_letters(name): name for name in reversed(list(names))}
    found = {}
    for part, usual_names in usual.items():
        for wanted in [named[part]] if part in named else usual_names.split():
            if name := wanted if wanted in names else by_letters.get(_letters(wanted)):
                found[part] = name
                break
    return found


def missing_fields(found: Mapping[str, str], named: Mapping[str, str], names: Collection[str]) -> str | None:
    """What to tell the user, unless all that is needed was found."""
    # Few requests may carry a header, so the first lines need not show it.
    for part in ("time", "address", *(part for part in named if not part.startswith(HEADER))):
        if part not in found:
            listed = ", ".join(map(quoted, list(names)[:30])) + (", ..." if len(names) > 30 else "")
            if part in named:
                return f"no field is named {quoted(named[part])}; there are {listed}"
            return f"no field is known to hold the {part}; name one of {listed} with --field {part}=NAME"
    return None


def _letters(name: str) -> str:
    """A NUL is not punctuation: a header that is full of them is not text that can be read."""
    return re.sub(r"[^\w\0]|_", "", name).lower() or name
