"""Redis stores for one test, and steady load on them."""

import asyncio
import itertools
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

from tests.support.backends import MODES, MODULES, Driver, in_thread, redis_store
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import Rule

TEN = Rule("token_bucket", 10, 3600)


class Stores:
    """Their clock stands still, so nothing refills. What they report gathers in `errors`."""

    def __init__(self, loop, clock, prefix):
        self.loop = loop
        self.errors = []
        self._options = {"clock": clock, "prefix": prefix, "on_error": self.errors.append}
        self._opened = []

    def open(self, target, **options):
        self._opened.append(redis_store(target, **{**self._options, **options}))
        return self._opened[-1]

    def limiter(self, store, mode, rule=TEN, name="api", **options):
        built = rule.build(MODULES[mode], store=store, name=name, **options)
        return Driver(built, self.loop if mode == "async" else None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for store in self._opened:
            self.loop.call(store.aclose)
            store.close()


def exact_again(limiter, key):
    """The first answer about `key` that comes from Redis."""
    return eventually(lambda: [a for a in [limiter.check(key)] if not a.degraded], "an exact answer")[0]


class Load:
    """Threads on one store and tasks on another keep taking from `keys`, until the block ends."""

    LIMIT = 100_000
    _THREADS, _TASKS = 2, 6
    _PAUSE = 0.005

    def __init__(self, stores, url, keys=("key",), timeout=PATIENCE):
        rule = Rule("token_bucket", self.LIMIT, 3600)
        self._loop = stores.loop
        self._limiters = [stores.limiter(stores.open(url, timeout=timeout), mode, rule) for mode in MODES]
        self._keys = keys
        self._answers = defaultdict(list)
        self._stop = threading.Event()

    def __enter__(self):
        self._start()
        self.await_exact_answers()
        return self

    def __exit__(self, *_):
        self._finish()

    @contextmanager
    def paused(self):
        self._finish()
        yield
        self._start()

    def _start(self):
        self._stop.clear()
        self._callers = [in_thread(self._call) for _ in range(self._THREADS)]
        self._callers += [self._loop.submit(self._call_async) for _ in range(self._TASKS)]

    def _finish(self):
        self._stop.set()
        for caller in self._callers:
            caller.result(PATIENCE)

    def _keys_until_stopped(self):
        return itertools.takewhile(lambda _: not self._stop.is_set(), itertools.cycle(self._keys))

    def _call(self):
        for key in self._keys_until_stopped():
            self._answers["sync", key].append(self._limiters[0].take(key))
            time.sleep(self._PAUSE)

    async def _call_async(self):
        for key in self._keys_until_stopped():
            self._answers["async", key].append(await self._limiters[1].limiter.take(key))
            await asyncio.sleep(self._PAUSE)

    def _await_each(self, keys, degraded, count):
        streams = [self._answers[mode, key] for mode in MODES for key in keys or self._keys]
        starts = [len(stream) for stream in streams]

        def seen():
            return all(
                sum(answer.degraded == degraded for answer in stream[start:]) >= count
                for stream, start in zip(streams, starts, strict=True)
            )

        eventually(seen, f"answers with degraded={degraded}", pause=self._PAUSE)

    def await_exact_answers(self, *keys):
        """More of them than there are callers, so some were asked for after this call."""
        self._await_each(keys, False, self._TASKS + 1)

    def await_degraded_answers(self, *keys):
        self._await_each(keys, True, 1)

    def _answers_for(self, keys):
        return [answer for mode in MODES for key in keys for answer in self._answers[mode, key]]

    def degraded(self, *keys):
        return sum(answer.degraded for answer in self._answers_for(keys or self._keys))

    def forget(self):
        self._answers.clear()

    def assert_within_the_limit(self):
        """Use each key up. No unit was granted twice, and only a degraded call can have wasted one."""
        limiter = self._limiters[0]
        for key in self._keys:
            granted = [answer.remaining for answer in self._answers_for([key]) if not answer.degraded]
            assert len(set(granted)) == len(granted) > 0
            rest = exact_again(limiter, key).remaining
            assert [limiter.allow(key, rest), limiter.allow(key)] == [True, False]
            assert self.LIMIT - self.degraded(key) <= len(granted) + rest <= self.LIMIT
