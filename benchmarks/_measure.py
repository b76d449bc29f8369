"""What every benchmark reports, and the one way in which speeds are compared."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import TypeAlias

Round: TypeAlias = Callable[[], float]
"""Does a fixed amount of work, checks that it was done, and returns calls a second."""


class BenchmarkError(Exception):
    """A benchmark could not run, or its calls were not really decided, so it has no figure."""


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    target: str
    met: bool | None
    baseline: str = ""
    ratio: str = ""
    number: float = 0.0
    """The calls a second that `value` shows."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise BenchmarkError(f"{what}: expected {wanted!r}, found {found!r}")


def compare(
    name: str, subject: Round, baselines: Mapping[str, Round], *, pairs: int, target: float | None
) -> Figure:
    """The median ratio of the subject to the fastest baseline, over rounds that ran side by side.

    A machine's speed drifts, so only neighbouring rounds are compared, and the order flips each time.
    """
    rates: dict[Round, list[float]] = {contender: [] for contender in (subject, *baselines.values())}
    for pair in range(pairs):
        for contender in reversed(rates) if pair % 2 else rates:
            rates[contender].append(contender())
    fastest = max(baselines, key=lambda baseline: median(rates[baselines[baseline]]))
    ours, theirs = rates[subject], rates[baselines[fastest]]
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return Figure(
        name,
        value=f"{median(ours):,.0f}/s",
        baseline=f"{median(theirs):,.0f}/s, {fastest}",
        ratio=f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        target=f">= {target:g}x" if target else "",
        number=median(ours),
        met=median(ratios) >= target if target else None,
    )
