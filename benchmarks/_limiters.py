"""A keyed limiter of each algorithm, so slow to recover that its counters show every call of a run."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Final

import ratelimit

LIMIT: Final = 1000
PERIOD: Final = timedelta(days=365)

_CONSTRUCTORS: Final[dict[str, Callable[..., ratelimit.KeyedResultLimiter]]] = {
    "token_bucket": partial(ratelimit.KeyedTokenBucket, LIMIT, LIMIT, per=PERIOD),
    "leaky_bucket": partial(ratelimit.KeyedLeakyBucket, LIMIT, LIMIT, per=PERIOD),
    "fixed_window": partial(ratelimit.KeyedFixedWindow, LIMIT, PERIOD),
    "sliding_window": partial(ratelimit.KeyedSlidingWindow, LIMIT, PERIOD),
    "sliding_window_counter": partial(ratelimit.KeyedSlidingWindowCounter, LIMIT, PERIOD),
}


def keyed_limiter(algorithm: str, store: object) -> ratelimit.KeyedResultLimiter:
    return _CONSTRUCTORS[algorithm](store=store, name="api")
