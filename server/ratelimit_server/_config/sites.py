"""Reads the `sites` of a configuration: which limiters a gateway's requests are charged to."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final, TypeAlias, cast

from ratelimit._base import quoted
from ratelimit._config import Value, suggestion
from ratelimit._core import MAX_CHARGES, Limit
from ratelimit._web import (
    HeaderStyle,
    PathTable,
    Request,
    by_address,
    by_forwarded,
    by_header,
    by_path,
    combine,
    read_methods,
)

TOKEN_HEADER: Final = "X-RateLimit-Token"
"""Holds the gateway's token, because `Authorization` is the visitor's."""

_NAME: Final = re.compile(r"\w[\w.-]*", re.ASCII)

_KeyFunction: TypeAlias = Callable[[Request], str]


@dataclass(frozen=True, slots=True)
class SiteRule:
    limiter: str
    paths: PathTable[bool]
    methods: frozenset[str] | None
    key: _KeyFunction


@dataclass(frozen=True, slots=True)
class Site:
    rules: tuple[SiteRule, ...]
    deny_status: int
    headers: HeaderStyle


def read_sites(listed: Value, limiters: Mapping[str, Limit]) -> dict[str, Site]:
    return {name: _read_site(name, value, limiters) for name, value in listed.entries().items()}


def _read_site(name: str, value: Value, limiters: Mapping[str, Limit]) -> Site:
    if not _NAME.fullmatch(name):
        raise value.error("a site's name is part of a URL; use letters, digits, `_`, `-` and `.`")
    fields = value.fields(("rules", "trusted_proxies", "deny_status", "headers"))
    rules = fields["rules"].items() if "rules" in fields else []
    if not 0 < len(rules) <= MAX_CHARGES:
        raise value.error(
            f"a site needs 1 to {MAX_CHARGES} `rules`, such as `- {{limiter: api, path: /api}}`"
        )
    address = _read_address(fields.get("trusted_proxies"))
    return Site(
        tuple(_read_rule(rule, limiters, address) for rule in rules),
        fields["deny_status"].parsed(_parse_status) if "deny_status" in fields else 429,
        _read_style(fields["headers"]) if "headers" in fields else "x",
    )


def _read_address(proxies: Value | None) -> _KeyFunction:
    if proxies is None or not (trusted := [item.text() for item in proxies.items()]):
        return by_address
    with proxies.blamed():
        return by_forwarded(*trusted)


def _parse_status(text: str) -> int:
    if not re.fullmatch(r"[45][0-9]{2}", text):
        raise ValueError(f"{quoted(text)} is not a status that denies; use 400 to 599, such as 403 for nginx")
    return int(text)


def _read_style(value: Value) -> HeaderStyle:
    style = value.choice(("x", "ietf", "both", "none"))
    return None if style == "none" else cast("HeaderStyle", style)


def _read_rule(value: Value, limiters: Mapping[str, Limit], address: _KeyFunction) -> SiteRule:
    fields = value.fields(("limiter", "path", "methods", "key"))
    if "limiter" not in fields:
        raise value.error("the limiter is missing; add `limiter: NAME`")
    if (name := fields["limiter"].text()) not in limiters:
        advice = suggestion(name, limiters) if limiters else "add it under `limiters`"
        raise fields["limiter"].error(f"no limiter is named {quoted(name)}; {advice}")
    if limiters[name].is_concurrency:
        raise fields["limiter"].error(
            f"{quoted(name)} limits concurrency, but a gateway never says when a request has ended"
        )
    return SiteRule(
        name,
        fields["path"].parsed(_paths_under) if "path" in fields else _paths_under("/"),
        _read_methods(fields["methods"]) if "methods" in fields else None,
        _read_key(fields["key"], address) if "key" in fields else address,
    )


def _paths_under(prefix: str) -> PathTable[bool]:
    return PathTable(None, {prefix: True})


def _read_methods(value: Value) -> frozenset[str] | None:
    names = [item.text() for item in ([value] if value.is_scalar else value.items())]
    with value.blamed():
        return read_methods(names)


def _read_key(value: Value, address: _KeyFunction) -> _KeyFunction:
    def parse(text: str) -> _KeyFunction:
        kind, colon, header = (part.strip() for part in text.partition(":"))
        if kind == "header" and colon:
            if header.lower() == TOKEN_HEADER.lower():
                raise ValueError(f"{TOKEN_HEADER} is the gateway's secret; name a header of the visitor's")
            return by_header(header, fallback=address)
        if (function := {"address": address, "path": by_path}.get(text)) is None:
            raise ValueError(f"unknown key {quoted(text)}; use address, path, header:NAME or a list of them")
        return function

    if value.is_scalar:
        return value.parsed(parse)
    if not (parts := [item.parsed(parse) for item in value.items()]):
        raise value.error("lists nothing; use address, path or header:NAME, or leave the key out")
    return combine(*parts)
