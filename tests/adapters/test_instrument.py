"""The metrics wrapper."""

import inspect
import subprocess
import sys
import threading

import pytest
from prometheus_client import CollectorRegistry

import ratelimit
from ratelimit import MemoryStore, aio, limited
from ratelimit.metrics import instrument
from ratelimit_client import AsyncClient, Client
from tests.support.network import refusing_address
from tests.support.server import InProcessServer

INTERFACES = ratelimit.Limiter, ratelimit.ResultLimiter, ratelimit.KeyedLimiter, ratelimit.KeyedResultLimiter


class TakeOnly:
    def check(self, key, n=1): ...
    def take(self, key, n=1): ...


@pytest.fixture
def registry():
    return CollectorRegistry()


def counts(registry, name="calls_total"):
    samples = (sample for family in registry.collect() for sample in family.samples)
    return {
        " ".join(sample.labels.values()): sample.value
        for sample in samples
        if sample.name == f"ratelimit_limiter_{name}" and sample.value
    }


@pytest.mark.parametrize(
    "limiter", [ratelimit.TokenBucket(1, 1), aio.KeyedFixedWindow(1, 1), Client().keyed("api"), TakeOnly()]
)
def test_a_wrapper_has_exactly_the_interfaces_of_its_limiter(limiter, registry):
    def shape(one):
        names = "allow", "wait", "check", "take", "reset", "reset_all"
        methods = {name: getattr(one, name) for name in names if inspect.getattr_static(one, name, None)}
        return (
            [isinstance(one, interface) for interface in INTERFACES],
            {name: (inspect.signature(m), inspect.iscoroutinefunction(m)) for name, m in methods.items()},
            getattr(one, "limit", None),
            hasattr(one, "block"),
        )

    assert shape(instrument(limiter, "api", registry)) == shape(limiter)


@pytest.mark.parametrize("library", [ratelimit, aio])
def test_each_call_counts_once_by_how_it_ended_and_no_key_adds_a_series(library, registry, loop):
    api = instrument(library.KeyedSlidingWindow(1, 3600), "api", registry)
    series = sum(len(family.samples) for family in registry.collect())
    assert [loop.call(api.allow, key) for key in "aab"] == [True, False, True]
    assert loop.call(api.check, "c")
    assert not loop.call(api.take, "c", n=2)
    assert loop.call(api.wait, "c")
    with pytest.raises(ratelimit.WaitTimeoutError):
        loop.call(api.wait, "c", timeout=1)
    with pytest.raises(ValueError, match="must not be empty"):
        loop.call(api.take, "")
    once = "allow denied", "check allowed", "take denied", "take error", "wait allowed", "wait denied"
    assert counts(registry) == {"api allow allowed": 2} | {f"api {ending}": 1 for ending in once}
    assert sum(counts(registry, "duration_seconds_count").values()) == 8
    assert sum(len(family.samples) for family in registry.collect()) == series


def test_a_cancelled_wait_is_neither_a_denial_nor_an_error(registry):
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(ratelimit.WaitCancelledError):
        instrument(ratelimit.TokenBucket(1, 1), "api", registry).wait(cancel=cancel)
    assert counts(registry) == {}


def test_wrappers_share_a_registry_and_work_in_the_decorator(registry):
    for name in ("one", "two", "two"):
        limited(instrument(ratelimit.TokenBucket(1, 1), name, registry=registry))(dict)()
    assert counts(registry) == {"one wait allowed": 1, "two wait allowed": 2}


def test_a_remote_limiters_further_arguments_pass_through(registry, clock):
    with InProcessServer(MemoryStore(clock=clock)) as server, Client(server.address, timeout=20) as client:
        server.define("api", ("fixed_window", 1, 60))
        api = instrument(client.keyed("api"), "api", registry)
        assert [api.allow("k", request_id=name) for name in "aab"] == [True, True, False]


async def test_a_failure_policys_answers_count_as_degraded(registry):
    with refusing_address() as address:
        async with AsyncClient(address, on_error=lambda _: None) as client:
            api = instrument(client.keyed("api"), "api", registry)
            assert await api.allow("k") is True
            await api.take("k")
    assert counts(registry, "degraded_total") == {"api allow": 1, "api take": 1}


@pytest.mark.parametrize(("limiter", "name"), [("api", "api"), (TakeOnly(), ""), (TakeOnly(), None)])
def test_a_mistake_is_refused(limiter, name, registry):
    with pytest.raises(ValueError, match=r"^ratelimit: "):
        instrument(limiter, name, registry)


def test_the_library_and_its_middleware_load_no_prometheus_and_no_framework():
    program = "import sys, ratelimit.middleware; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "ratelimit._web.decorator" in loaded
    assert not loaded & {"grpc", "redis", "prometheus_client", "starlette", "flask", "django"}
