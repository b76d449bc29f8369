"""A keyed take in memory, against the faster of `limits` and `throttled-py` on the same algorithm.

One thread takes from 10,000 keys that are already stored. Each peer uses its memory store and its ordinary
call, and the time of `limits` includes its expiry thread. Each key's counter must then show every call.
"""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, NamedTuple

import limits
import throttled

from benchmarks._limiters import LIMIT, PERIOD, keyed_limiter
from benchmarks._measure import Figure, Round, compare, expect
from ratelimit import MemoryStore

_KEYS: Final = [f"user:{index}" for index in range(10_000)]

# What each peer calls the algorithm, if it has it. The sliding window of throttled-py is the counter.
_PEERS: Final = {
    "token_bucket": {"throttled-py": "token_bucket"},
    "leaky_bucket": {"throttled-py": "leaking_bucket"},
    "fixed_window": {"throttled-py": "fixed_window", "limits": "fixed-window"},
    "sliding_window": {"limits": "moving-window"},
    "sliding_window_counter": {"throttled-py": "sliding_window", "limits": "sliding-window-counter"},
}


class _Contender(NamedTuple):
    take: Callable[[str], object]
    remaining: Callable[[str], int]


def _ours(algorithm: str) -> _Contender:
    limiter = keyed_limiter(algorithm, MemoryStore())
    return _Contender(limiter.take, lambda key: limiter.check(key).remaining)


def _limits(algorithm: str) -> _Contender:
    limiter = limits.strategies.STRATEGIES[algorithm](limits.storage.MemoryStorage())
    item = limits.RateLimitItemPerDay(LIMIT, PERIOD.days)
    return _Contender(partial(limiter.hit, item), lambda key: limiter.get_window_stats(item, key).remaining)


def _throttled(algorithm: str) -> _Contender:
    # Its default size would evict most of the keys.
    store = throttled.MemoryStore(options={"MAX_SIZE": 4 * len(_KEYS)})
    limiter = throttled.Throttled(using=algorithm, quota=throttled.per_duration(PERIOD, LIMIT), store=store)
    return _Contender(limiter.limit, lambda key: limiter.peek(key).remaining)


def _round(build: Callable[[str], _Contender], algorithm: str, passes: int) -> Round:
    def calls_a_second() -> float:
        take, remaining = build(algorithm)
        for key in _KEYS:
            take(key)
        keys = _KEYS * passes
        gc.collect()
        start = time.perf_counter()
        for key in keys:
            take(key)
        elapsed = time.perf_counter() - start
        # This also outlasts the expiry thread of `limits`, which would slow the next contender.
        expect(
            f"units used by each key of {algorithm}", {LIMIT - remaining(key) for key in _KEYS}, {1 + passes}
        )
        return len(keys) / elapsed

    return calls_a_second


def run(quick: bool) -> Iterator[Figure]:
    pairs, passes = (1, 1) if quick else (7, 5)
    builders = {"limits": _limits, "throttled-py": _throttled}
    for algorithm, peers in _PEERS.items():
        baselines = {peer: _round(builders[peer], name, passes) for peer, name in peers.items()}
        yield compare(
            f"take, {algorithm}", _round(_ours, algorithm, passes), baselines, pairs=pairs, target=None
        )
