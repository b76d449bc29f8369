"""One description of a limit, for local limiters, servers and the model alike."""

import uuid
from typing import NamedTuple

BUCKETS = ("token_bucket", "leaky_bucket")
WINDOWS = ("fixed_window", "sliding_window", "sliding_window_counter")
ALGORITHMS = BUCKETS + WINDOWS

SECOND = 1_000_000
"""In microseconds, which are the unit of stored time."""

START = 1_800_000_000
"""Where test clocks begin: a whole hour, so that short windows begin there too."""


def unique_name():
    return f"t{uuid.uuid4().hex[:12]}"


def limiter_class(module, algorithm, *, keyed):
    """The class for `algorithm` in `ratelimit` or `ratelimit.aio`."""
    return getattr(module, ("Keyed" if keyed else "") + algorithm.title().replace("_", ""))


class Rule(NamedTuple):
    """`count` units every `period` seconds. Only buckets have a `burst`."""

    algorithm: str
    count: float
    period: float
    burst: int | None = None

    @property
    def capacity(self):
        return self.count if self.burst is None else self.burst

    def build(self, module, *, keyed=True, **options):
        cls = limiter_class(module, self.algorithm, keyed=keyed)
        if self.algorithm in BUCKETS:
            return cls(self.count, self.capacity, per=self.period, **options)
        return cls(self.count, self.period, **options)
