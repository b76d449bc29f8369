"""Cut off from its server, a client follows the policies that it last heard. Overload never admits."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from ratelimit import MemoryStore, Result, StoreError
from ratelimit.v1.keyed_result_limiter_service_pb2 import (
    KeyedResultLimiterServiceTakeRequest,
    KeyedResultLimiterServiceTakeResponse,
)
from ratelimit_client import AsyncClient, Client, Take
from ratelimit_client._remote import policies
from tests.support.backends import in_thread
from tests.support.network import silent_address
from tests.support.polling import PATIENCE, eventually
from tests.support.server import InProcessServer, settings_of

LIMITERS = {
    "api": {"algorithm": "token_bucket", "limit": "100/hour"},
    "login": {
        "algorithm": "token_bucket",
        "limit": "5/hour",
        "fail": "closed",
        "tiers": {"staff": "unlimited"},
    },
    "mail": {
        "algorithm": "sliding_window",
        "limit": "10/hour",
        "fail": "local",
        "local_share": 0.25,
        "tiers": {"pro": "20/hour"},
    },
}
OPEN, DENIED = Result(True, 0, degraded=True), Result(False, 0, retry_after=1, degraded=True)


@pytest.fixture
def server(clock):
    with InProcessServer(MemoryStore(clock=clock)) as server:
        server.serve(settings_of(LIMITERS).limiters)
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, timeout=PATIENCE) as client:
        yield client


HEARINGS = {
    "take": lambda client: client.keyed("login").take("ann"),
    "group": lambda client: client.check_all([("api", "ann"), ("login", "ann")]),
    "batch": lambda client: client.batch([Take("api", "ann"), Take("login", "ann")]),
    "reserve": lambda client: client.reserve([("login", "ann")]),
}


@pytest.mark.parametrize("way", HEARINGS)
def test_a_limiter_that_fails_closed_is_closed_without_its_server(server, client, way):
    HEARINGS[way](client)
    server.stop()
    assert client.keyed("login").take("bob") == DENIED
    assert client.batch([Take("api", "bob"), Take("login", "bob"), Take("unheard")]) == [OPEN, DENIED, OPEN]
    assert client.take_all([("api", "bob"), ("login", "bob")]).denied_by == ("login",)
    assert not client.reserve([("login", "bob")])
    with pytest.raises(StoreError):
        client.keyed("login").wait("bob")


def test_the_callers_choice_comes_before_what_was_heard(server, client):
    with Client(server.address, timeout=PATIENCE, fail="open") as chosen:
        for one in client, chosen:
            one.keyed("login", "mail").take("ann")
        server.stop()
        assert chosen.keyed("login").take("ann") == client.keyed("login", fail="open").take("ann") == OPEN
        assert client.keyed("mail", fail="closed").take("ann") == DENIED


def test_the_latest_policy_counts(server, client):
    client.keyed("api").take("ann")
    server.serve(settings_of({"api": LIMITERS["api"] | {"fail": "closed"}}).limiters)
    client.keyed("api").take("ann")
    server.stop()
    assert client.keyed("api").take("ann") == DENIED


def test_no_limit_for_one_key_or_tier_opens_no_other(server, client):
    login = client.keyed("login")
    client.set_override("login", "boss", "unlimited")
    assert all([login.take("ann"), login.take("boss"), login.take("ann", tier="staff")])
    server.stop()
    assert [login.take("bob"), login.take("bob", tier="staff")] == [DENIED, OPEN]


def test_a_cost_above_the_limit_that_was_heard_may_fit_another_keys(server, client):
    client.keyed("api", "mail").take("ann")
    server.stop()
    assert client.keyed("api").take("big", 500) == OPEN
    assert client.keyed("mail").take("big", 500).reason == "outage"


def test_a_local_policy_counts_a_share_for_each_key_and_tier_all_or_nothing(server, client):
    mail = client.keyed("mail")
    assert all([client.keyed("mail", "login").take("ann"), mail.take("ann", tier="pro")])
    server.stop()
    assert not client.keyed("mail", "login").take("ann")
    assert not client.take_all([("mail", "ann", 1), ("mail", "bob", 3)])
    assert mail.check("ann") == Result(True, 2, 2, degraded=True)
    answers = [mail.take("ann") for _ in range(3)]
    assert [(one.allowed, one.degraded) for one in answers] == [(True, True), (True, True), (False, True)]
    assert 3600 - PATIENCE < answers[2].retry_after <= 3600
    assert sum(mail.allow("bob", tier="pro") for _ in range(9)) == 5


def test_only_so_many_limiters_are_remembered(server, client, monkeypatch):
    monkeypatch.setattr(policies, "_MOST_HEARD", 2)
    client.keyed("login", "api", "mail").take("ann")
    server.stop()
    assert client.keyed("login").take("ann") == OPEN


BURSTS = {
    "take": (20_000, lambda client: client.keyed("api").take("ann")),
    "take_all": (1500, lambda client: client.take_all([("api", "ann"), ("api", "bob")])),
    "reserve": (1500, lambda client: client.reserve([("api", "ann")])),
    "batch": (20, lambda client: client.batch([Take("api", "ann")] * 1000)),
}


def flat(answers):
    return [one for answer in answers for one in (answer if isinstance(answer, list) else [answer])]


def watch_flight(client, monkeypatch):
    """Returns a list of how many items were in flight as each call left."""
    send, flying, totals = client._connection.send, {}, []

    async def counted(runtime, rpc, request):
        flying[id(request)] = len(getattr(request, "items", [request]))
        totals.append(sum(flying.copy().values()))
        try:
            return await send(runtime, rpc, request)
        finally:
            del flying[id(request)]

    monkeypatch.setattr(client._connection, "send", counted)
    return totals


@pytest.mark.parametrize("burst", BURSTS)
async def test_a_burst_of_tasks_leaves_little_by_little_and_gets_exactly_the_limit(
    server, monkeypatch, burst
):
    count, call = BURSTS[burst]
    async with AsyncClient(server.address, timeout=PATIENCE) as client:
        totals = watch_flight(client, monkeypatch)
        answers = flat(await asyncio.gather(*(call(client) for _ in range(count))))
    assert (sum(map(bool, answers)), any(one.degraded for one in answers)) == (100, False)
    assert max(totals) <= (3000 if burst in ("take", "batch") else 128)


def test_a_burst_of_threads_leaves_little_by_little(client, monkeypatch):
    (count, call), totals = BURSTS["batch"], watch_flight(client, monkeypatch)
    together = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        answers = flat(threads.map(lambda _: (together.wait(PATIENCE), call(client))[1], range(count)))
    assert sum(map(bool, answers)) == 100
    assert max(totals) <= 3000


async def test_a_deadline_does_not_start_while_the_rest_of_a_burst_holds_the_loop(server, monkeypatch):
    async with AsyncClient(server.address, timeout=PATIENCE) as client:
        totals = watch_flight(client, monkeypatch)

        async def last_of_the_burst():
            return len(totals)

        _, sent = await asyncio.gather(BURSTS["take_all"][1](client), last_of_the_burst())
    assert sent == 0


async def test_a_deadline_that_passes_while_the_loop_stands_still_admits_nothing():
    async def stall():
        for _ in range(10):
            await asyncio.sleep(0)
        time.sleep(0.3)  # noqa: ASYNC251

    with silent_address() as address:
        async with AsyncClient(address, timeout=0.2) as client:
            answer, _ = await asyncio.gather(client.keyed("api").take("ann"), stall())
    assert (answer.allowed, answer.reason) == (False, "overload")


@pytest.mark.parametrize("burst", BURSTS)
async def test_in_an_outage_queued_calls_are_answered_once_a_fresh_call_has_timed_out(monkeypatch, burst):
    count, call = BURSTS[burst]
    with silent_address() as address:
        async with AsyncClient(address, timeout=1) as client:
            totals = watch_flight(client, monkeypatch)
            answers = flat(await asyncio.gather(*(call(client) for _ in range(count))))
    assert all(one and one.degraded for one in answers)
    assert len(totals) <= 3 * {"take": 15, "batch": 3}.get(burst, 128)


@contextmanager
def scripted_server(answer):
    """Yields the address of a server that admits each take once `answer(key, context)` has returned."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def take(request, context):
                answer(KeyedResultLimiterServiceTakeRequest.FromString(request).key, context)
                return KeyedResultLimiterServiceTakeResponse(result={"allowed": True}).SerializeToString()

            return grpc.unary_unary_rpc_method_handler(take)

    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(pool, handlers=[Handler()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait(PATIENCE)


def test_a_missed_deadline_is_overload_while_the_server_answers_others_and_else_an_outage():
    def answer(key, context):
        if key == "slow":
            eventually(lambda: not context.is_active())

    with scripted_server(answer) as address, Client(address, timeout=1, fail="open") as client:
        api = client.keyed("api")
        slow = in_thread(api.take, "slow")
        eventually(lambda: (api.take("quick"), slow.done())[1])
        assert (slow.result(), slow.result().reason) == (DENIED, "overload")
        assert api.take("slow") == OPEN


@pytest.mark.parametrize("fail", ["open", "closed"])
def test_a_server_that_says_it_is_overloaded_denies_and_a_waiter_stays(fail):
    refusals = [1, 2]

    def answer(key, context):
        if refusals and refusals.pop():
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many")

    with scripted_server(answer) as address, Client(address, timeout=PATIENCE, fail=fail) as client:
        denial = client.keyed("api").take("ann")
        assert (denial, denial.reason) == (DENIED, "overload")
        assert client.keyed("api").wait("ann") == Result(True, 0)
