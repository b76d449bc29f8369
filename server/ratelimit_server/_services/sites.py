"""A gateway's question about one visitor's request: all rules that match are one group for the store."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple
from urllib.parse import unquote_to_bytes

from grpc import StatusCode

from ratelimit._adapters import Headers, Quota, Request, budget_of, quota_headers, resolved
from ratelimit._base import quoted
from ratelimit._core import TAKE, Group, Outcome, build_key
from ratelimit._engine import Cost
from ratelimit_server._calls import CallError, Scope, invalid
from ratelimit_server._config import Site

_FORWARDED: Final = "x-forwarded-method", "x-forwarded-uri", "x-forwarded-for"
_SCHEME_AND_HOST: Final = re.compile(r"\A[a-z][a-z0-9+.-]*://[^/]*", re.IGNORECASE)


class SitePlan(NamedTuple):
    site: Site
    groups: Sequence[Group]
    """One, or none if no rule matches."""

    def respond(self, outcomes: Sequence[Outcome]) -> tuple[int, Headers]:
        quotas = [
            Quota(verdict, charge.limit.name, charge.limit.rule.refill_time)
            for group, outcome in zip(self.groups, outcomes, strict=True)
            for charge, verdict in zip(group.charges, outcome.verdicts, strict=True)
        ]
        status = 200 if all(quota.verdict.allowed for quota in quotas) else self.site.deny_status
        return status, quota_headers(self.site.headers, quotas, ())


def plan_visit(scope: Scope, name: str, headers: Headers) -> SitePlan:
    """`headers` are those of the gateway's request, in Latin-1 and with lower-case names."""
    if (site := scope.settings.sites.get(name)) is None:
        raise CallError(StatusCode.NOT_FOUND, f"no site is named {quoted(name)}")
    if scope.token.narrowed:  # A token that falls short fails on every path, and so is noticed.
        for rule in site.rules:
            scope.planner.limiter(rule.limiter)
    request, paths = _visit(headers)
    budget = budget_of(request)
    costs: dict[Cost, None] = {}  # Rules that come to the same counter charge it once.
    for rule in site.rules:
        if (rule.methods is None or request.method in rule.methods) and any(map(rule.paths.find, paths)):
            key = rule.key(request)
            costs[rule.limiter, build_key(budget, key) if budget else key, 1] = None
    return SitePlan(site, [Group(scope.planner.charges(list(costs), TAKE, ""))] if costs else [])


def _visit(headers: Headers) -> tuple[Request, set[str]]:
    """The request as the gateway received it, and each path that an app may take it for."""
    methods, targets, chain = ([text for sent, text in headers if sent == name] for name in _FORWARDED)
    # Of two lines, one may be the visitor's own.
    if len(methods) != 1 or len(targets) != 1 or not (methods[0] and targets[0] and any(chain)):
        raise invalid("the gateway must set X-Forwarded-For, one X-Forwarded-Method and one X-Forwarded-Uri")
    # The gateway writes the last hop, which is its own peer.
    earlier, _, peer = ",".join(chain).rpartition(",")
    own = [*(line for line in headers if line[0] != "x-forwarded-for"), ("x-forwarded-for", earlier)]
    # Servers disagree on whether `#` ends a path, and on whether `..` is resolved before `%2F` is decoded.
    whole = _SCHEME_AND_HOST.sub("", targets[0].partition("?")[0])
    cut = whole.partition("#")[0]
    readings = {whole, cut}
    readings |= {"/" + "/".join(resolved(path)) for path in readings if "%" in path}
    return Request(methods[0].upper(), _decoded(cut), peer=peer, headers=own), set(map(_decoded, readings))


def _decoded(path: str) -> str:
    return unquote_to_bytes(path.encode("latin-1")).decode(errors="replace")
