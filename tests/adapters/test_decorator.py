"""`@limited`, on plain and async functions."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import pytest

import ratelimit
from ratelimit import MemoryStore, RateLimitExceededError, WaitTimeoutError, aio, limited
from tests.support.backends import asleep


def fetch(user, pages=1):
    return f"{pages} for {user}"


async def fetch_async(user, pages=1):
    return fetch(user, pages)


async def stream():
    yield


@pytest.fixture(params=[(ratelimit, fetch), (aio, fetch_async)], ids=["sync", "async"])
def limit(request, clock, loop):
    """Gives the function under a limit of 2 a minute, as a plain one."""
    library, function = request.param

    def decorate(**options):
        algorithm = library.KeyedSlidingWindow if "key" in options else library.SlidingWindow
        wrapper = limited(algorithm(2, 60, store=MemoryStore(clock=clock)), **options)(function)
        assert (wrapper.__name__, inspect.signature(wrapper)) == (function.__name__, inspect.signature(fetch))
        assert inspect.iscoroutinefunction(wrapper) == (library is aio)
        return lambda *args, **kwargs: loop.call(wrapper, *args, **kwargs)

    return decorate


def test_a_call_waits_for_room(limit, clock):
    call = limit(cost=2)
    call("ann")
    with ThreadPoolExecutor() as threads:
        held = threads.submit(call, "bob")
        asleep(1)
        clock.advance(60)
        assert held.result() == "1 for bob"


def test_a_wait_ends_at_its_timeout(limit):
    call = limit(key="all", cost=2, timeout=5)
    call("ann")
    with pytest.raises(WaitTimeoutError):
        call("bob")


@pytest.mark.parametrize("user", ["ann", "", "a" * 5000, 42], ids=["plain", "empty", "huge", "number"])
def test_without_waiting_a_denial_is_raised_with_its_result(limit, user):
    call = limit(key=lambda user, pages: user, cost=lambda user, pages: pages, wait=False)
    assert call(user, pages=2) == f"2 for {user}"
    with pytest.raises(RateLimitExceededError) as raised:
        call(user, 1)
    assert (type(raised.value.result), raised.value.result.retry_after) == (ratelimit.Result, 60)
    assert (call("bob", 1), call(user, 0)) == ("1 for bob", f"0 for {user}")


@pytest.mark.parametrize(
    ("limiter", "options", "function", "complaint"),
    [
        (aio.FixedWindow(1, 1), {}, fetch, "a plain function needs a sync limiter"),
        (ratelimit.FixedWindow(1, 1), {}, fetch_async, "an async function needs an async limiter"),
        (ratelimit.KeyedFixedWindow(1, 1), {}, fetch, "without a key needs a single limiter"),
        (ratelimit.FixedWindow(1, 1), {"key": "k"}, fetch, "with a key needs a keyed limiter"),
        (ratelimit.FixedWindow(1, 1), {"wait": 5}, fetch, "seconds go in timeout"),
        (ratelimit.FixedWindow(1, 1), {"wait": False, "timeout": 5}, fetch, "no meaning"),
        (ratelimit.FixedWindow(1, 1), {"cost": -1}, fetch, "must not be negative"),
        (aio.FixedWindow(1, 1), {}, stream, "async generator"),
        (fetch, {}, fetch, "needs a limiter"),
    ],
)
def test_a_mistake_is_refused_where_the_function_is_defined(limiter, options, function, complaint):
    with pytest.raises(ValueError, match=f"^ratelimit: .*{complaint}"):
        limited(limiter, **options)(function)


def test_calls_whose_key_function_raises_share_a_budget(limit):
    call = limit(key=lambda user: user.id, cost=2, wait=False)
    assert call("ann") == "1 for ann"
    with pytest.raises(RateLimitExceededError):
        call("bob")


@pytest.mark.parametrize("key", [lambda user: user, attrgetter("title")], ids=["lambda", "built in"])
def test_a_key_function_that_cannot_take_the_arguments_is_an_error(limit, key):
    with pytest.raises(TypeError, match="argument"):
        limit(key=key)("ann", 2)


def test_a_type_error_inside_a_key_function_is_not_taken_for_that(limit):
    assert limit(key=lambda user: user + 1)("ann") == "1 for ann"


def test_a_constant_that_is_no_key_is_refused(limit):
    with pytest.raises(TypeError, match="not object"):
        limit(key=object())


def test_a_generator_holds_its_slot_until_it_ends_or_is_dropped():
    client = ratelimit.EmbeddedClient({"limiters": {"slots": {"algorithm": "concurrency", "limit": 1}}})

    @limited(client.limiter("slots"), wait=False)
    def uses():
        yield client.inspect("slots").used
        yield client.inspect("slots").used

    assert list(uses()) == [1, 1]
    uses()
    assert client.inspect("slots").used == 0


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("library", [ratelimit, aio])
def test_a_slot_is_held_until_the_function_ends(library, wait, loop):
    config, store = {"limiters": {"slots": {"algorithm": "concurrency", "limit": 1}}}, MemoryStore()
    watcher = ratelimit.EmbeddedClient(config, store=store)

    def used(divisor):
        return watcher.inspect("slots").used / divisor

    async def used_async(divisor):
        return used(divisor)

    slots = library.EmbeddedClient(config, store=store).limiter("slots")
    call = limited(slots, wait=wait)(used_async if library is aio else used)
    with pytest.raises(ZeroDivisionError):
        loop.call(call, 0)
    assert (used(1), loop.call(call, 1), used(1)) == (0, 1, 0)
