"""Every way to reach a limiter, behind one blocking interface.

A new store is one entry in STORES. A new way in, such as another listener, is one in ROUTES.
"""

import asyncio
import concurrent.futures
import threading
from contextlib import ExitStack, contextmanager

import pytest

import ratelimit
import ratelimit.aio
from ratelimit._waiting import waiting
from ratelimit.redis import RedisStore
from ratelimit_client import AsyncClient, Client
from tests.support.loop import LoopThread
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import START, unique_name
from tests.support.server import InProcessServer

MODES = ("sync", "async")
MODULES = {"sync": ratelimit, "async": ratelimit.aio}


def redis_store(target, clock=None, **options):
    """A RedisStore under its own prefix, patient enough for a busy machine, on `clock`."""
    store = RedisStore(target, **{"prefix": unique_name(), "timeout": PATIENCE, **options})
    if clock is not None:
        store._clock = clock
    return store


def asleep(count):
    """Return once exactly `count` waiters are queued in this process."""
    eventually(lambda: waiting() == count, f"{count} waiters")


def in_thread(function, *args, **kwargs):
    """A future for a call on a daemon thread, so that a stuck call cannot hang the run."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Waiter:
    """A `wait` that runs in the background."""

    def __init__(self, future, cancel, cancelled_error):
        self._future = future
        self._cancel = cancel
        self._cancelled_error = cancelled_error

    def done(self):
        return self._future.done()

    def result(self):
        return self._future.result(PATIENCE)

    def cancel(self):
        """Cancel the wait, and insist that it ends as a cancelled one should."""
        self._cancel()
        with pytest.raises(self._cancelled_error):
            self.result()


class Driver:
    """Calls a sync limiter, or an async one on `loop`, with `key` first if there is one."""

    def __init__(self, limiter, loop=None, key=()):
        self.limiter = limiter
        self._loop = loop
        self._key = key

    def on(self, key):
        return Driver(self.limiter, self._loop, (key,))

    def __getattr__(self, verb):
        method = getattr(self.limiter, verb)

        async def awaited(*args, **kwargs):
            return await method(*args, **kwargs)

        def call(*args, **kwargs):
            if self._loop is None:
                return method(*self._key, *args, **kwargs)
            return self._loop.call(awaited, *self._key, *args, **kwargs)

        return call

    def start(self, verb, *args, **kwargs):
        """A future for the call, which runs on a thread or a task of its own."""
        spawn = in_thread if self._loop is None else self._loop.submit
        return spawn(getattr(self.limiter, verb), *self._key, *args, **kwargs)

    def start_wait(self, *args, **kwargs):
        if self._loop is None:
            event = threading.Event()
            future = self.start("wait", *args, cancel=event, **kwargs)
            return Waiter(future, event.set, ratelimit.WaitCancelledError)

        # Cancelling the task, not its future, lets the future tell when the wait has really ended.
        task = concurrent.futures.Future()

        async def wait():
            task.set_result(asyncio.current_task())
            return await self.limiter.wait(*self._key, *args, **kwargs)

        def cancel():
            self._loop.call(task.result(PATIENCE).cancel)

        return Waiter(self._loop.submit(wait), cancel, concurrent.futures.CancelledError)


class Backend:
    """A store on a manual clock, and a route to it. Tests share one, under unique names."""

    def __init__(self, store, clock, loop):
        self.store = store
        self.clock = clock
        self.loop = loop

    def begin_test(self):
        """Move on to a whole hour, where every short window begins."""
        self.clock.advance(3600 - self.clock.now() % 3600)

    def limiter(self, rule, mode, *, keyed=True, name=None, fail="open"):
        limiter = self._build(rule, mode, keyed, name or unique_name(), fail)
        return Driver(limiter, self.loop if mode == "async" else None)

    def close(self):
        self.loop.call(self.store.aclose)
        self.store.close()


class Local(Backend):
    def _build(self, rule, mode, keyed, name, fail):
        return rule.build(MODULES[mode], keyed=keyed, store=self.store, name=name, fail=fail)


class Remote(Backend):
    def __init__(self, store, clock, loop):
        super().__init__(store, clock, loop)
        self.server = InProcessServer(store).start()
        # Failing closed keeps a lost call from passing for an allowed one.
        options = {"timeout": PATIENCE, "fail": "closed"}
        self.clients = {
            "sync": Client(self.server.address, **options),
            "async": loop.call(AsyncClient, self.server.address, **options),
        }

    def begin_test(self):
        super().begin_test()
        self.server.forget_limiters()

    def _build(self, rule, mode, keyed, name, fail):
        self.server.define(name, rule, fail)
        client = self.clients[mode]
        return client.keyed(name) if keyed else client.limiter(name)

    def close(self):
        for client in self.clients.values():
            self.loop.call(client.close)
        self.server.stop()
        super().close()


STORES = {
    "memory": lambda request, clock: ratelimit.MemoryStore(clock=clock),
    "redis": lambda request, clock: redis_store(request.getfixturevalue("redis_server").url, clock),
    "cluster": lambda request, clock: redis_store(request.getfixturevalue("redis_cluster").url, clock),
}
ROUTES = {"local": Local, "remote": Remote}


@contextmanager
def shared_backends():
    """Yield `get(request, store, route)`, which starts each backend once."""
    started = {}
    with ExitStack() as stack:
        loop = stack.enter_context(LoopThread())

        def get(request, store, route):
            if (store, route) not in started:
                clock = ratelimit.ManualClock(START)
                started[store, route] = ROUTES[route](STORES[store](request, clock), clock, loop)
                stack.callback(started[store, route].close)
            started[store, route].begin_test()
            return started[store, route]

        yield get
