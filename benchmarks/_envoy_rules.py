"""Matching a descriptor among 10,000 exact rules, against matching it among 10."""

import time
from collections.abc import Iterator

from benchmarks._measure import Figure, Round, compare, expect
from ratelimit_server._config.envoy.rules import DescriptorRule, Level


def _round(rules: int, calls: int) -> Round:
    level = Level([DescriptorRule("tenant", f"tenant-{index}") for index in range(rules)])
    # The same ten places in each list, first to last, so that only the number of rules differs.
    descriptors = [[("tenant", f"tenant-{(rules - 1) * (index % 10) // 9}")] for index in range(calls)]

    def matches_a_second() -> float:
        start = time.perf_counter()
        matched = sum(len(level.match(entries)) for entries in descriptors)
        elapsed = time.perf_counter() - start
        expect("descriptors matched", matched, calls)
        return calls / elapsed

    return matches_a_second


def run(quick: bool) -> Iterator[Figure]:
    pairs, calls = (1, 10_000) if quick else (7, 100_000)
    baseline = {"10 rules": _round(10, calls)}
    yield compare("Envoy match, 10,000 rules", _round(10_000, calls), baseline, pairs=pairs, target=0.8)
