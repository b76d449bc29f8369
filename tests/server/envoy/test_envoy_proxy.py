"""examples/envoy, behind a real Envoy."""

import pytest

import ratelimit
from ratelimit_client import Client
from tests.support.envoy import EXAMPLE, LISTENERS, Envoy, grpc_caller, running_service
from tests.support.internals import RateLimitRequest
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import START
from tests.support.server import ServerProcess

RULES, CONFIG = EXAMPLE / "rules.yaml", EXAMPLE / "limits.yaml"


@pytest.fixture(scope="module", params=LISTENERS)
def service(request):
    clock = ratelimit.ManualClock(START)
    with running_service(ratelimit.MemoryStore(clock=clock), clock, request.param) as service:
        yield service


@pytest.fixture(scope="module")
def proxy(service, tmp_path_factory):
    with Envoy(service.address, tmp_path_factory.mktemp("envoy")) as envoy:
        yield envoy


@pytest.fixture
def envoy(service, proxy):
    service.begin_test()
    service.load(RULES, CONFIG)
    return proxy


def limit_headers(response):
    return [response.getheader(f"x-ratelimit-{name}") for name in ("limit", "remaining", "reset")]


def test_a_plain_rule_gives_200_then_429_with_headers(service, envoy):
    service.clock.advance(15)
    first, _, third, denied = (envoy.get("/", "ann") for _ in range(4))
    assert (first.status, first.body, third.status, denied.status) == (200, b"welcome\n", 200, 429)
    assert limit_headers(first) == ['3, 3;w=60;name="pages"', "2", "45"]
    assert limit_headers(denied) == ['3, 3;w=60;name="pages"', "0", "45"]
    assert (first.getheader("retry-after"), denied.getheader("retry-after")) == (None, "45")
    assert envoy.get("/", "bob").status == 200
    service.clock.advance(45)
    assert envoy.get("/", "ann").status == 200


def test_a_client_that_obeys_retry_after_gets_in(service, envoy):
    assert [envoy.get("/search", "ann").status for _ in range(5)] == [200, 200, 429, 429, 429]
    service.clock.advance(2.5)
    denied = envoy.get("/search", "ann")
    assert limit_headers(denied) == ['6, 6;w=60;name="search"', "0", "8"]
    service.clock.advance(int(denied.getheader("retry-after")))
    assert [envoy.get("/search", "ann").status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("user", [b"\xff\xfe", b"", b"x" * 30_000], ids=["not UTF-8", "empty", "long"])
def test_an_odd_header_is_limited_like_any_other(service, envoy, user):
    service.load(RULES, CONFIG, dynamic_metadata=True)
    assert [envoy.get("/", user).status for _ in range(4)] == [200, 200, 200, 429]
    assert [envoy.get("/search", user).status for _ in range(3)] == [200, 200, 429]
    assert envoy.get("/", user + b"\xfd").status == 200


def test_the_servers_own_headers_reach_the_client(service, envoy):
    names = ("RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset")
    service.load(RULES, CONFIG, headers=names)
    response = envoy.get("/", "ann")
    assert [response.getheader(name) for name in names] == ["3", "2", "60"]


def test_a_token_budget_denies_until_its_debt_is_paid(service, envoy):
    with Client(service.server.address, timeout=PATIENCE, fail="closed") as client:
        tokens = client.keyed("tokens")
        for left in 400, 0:
            assert envoy.get("/chat", "ann").status == 200
            eventually(lambda left=left: tokens.check("ann").remaining == left, "the charge after the work")
    denied = envoy.get("/chat", "ann")
    debt_paid_in = 200 * 86_400 // 1000
    assert (denied.status, int(denied.getheader("retry-after"))) == (429, debt_paid_in)
    assert envoy.get("/chat", "bob").status == 200
    service.clock.advance(debt_paid_in - 1)
    assert envoy.get("/chat", "ann").status == 429
    service.clock.advance(1)
    assert envoy.get("/chat", "ann").status == 200


def test_the_examples_command_serves_its_rules():
    request = RateLimitRequest(domain="shop", descriptors=[{"entries": [{"key": "searcher", "value": "a"}]}])
    command = ServerProcess("--config", str(CONFIG), "--envoy-config", str(RULES))
    with command as server, grpc_caller(server.address) as ask:
        (status,) = ask(request).statuses
    assert (status.current_limit.name, status.limit_remaining) == ("search", 1)
