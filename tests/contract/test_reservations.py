"""Reservations and concurrency limits, through the SDK and a real server."""

import asyncio

import grpc
import pytest

import ratelimit
from ratelimit import RateLimitExceededError, WaitTimeoutError
from ratelimit.v1 import reservation_service_pb2 as api
from ratelimit.v1.reservation_service_pb2_grpc import ReservationServiceStub
from ratelimit_client import AsyncClient, Client, InvalidRequestError
from tests.support.backends import asleep, in_thread, serving, shutting_out, site_fixture
from tests.support.internals import ReservationId, memory_module
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS
from tests.support.server import InProcessServer, settings_of

site = site_fixture()

LIMITERS = {
    "rpm": {"algorithm": "fixed_window", "limit": "10/hour"},
    "tpm": {"algorithm": "sliding_window", "limit": "1000/hour"},
    "slots": {"algorithm": "concurrency", "limit": 2},
    "trial": {"algorithm": "fixed_window", "limit": "5/hour", "shadow": True},
    **{algorithm: {"algorithm": algorithm, "limit": "1000/hour"} for algorithm in ALGORITHMS},
}
JOB = ("rpm", "tpm", "slots")


@pytest.fixture
def client(site):
    return site.serve(LIMITERS)


def job(keys, tokens=300):
    return list(zip(JOB, keys, (1, tokens, 1), strict=True))


def used(client, keys):
    return [client.inspect(name, key).used for name, key in zip(JOB, keys, strict=True)]


@pytest.fixture
def stub_of():
    channels = []

    def stub_of(server):
        channels.append(grpc.insecure_channel(server.address))
        return ReservationServiceStub(channels[-1])

    yield stub_of
    for channel in channels:
        channel.close()


def test_late_costs_correct_a_budget_on_every_algorithm(site, client):
    for name in ALGORITHMS:
        charges = [(name, site.key, 300), ("trial", site.keys[1])]
        racing = [in_thread(client.reserve, charges) for _ in range(10)]
        first, second, _ = (held for future in racing if (held := future.result(PATIENCE)))
        budget = client.keyed(name)
        assert (first.settle({name: 100}), budget.check(site.key).remaining) == (True, 300)
        assert (first.settle({name: 0}), budget.check(site.key).remaining) == (False, 300)
        assert second.settle({name: 900})
        assert (client.inspect(name, site.key).used, budget.allow(site.key)) == (1300, False)


def test_later_calls_wait_out_a_debt(site, client):
    client.reserve([("token_bucket", site.key, 100)]).settle({0: 1300})
    budget = client.keyed("token_bucket")
    assert budget.take(site.key, 200).retry_after == 1800
    site.clock.advance(1800)
    assert budget.take(site.key, 200)


def test_a_refund_never_credits_a_later_window_or_overfills_a_bucket(site, client):
    charges = [(name, site.keys[index % 3], 600) for index, name in enumerate(ALGORITHMS)]
    held = client.reserve(charges, ttl=3 * 3600)
    site.clock.advance(2 * 3600)
    assert client.take_all(charges)
    assert held.cancel()
    assert [result.remaining for result in client.check_all(charges).results] == [400] * 5


def test_a_denied_reservation_takes_nothing_and_cannot_be_entered(site, client):
    assert client.reserve(job(site.keys, 900))
    denied = client.reserve(job(site.keys))
    assert (bool(denied), denied.denied_by, denied.retry_after, denied.id) == (False, ("tpm",), 3600, None)
    with pytest.raises(RateLimitExceededError), denied:
        pytest.fail("the block ran")
    assert [denied.settle(), denied.cancel(), denied.renew()] == [False] * 3
    assert used(client, site.keys) == [1, 900, 1]


def test_cancel_returns_all_and_settle_leaves_what_it_does_not_name(site, client):
    assert client.reserve(job(site.keys)).cancel()
    assert used(client, site.keys) == [0, 0, 0]
    assert client.reserve(job(site.keys)).settle({"tpm": 0, "slots": 7})
    assert used(client, site.keys) == [1, 0, 0]


def test_leaving_a_block_frees_the_slots_and_keeps_the_charges(site, client):
    with client.reserve(job(site.keys)):
        assert used(client, site.keys) == [1, 300, 1]
    with pytest.raises(KeyError), client.reserve(job(site.keys)):
        raise KeyError
    assert used(client, site.keys) == [2, 600, 0]


def test_the_ttl_frees_the_slots_and_keeps_the_charges_unless_it_is_renewed(site, client):
    abandoned, long = (client.reserve(job(site.keys), ttl=30) for _ in range(2))
    start = site.clock.now()
    site.clock.advance(29.999)
    assert client.reserve(job(site.keys)).denied_by == ("slots",)
    assert (long.renew(60), long.renew(1)) == (True, True)
    assert (abandoned.expires_at, long.expires_at) == pytest.approx((start + 30, start + 89.999), abs=1e-4)
    site.clock.advance(0.001)
    assert [abandoned.renew(), abandoned.cancel()] == [False, False]
    assert used(client, site.keys) == [2, 600, 1]
    site.clock.advance(59)
    assert long.cancel()
    assert used(client, site.keys) == [1, 300, 0]


def test_a_waiter_gets_a_freed_slot_though_no_ttl_has_passed(site, client):
    held, _ = (client.reserve(job(site.keys), ttl=600) for _ in range(2))
    with pytest.raises(WaitTimeoutError):
        client.reserve(job(site.keys), wait=0)
    waiter = in_thread(client.reserve, job(site.keys), wait=PATIENCE)
    asleep(1)
    held.settle()
    assert waiter.result(PATIENCE).id
    assert used(client, site.keys) == [3, 900, 2]


def test_a_plain_take_of_slots_points_to_reserve(site, client):
    with pytest.raises(InvalidRequestError, match="use `reserve`"):
        client.keyed("slots").take(site.key)
    with pytest.raises(InvalidRequestError, match="use `reserve`"):
        client.take_all(job(site.keys))
    assert used(client, site.keys) == [0, 0, 0]


def test_only_failed_logins_count(site, client):
    for _ in range(3):
        assert client.reserve([("tpm", site.key, 500)]).cancel()
    guesses = [in_thread(client.reserve, [("tpm", site.key, 500)]) for _ in range(6)]
    assert sum(bool(guess.result(PATIENCE)) for guess in guesses) == 2


def test_a_shadow_limiter_never_denies_and_gets_back_only_what_it_counted(site, client):
    counted, excused = (client.reserve([*job(site.keys), ("trial", site.keys[2], 4)]) for _ in range(2))
    assert excused.cancel()
    assert client.inspect("trial", site.keys[2]).used == 4
    assert counted.settle({"trial": 1})
    assert client.inspect("trial", site.keys[2]).used == 1


def test_resets_spare_what_is_held(site, client):
    held = client.reserve(job(site.keys))
    for name, key, _ in job(site.keys):
        client.keyed(name).reset(key)
    client.keyed("slots").reset_all()
    assert used(client, site.keys) == [0, 0, 1]
    site.clock.advance(1)
    assert client.reserve(job(site.keys, 100))
    assert held.cancel()
    assert used(client, site.keys) == [1, 100, 1]


def test_an_altered_or_invented_id_settles_nothing(site, client, stub_of):
    held = client.reserve(job(site.keys))

    def cancel(text):
        return client.reservation(str(text)).cancel()

    real = ReservationId.parse(held.id)
    larger = real._replace(costs=[real.costs[0], (*real.costs[1][:2], 1000), *real.costs[2:]])
    parts = (
        real._replace(secret=bytes(16)),
        real._replace(name="0" * 32),
        real._replace(costs=real.costs[:1]),
    )
    assert [cancel(forged) for forged in (*parts, larger)] == [False] * 4
    for text in "", "r", "\xe9", held.id[:40], held.id[1:], f"{held.id[:9]}!{held.id[9:]}":
        with pytest.raises(InvalidRequestError, match="not a reservation's id"):
            cancel(text)
    assert used(client, site.keys) == [1, 300, 1]
    assert [cancel(held.id), cancel(held.id)] == [True, False]


def test_wrong_costs_are_refused_and_leave_the_reservation_open(request, backends, stub_of):
    backend = backends(request, "memory", "remote")
    client = backend.serve(LIMITERS)
    held = client.reserve([("tpm", "a", 5), ("tpm", "b", 5)])
    for costs, problem in ({"rpm": 1}, "no charge"), ({"tpm": 1}, "its index"), ({0: -1}, "0 or more"):
        with pytest.raises(ValueError, match=problem):
            held.settle(costs)
    stub = stub_of(backend.server)
    for costs, problem in (
        ([(2, 1)], "no charge 2"),
        ([(0, 1), (0, 2)], "two costs"),
        ([(0, -1)], "0 or more"),
    ):
        wire = [api.Cost(index=index, n=n) for index, n in costs]
        with pytest.raises(grpc.RpcError, match=problem):
            stub.Settle(api.ReservationServiceSettleRequest(reservation_id=held.id, costs=wire))
    with pytest.raises(InvalidRequestError, match="at most 24 hours"):
        held.renew(86_401)
    assert held.settle({1: 2})
    assert [client.inspect("tpm", key).used for key in "ab"] == [5, 2]


@pytest.mark.parametrize("fixture", ["redis_server", "redis_cluster"])
def test_another_replica_settles(request, fixture, stores, stub_of):
    url = request.getfixturevalue(fixture).url
    with serving(stores.open(url), LIMITERS) as client, InProcessServer(stores.open(url)) as replica:
        replica.serve(settings_of(LIMITERS).limiters)
        held = client.reserve(job("abc"))
        settle = api.ReservationServiceSettleRequest(reservation_id=held.id, costs=[api.Cost(index=1, n=7)])
        assert stub_of(replica).Settle(settle).settled
        assert not held.cancel()
        assert used(client, "abc") == [1, 7, 0]


def test_a_full_store_evicts_no_reservation_and_refuses_more_than_it_can_hold(clock, monkeypatch):
    with serving(ratelimit.MemoryStore(max_keys=2, clock=clock), LIMITERS) as client:
        held = [client.reserve([("slots", key, 2)]) for key in "abcd"]
        for key in "efgh":
            client.keyed("rpm").take(key, request_id=key)
        assert not any(client.reserve([("slots", key)]) for key in "abcd")
        monkeypatch.setattr(memory_module, "MAX_HELD", 8)
        for limiter in "slots", "rpm":
            refused = client.reserve([(limiter, "new")])
            assert (bool(refused), refused.degraded, refused.reason) == (False, True, "overload")
            assert client.inspect(limiter, "new").used == 0
        assert all(reservation.settle() for reservation in held)
        assert client.reserve([("slots", "a")]).id


@pytest.mark.parametrize("fail", ["open", "closed"])
def test_without_a_server_the_policy_answers_and_nothing_is_sent_later(fail):
    errors = []
    with Client(f"127.0.0.1:{free_port()}", fail=fail, on_error=errors.append) as client:
        held = client.reserve(job("abc"))
        assert (bool(held), held.degraded, held.id) == (fail == "open", True, None)
        assert [held.renew(), held.cancel(), held.settle(), len(errors)] == [False, False, False, 1]


def test_in_an_outage_nothing_is_refunded_and_a_settle_can_be_repeated_afterwards(stores):
    limiters, errors = {**LIMITERS, "tpm": {**LIMITERS["tpm"], "fail": "local"}}, []
    with RedisServer() as redis, serving(stores.open(redis.url), limiters, on_error=errors.append) as client:
        held = client.reserve(job("aaa"))
        with shutting_out(redis):
            degraded = client.reserve(job("aaa", 1000))
            assert (bool(degraded), degraded.degraded, degraded.id) == (True, True, None)
            assert [degraded.cancel(), len(errors)] == [False, 0]
            assert [held.settle({"tpm": 100}), held.renew(), len(errors)] == [False, False, 2]
            assert not client.keyed("tpm").allow("a")
        eventually(lambda: held.settle({"tpm": 100}), "Redis to be asked again")
        assert used(client, "aaa") == [1, 100, 0]


def test_a_renewal_fails_if_one_slot_has_lost_its_part(redis_cluster, stores, prefix):
    keys, node = redis_cluster.key_on_each_primary(), redis_cluster.primaries[2]
    with serving(stores.open(redis_cluster.url), LIMITERS) as client:
        held = client.reserve(job(keys))
        for name in node.keys(prefix):
            node.client.delete(name)
        assert not held.renew()
        assert held.cancel()
        assert used(client, keys) == [0, 0, 0]


def test_a_repeat_that_waits_behind_others_still_gets_its_first_answer(clock):
    with InProcessServer(ratelimit.MemoryStore(clock=clock)) as server, Client(server.address) as client:
        server.serve(settings_of(LIMITERS).limiters)
        first = client.reserve([("rpm", "acct", 10)], request_id="x")
        other = in_thread(client.reserve, [("rpm", "acct")], wait=86_400)
        asleep(1)
        assert client.reserve([("rpm", "acct", 10)], request_id="x", wait=1).id == first.id
        clock.advance(3600)
        assert other.result(PATIENCE)


async def test_a_cancelled_reserve_gives_its_slot_back(clock):
    with InProcessServer(ratelimit.MemoryStore(clock=clock)) as server:
        server.serve(settings_of(LIMITERS).limiters)
        calls = server.dispatcher.metrics.call_time
        async with AsyncClient(server.address, timeout=PATIENCE) as client:
            task = asyncio.create_task(client.reserve([("slots", "acct", 2)]))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.to_thread(eventually, lambda: "ReservationService/Cancel" in calls, "a cancel")
            assert (await client.inspect("slots", "acct")).used == 0


@pytest.mark.parametrize("costs", [5, 0, [1, 5, 1], "5"])
def test_costs_that_are_no_mapping_are_refused_and_the_reservation_stays_open(site, client, costs):
    held = client.reserve(job(site.keys))
    with pytest.raises(TypeError, match=r"as in settle\(\{'rpm': 5\}\)"):
        held.settle(costs)
    assert held.settle({"tpm": 5})
    assert used(client, site.keys) == [1, 5, 0]
