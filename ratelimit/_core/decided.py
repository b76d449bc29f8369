"""The charges by which callers were allowed or denied, sorted once for all who count them."""

from collections import defaultdict
from collections.abc import Sequence

from ratelimit._core.charges import REQUIRED, Charge, Group, Outcome
from ratelimit._core.limit import Limit
from ratelimit._core.verdicts import Verdict


class Decided:
    __slots__ = ("granted", "others")

    def __init__(self, groups: Sequence[Group], outcomes: Sequence[Outcome]) -> None:
        granted: defaultdict[Limit, list[Charge]] = defaultdict(list)
        self.granted = granted
        """The usual kind, which can be counted in bulk: allowed, and charged by the store just now."""
        self.others: list[tuple[Charge, Verdict, Outcome]] = []
        for group, outcome in zip(groups, outcomes, strict=True):
            if (record := group.record) and record.amends:
                continue
            usual = outcome.admitted and not (record or outcome.error)
            index = -1  # Most groups have one charge, for which `enumerate` is slow to set up.
            for charge in group.charges:
                index += 1
                # A group is admitted only if all its required charges were allowed.
                if usual and charge.vote is REQUIRED and charge.mode.spends:
                    granted[charge.limit].append(charge)
                elif charge.mode.is_decision:
                    self.others.append((charge, outcome.verdicts[index], outcome))
