"""The algorithms as their definitions state them: slow, exact, and sharing no code with the library.

Times are seconds, as fractions. The model keeps every charge, and works each answer out afresh.
"""

import math
from fractions import Fraction

from tests.support.rules import BUCKETS

MICROSECOND = Fraction(1, 1_000_000)


class Model:
    def __init__(self, rule):
        self.algorithm = rule.algorithm
        self.capacity = rule.capacity
        self.period = Fraction(str(rule.period))
        self.rate = Fraction(str(rule.count)) / self.period
        self.charges = []

    def charge(self, now, n):
        self.charges.append((self._not_before_last_charge(now), n))

    def used(self, now):
        now = self._not_before_last_charge(now)
        if self.algorithm in BUCKETS:
            level, since = 0, 0
            for at, n in [*self.charges, (now, 0)]:
                level, since = max(0, level - (at - since) * self.rate) + n, at
            return level
        if self.algorithm == "sliding_window":
            return sum(n for at, n in self.charges if now - at < self.period)
        window = now // self.period
        if self.algorithm == "fixed_window":
            return self._count_in(window)
        still_to_run = window + 1 - now / self.period
        return self._count_in(window) + self._count_in(window - 1) * still_to_run

    def remaining(self, now):
        return max(0, math.floor(self.capacity - self.used(now)))

    def fits(self, now, n):
        return self.used(now) + n <= self.capacity

    def window_end(self, now):
        return (now // self.period + 1) * self.period

    def recovered_at(self):
        """The first microsecond from which nothing is used, with no more charges."""
        last = self.charges[-1][0]
        if self.algorithm in BUCKETS:
            return last + math.ceil(self.used(last) / self.rate / MICROSECOND) * MICROSECOND
        if self.algorithm == "sliding_window":
            return last + self.period
        return self.window_end(last) + (self.algorithm == "sliding_window_counter") * self.period

    def _count_in(self, window):
        return sum(n for at, n in self.charges if at // self.period == window)

    def _not_before_last_charge(self, now):
        return max(now, self.charges[-1][0]) if self.charges else now
