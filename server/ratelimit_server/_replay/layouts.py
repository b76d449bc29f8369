"""The layouts of text logs, in the notation of nginx's `log_format`, and the patterns that read them."""

import re
from collections.abc import Callable
from typing import Final, NamedTuple

# Here, brackets of the round kind mark what a line may lack, and `$_` is a field of no interest.
_KNOWN: Final = {
    "Apache and nginx": '($vhost )$client $users [$time] "$request_line" $status'
    '($before_referer"$http_referer"($unquoted"$http_user_agent"))($before_forwarded$forwarded)',
    "Envoy": '[$time_iso8601] "$request" $status $_ $_ $_ $_ $_ "$http_x_forwarded_for" "$http_user_agent"',
    "AWS load balancers": "($_ )$time_iso8601 $_ $remote_addr:$_ $_ $_ $_ $_ $status $_ $_ $_ "
    '"$request" "$http_user_agent"',
    "HAProxy": '$remote_addr:$_ [$time_local] $_ $_ $_ $status $_ $_ $_ $_ $_ $_ ({$_} )({$_} )"$request"',
}
_NGINX_NAMES: Final = {
    "vhost": "server_name",
    "client": "remote_addr",
    "request_line": "request",
    "forwarded": "http_x_forwarded_for",
    "time": "time_local",
} | dict.fromkeys(("users", "unquoted", "before_referer", "before_forwarded"), "_")
"""The known layouts have names of their own for the sake of their shapes, and users see these."""
# An address with a port is more likely to be the upstream's than a client's.
_FORWARDED: Final = (
    r'(?:[^\s",]*+, ?)*+(?:(?:\d{1,3}\.){3}\d{1,3}|(?=[\w:]*::|(?:\w++:){7})[\da-fA-F:.]++)(?![^\s"])'
)
_SHAPES: Final = {
    "forwarded": _FORWARDED,
    "before_referer": rf'[^"]*+(?!"{_FORWARDED}"$)',
    # A quoted host name may come first, or the size that ends the common format.
    "before_forwarded": r'(?: "(?=[\d.-]*+[a-z])[\w.-]++(?::\d++)?")?(?:(?: [\d-]++)? |[^"]*+")',
    "scheme": r"[\w-]*+",
    # Forwarded addresses may come first. One with a port is a virtual host.
    "client": r"(?:[\w.:\[\]-]++, ?){0,32}+(?:(?:[\d.]{7,15}+|(?:[\da-f]*+:){2}[\da-f:.]*+) (?!- ))?"
    r"[\w.:%\[\]-]++",
    "vhost": r"(?![\d.]++ |(?:[\da-f]*+:){2}|\S++ - )[\w.:-]++",
    "users": r"- .{0,256}?|\S++ \S++",  # A user's name may hold spaces.
    "remote_user": r".{0,256}?",
    "request_line": r'[^"]*+(?:"(?! (?:\d{3}\b|-))[^"]*+)*+',  # Old servers do not escape quotes.
    "unquoted": r'[^"]*+',
    "status": r"\d{1,3}\b|-1?",
    "time_iso8601": r"\d{4}-\d\d-\d\dT[\w:.+-]++",
    "time_local": r"\d\d?/\w{3}/[\d:.]++(?: [+-]\d{4})?",
}
_SHAPES_BEFORE: Final = {
    "": r".*+",
    '"': r'[^"\\]*+(?:\\.[^"\\]*+)*+',
    " ": r"(?:[^ ,]++|, ?)*+",  # A list has a space after each comma.
    ":": r"\S{0,255}",  # An IPv6 address has colons of its own.
}
"""Any other field ends at the character that follows it."""
_HOST_LIKE: Final = re.compile(r".*host|server_(?:name|addr|port)")
"""These stop at a slash where they are part of a URL."""
_APACHE: Final = {
    "a": "${client_ip}",
    "h": "${remote_addr}",
    "m": "${request_method}",
    "r": "${request}",
    "s": "${status}",
    "t": "[${time_local}]",
    "u": "${remote_user}",
    "U": "${uri}",
    "v": "${server_name}",
    "V": "${host}",
    "%": "%",
}
_VARIABLE: Final = re.compile(r"\$(\{\w+\}|\w+)", re.ASCII)
_DIRECTIVE: Final = re.compile(r"%[<>!\d,]*(?:\{([^}]*)\})?[<>]?([A-Za-z%])")


class Layout(NamedTuple):
    pattern: re.Pattern[str]
    names: list[str]
    """The name of each of the pattern's groups."""


def _compiled(text: str, literal: Callable[[str], str]) -> Layout:
    parts = _VARIABLE.split(text)
    literals, names = parts[::2], [name.strip("{}") for name in parts[1::2]]
    pattern = r"[\0- ]*+" + literal(literals[0])
    for index, name in enumerate(names, 1):
        end = "".join(literals[index:])[:1]
        shape = _SHAPES.get(name) or _SHAPES_BEFORE.get(end) or f"[^{re.escape(end)}]*+"
        if _HOST_LIKE.fullmatch(name) and literals[index] in ("", ":"):
            shape = r'[^\s/"]{0,255}'
        pattern += f"({shape}){literal(literals[index])}"
    return Layout(re.compile(pattern, re.ASCII), names)


def _known(text: str) -> Layout:
    pattern, names = _compiled(text, lambda part: re.escape(part).replace(r"\(", "(?:").replace(r"\)", ")?"))
    return Layout(pattern, [_NGINX_NAMES.get(name, name) for name in names])


def _variable_for(directive: re.Match[str]) -> str:
    argument, letter = directive.groups()
    if not argument:
        return _APACHE.get(letter, "${_}")
    name = {"i": f"http_{argument}", "t": "time", "a": "remote_addr"}.get(letter, argument)
    return "${" + re.sub(r"[^a-z\d]", "_", name.lower()) + "}"


def layout_of(text: str) -> Layout:
    """Read an nginx `log_format` or an Apache `LogFormat`, as its configuration file spells it."""
    text = re.sub(r'^"((?:[^"\\]|\\.)*+)"(?:;| +\w+)?$', r"\1", text.strip())
    text = re.sub(r"^'|'\s+'|';?$", "", text).replace(r"\"", '"').replace(r"\t", "\t")
    return _compiled(text if _VARIABLE.search(text) else _DIRECTIVE.sub(_variable_for, text), re.escape)


LAYOUTS: Final = {maker: _known(text) for maker, text in _KNOWN.items()}
