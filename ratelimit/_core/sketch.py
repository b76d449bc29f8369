"""Finds the heaviest keys of a stream in bounded memory: the summary of Misra and Gries, which can be merged.

A key's weight is its count, less what trimming has taken from all keys alike. One trim takes the same amount
from more than CAPACITY keys, so all trims together take less than 1/CAPACITY of the stream from any one key.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Final, Self

CAPACITY: Final = 250
MOST_BYTES: Final = 32 * 1024
"""A sketch's keys fit in this many bytes. Of long ones it keeps fewer than CAPACITY, as its error shows."""


@dataclass(slots=True)
class Sketch:
    counts: dict[str, int] = field(default_factory=dict)
    """Each count is exact since its key last entered, and so never too high."""
    weights: dict[str, int] = field(default_factory=dict)
    error: int = 0
    """The most by which a count is too low. No key that is missing has a higher count."""

    @classmethod
    def of(cls, counts: dict[str, int]) -> Self:
        sketch = cls(counts, counts.copy())
        sketch.trim()
        return sketch

    def add(self, other: "Sketch") -> None:
        """The sketch grows until it is trimmed."""
        counts, weights, other_weights = self.counts, self.weights, other.weights
        for key, count in other.counts.items():
            counts[key] = counts.get(key, 0) + count
            weights[key] = weights.get(key, 0) + other_weights[key]
        self.error += other.error

    def trim(self) -> None:
        weights = self.weights
        ranked = sorted(weights, key=weights.__getitem__, reverse=True)
        sizes = accumulate(len(key.encode()) for key in ranked[:CAPACITY])
        if (kept := bisect_right(list(sizes), MOST_BYTES)) < len(ranked):
            cut = weights[ranked[kept]]
            self.weights = {key: weights[key] - cut for key in ranked[:kept]}
            self.counts = {key: self.counts[key] for key in self.weights}
            self.error += cut
