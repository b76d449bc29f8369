"""The layouts of text logs, in the notation of nginx's `log_format`, and the patterns that read them."""

import re
from collections.abc import Callable
from typing import Final, NamedTuple

# Here, brackets of the round kind mark what a line may lack, and `$_` is a field of no interest.
_KNOWN: Final = {
    "Apache and nginx": '($vhost )$client $users [$time] "$request_line" $status'
    '($unquoted"$http_referer"($unquoted"$http_user_agent"($unquoted"$http_x_forwarded_for")))',
    "Envoy": '[$time_iso8601] "$request" $status $_ $_ $_ $_ $_ "$http_x_forwarded_for" "$http_user_agent"',
    "AWS load balancers": "($_ )$time_iso8601 $_ $remote_addr:$_ $_ $_ $_ $_ $status $_ $_ $_ "
    '"$request" "$http_user_agent"',
    "HAProxy": '$remote_addr:$_ [$time_local] $_ $_ $_ $status $_ $_ $_ $_ $_ $_ ({$_} )({$_} )"$request"',
}
_SHAPES: Final = {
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
_APACHE: Final = {
    "a": "${client_ip}",
    "h": "${remote_addr}",
    "m": "${request_method}",
    "r": "${request}",
    "s": "${status}",
    "t": "[${time_local}]",
    "u": "${remote_user}",
    "U": "${uri}",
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
        pattern += f"({shape}){literal(literals[index])}"
    return Layout(re.compile(pattern, re.ASCII), names)


def _with_options(text: str) -> str:
    return re.escape(text).replace(r"\(", "(?:").replace(r"\)", ")?")


def _variable_for(directive: re.Match[str]) -> str:
    argument, letter = directive.groups()
    if not argument:
        return _APACHE.get(letter, "${_}")
    name = {"i": f"http_{argument}", "t": "time", "a": "remote_addr"}.get(letter, argument)
    return "${" + re.sub(r"[^a-z\d]", "_", name.lower()) + "}"


def layout_of(text: str) -> Layout:
    """Read an nginx `log_format` or an Apache `LogFormat`, as its configuration file spells it."""
    text = re.sub(r"^'|'\s+'|';?$", "", text.strip()).replace(r"\"", '"').replace(r"\t", "\t")
    return _compiled(text if _VARIABLE.search(text) else _DIRECTIVE.sub(_variable_for, text), re.escape)


LAYOUTS: Final = {maker: _compiled(text, _with_options) for maker, text in _KNOWN.items()}
