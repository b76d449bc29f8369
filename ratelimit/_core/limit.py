"""A limit: a rule, under a name, with a failure policy."""

import copy
import itertools
from typing import Literal, TypeAlias, get_args
from urllib.parse import quote

from ratelimit._base import BadValueError
from ratelimit._core.algorithms.concurrency import CONCURRENCY
from ratelimit._core.algorithms.step import Rule
from ratelimit._core.rules import scaled

Policy: TypeAlias = Literal["open", "closed", "local"]

_unnamed = itertools.count()


class Limit:
    """A rule, the name under which a store counts it, and what answers when the store cannot."""

    __slots__ = (
        "fail", "fallback", "is_concurrency", "key_prefix", "label", "local_share",
        "name", "rule", "shadow", "tier",
    )  # fmt: skip

    def __init__(
        self, name: str | None, rule: Rule, fail: str = "open", local_share: float = 1.0, shadow: bool = False
    ) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise BadValueError(f"a name must be non-empty text, not {name!r}")
        if fail not in get_args(Policy):
            raise BadValueError(f"fail must be 'open', 'closed' or 'local', not {fail!r}")
        if not (isinstance(local_share, int | float) and 0 < local_share <= 1):
            raise BadValueError(f"local_share must be above 0 and at most 1, not {local_share!r}")
        self.name = name or ""
        self.label = self.name
        """What its keys are listed under among the top keys."""
        self.tier = ""
        """The tier of its limiter that it stands for, if any."""
        self.rule = rule
        self.is_concurrency = rule.algorithm is CONCURRENCY
        """Whether its units are held by reservations, and not spent."""
        self.fail = fail
        self.shadow = shadow
        self.local_share = local_share
        # Quoting leaves no separator, brace or wildcard in a name. The tag keeps a changed algorithm
        # from reading another's state.
        stem = quote(name, safe="") if name else f"#{next(_unnamed)}"
        self.key_prefix = f"{stem}:{rule.algorithm.tag}:"
        self.fallback = Limit(name, scaled(rule, local_share)) if fail == "local" else None

    def under(self, rule: Rule) -> "Limit":
        """The same counters, judged by another rule of the same algorithm."""
        other = copy.copy(self)
        other.rule, other.fallback = (
            rule,
            self.fallback and self.fallback.under(scaled(rule, self.local_share)),
        )
        return other

    @classmethod
    def reserved(cls, label: str, variant: int, rule: Rule) -> "Limit":
        """A limit of the server's own, in a space that no name leads to, because quoting escapes "@"."""
        limit = cls(f"{label}{variant}", rule)
        limit.name, limit.key_prefix = f"@{label}", f"@{limit.key_prefix}"
        return limit
