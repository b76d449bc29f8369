"""Chooses the keys that a full table gives up, so that a flood of new keys displaces only its own kind."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Final, cast

from ratelimit._core import State, weight_of

_PREFIX: Final = re.compile(r"(?:(?:@(?:route|shadow):)?[^:]*:([^:]*):)?")
"""A limit's key prefix, and its tag. A record's name has none."""
prefix_of: Final = cast("Callable[[str], re.Match[str]]", _PREFIX.match)
_SHARE: Final = 16
"""One choice takes this fraction of a limit's keys, because it must look at them all."""


def victims(
    states: Iterable[tuple[str, State]],
    new_name: str,
    new_state: State,
    is_spent: Callable[[str, State], bool],
) -> list[str]:
    """At least one of `states`, which are a fair sample of a table, the least recently used first.

    They are the lightest keys of the limit that has lately been the busiest. If those are spent and the new
    key is not, then the lightest of the largest limit, or of the new key's own, go instead.
    """
    by_prefix: defaultdict[str, list[tuple[str, State]]] = defaultdict(list)
    prefixes = []
    for item in states:
        prefixes.append(prefix := prefix_of(item[0])[0])
        by_prefix[prefix].append(item)
    own = prefix_of(new_name)[0]
    ((busiest, _),) = Counter([own, *prefixes[len(prefixes) // 2 :]]).most_common(1)
    largest = max(by_prefix, key=lambda prefix: len(by_prefix[prefix]))

    def lightest(prefix: str) -> list[tuple[str, State]]:
        weigh, items = weight_of(prefix_of(prefix)[1] or ""), by_prefix[prefix]
        return sorted(items, key=lambda item: weigh(item[1]))[: max(len(items) // _SHARE, 1)]

    candidates = [prefix for prefix in dict.fromkeys((busiest, largest, own)) if prefix in by_prefix]
    for prefix in () if is_spent(own, new_state) else candidates:
        if unspent := [name for name, state in lightest(prefix) if not is_spent(prefix, state)]:
            return unspent
    return [name for name, _ in lightest(candidates[0])]
