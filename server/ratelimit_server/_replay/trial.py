"""The limits on trial, and what each logged request is charged under them."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from ipaddress import IPv6Address, ip_network
from pathlib import Path
from typing import Final

from ratelimit._base import BadValueError, ConfigError, problem_of, quoted
from ratelimit._config import Value, read_engine_settings, read_yaml, suggestion
from ratelimit._core import ALGORITHM_NAMES, Limit
from ratelimit._engine import NamedCost, in_place_of, rule_from_text
from ratelimit._web import ForwardedRequest, PathTable, Request, by_address, by_forwarded
from ratelimit_server._config import Site, SiteRule, read_sites
from ratelimit_server._replay.errors import UnreadableError
from ratelimit_server._replay.fields import FORWARDED_FOR
from ratelimit_server._services import costs_of, matching_rules, path_readings

_LIMITER: Final = "limit"
_REMEMBERED: Final = 32_768
_LONGEST_REMEMBERED: Final = 400
"""Longer texts are not cached, so that the caches are bounded in bytes."""
_PRIVATE: Final = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 127.0.0.0/8 fc00::/7 ::1"
_NO_ADDRESS: Final = by_address(Request())
_OCTET: Final = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_is_own_key: Final = re.compile(rf"(?:{_OCTET}\.){{3}}{_OCTET}").fullmatch
"""It matches the addresses that `by_address` leaves as they are, since parsing one is slower than a line."""
_HOST_NAME: Final = re.compile(r"(?=.*[A-Za-z])\w[\w.-]{0,252}", re.ASCII)


class _Probe(Request):
    """Finds out what a key function reads."""

    def __init__(self) -> None:
        # For a private peer, `by_address` reads X-Forwarded-For too, though only to give advice.
        super().__init__(path="/probe", peer="100.0.0.1")
        self.asked: dict[str, None] = {}

    def _lines_of(self, name: str) -> list[str]:
        self.asked[name.lower()] = None
        return []


class Trial:
    def __init__(self, title: str, limiters: Mapping[str, Limit], site: Site, *, routes: bool) -> None:
        """Without `routes`, the site's one rule charges every request to its address."""
        self.title, self._site = title, site
        self.limiters = {rule.limiter: limiters[rule.limiter] for rule in site.rules}
        probe = _Probe()
        plain = Request(peer=probe.peer)
        self._keys_by_path = any([rule.key(probe) != rule.key(plain) for rule in site.rules])  # noqa: C419 - each is probed.
        matters = {
            "path": self._keys_by_path or not all(rule.paths.find("/") for rule in site.rules),
            "method": any(rule.methods for rule in site.rules),
        }
        self.request_parts = [part for part in matters if matters[part]]
        self.headers = tuple(probe.asked)
        """Keys are made of these headers."""
        self.unseen_headers = set(self.headers if routes else ())
        """No request has had these headers so far."""
        self._forwarders: set[str] = set()
        self._route = lru_cache(_REMEMBERED)(self._match)
        self._keyed = lru_cache(_REMEMBERED)(self._key)
        self.costs: Callable[[str, str, tuple[str, ...]], Sequence[NamedCost]] = (
            self._routed if routes else self._unrouted
        )
        """It gives a request's costs from its address, its request line and its values of `headers`."""

    def may_be_proxy(self, key: str) -> bool:
        """Whether the key is a private address, or a peer whose forwarded addresses were not believed."""
        if key in self._forwarders or key == _NO_ADDRESS:
            return True
        try:
            network = ip_network(key)
        except ValueError:
            return False
        return any(network.overlaps(ip_network(private)) for private in _PRIVATE.split())

    def _unrouted(self, address: str, request: str, headers: tuple[str, ...]) -> Sequence[NamedCost]:
        if headers[0] in ("", "-") and _is_own_key(address):
            return ((_LIMITER, address, 1),)
        return self._costs((0,), "/", address, headers)

    def _routed(self, address: str, request: str, headers: tuple[str, ...]) -> Sequence[NamedCost]:
        request = request.partition("?")[0]
        rules, path = (self._match if len(request) > _LONGEST_REMEMBERED else self._route)(request)
        return self._costs(rules, path, address, headers)

    def _costs(
        self, rules: tuple[int, ...], path: str, chain: str, values: tuple[str, ...]
    ) -> Sequence[NamedCost]:
        is_long = len(path) + len(chain) + sum(map(len, values)) > _LONGEST_REMEMBERED
        return (self._key if is_long else self._keyed)(rules, path, chain, values)

    def _match(self, request: str) -> tuple[tuple[int, ...], str]:
        """The indexes of the rules that apply, and the path if a key can depend on it."""
        method, _, target = ("", "", request) if request.startswith("/") else request.partition(" ")
        target = target.partition(" HTTP/")[0].strip()
        paths = path_readings(target.encode(errors="replace").decode("latin-1"))
        rules = matching_rules(self._site, method.upper(), paths)
        return tuple(map(self._site.rules.index, rules)), paths[0] if self._keys_by_path else "/"

    def _key(
        self, rules: tuple[int, ...], path: str, chain: str, values: tuple[str, ...]
    ) -> Sequence[NamedCost]:
        # Servers log "-" for a header that was not sent.
        sent = {name: text for name, text in zip(self.headers, values, strict=True) if text not in ("", "-")}
        self.unseen_headers.difference_update(sent)
        *hops, peer = chain.replace(",", " ").split() or [""]
        host = _host_name(peer)
        if host:
            # Keys are made of addresses, so a name gets an unassigned network while they are made.
            peer = str(IPv6Address(b"\x01" + hashlib.sha256(host.encode()).digest()[:15]))
        lines = [(name.encode(), text.encode(errors="replace")) for name, text in sent.items()]
        request = ForwardedRequest(
            "GET", path, f"{sent.get(FORWARDED_FOR, ','.join(hops))},{peer}", {"headers": lines}
        )
        costs = costs_of(map(self._site.rules.__getitem__, rules), request)
        if (hops or FORWARDED_FOR in sent) and len(self._forwarders) < _REMEMBERED:
            self._forwarders.add(host or by_address(request))
        if host:
            return [(name, key.replace(by_address(request), host), n) for name, key, n in costs]
        return costs


def _host_name(peer: str) -> str | None:
    """Return the peer's host name, or None if the text is an address or says that the peer had none."""
    if peer in ("-", "unix:") or by_address(Request(peer=peer[:_LONGEST_REMEMBERED])) != _NO_ADDRESS:
        return None
    if not _HOST_NAME.fullmatch(peer):
        raise UnreadableError(f"{quoted(peer)} is not an address or a host name" if peer else "no address")
    return peer.lower()


def trial_of_limit(text: str | None, algorithm: str | None, proxies: Sequence[str] = ()) -> Trial:
    """One limit for each client, behind private or named proxies. Without its text, nothing is denied."""
    algorithm = Value.from_text("--algorithm", algorithm).choice(ALGORITHM_NAMES) if algorithm else None
    given = Value.from_text("--limit", "1/second" if text is None else text)
    rule, shown = given.parsed(lambda text: rule_from_text(algorithm, None, text))
    limiter = Limit(_LIMITER, rule, text=shown, picks_algorithm=algorithm is None)
    if text is None:
        limiter = in_place_of(limiter, "unlimited", None)
    try:
        key = by_forwarded(*_PRIVATE.split(), "unix", *proxies)
    except BadValueError as error:
        raise ConfigError(f"--trusted-proxy: {problem_of(error)}") from None
    site = Site((SiteRule(_LIMITER, PathTable(True, {}), None, key),), 429, None)
    return Trial(f"{limiter.text} for each address", {_LIMITER: limiter}, site, routes=False)


def trial_of_site(config: Path, name: str | None) -> Trial:
    """Reads only the limiters and the sites, so the server's secrets and its store need not be at hand."""
    limiters = read_engine_settings(config, "memory").limiters
    listed = read_yaml(config).entries().get("sites")
    if not (sites := read_sites(listed, limiters) if listed else {}):
        raise ConfigError(f"{config} has no `sites`; add one, or try a single limit with --limit")
    if name is None:
        raise ConfigError(f"--config needs --site; use one of: {', '.join(sites)}")
    if name not in sites:
        raise ConfigError(f"--site: no site is named {quoted(name)}; {suggestion(name, sites)}")
    return Trial(f"the site {name}", limiters, sites[name], routes=True)
