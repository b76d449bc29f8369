"""BatchService and the SDK's `batch`: many checks and takes in one call, each on its own."""

import pytest

from ratelimit import Result
from ratelimit_client import (
    AccessDeniedError,
    Check,
    Client,
    InvalidRequestError,
    Take,
    UnknownLimiterError,
    UnreachableError,
)
from tests.support.backends import redis_store, serving, site_fixture
from tests.support.listeners import configured, listening
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE
from tests.support.rules import unique_name

BATCH = "/ratelimit.v1.BatchService/Batch"
LIMITERS = """
api: {limit: 3/day, tiers: {pro: 30/day}}
login: {limit: 1/day, fail: closed}
trial: {limit: 1/day, shadow: true}
slots: {algorithm: concurrency, limit: 1}
"""
GUARDED = """
limiters: {api: 600/day, login: 1/day}
tokens:
  - {env: ANY, role: use}
  - {env: NARROW, role: use, limiters: [api]}
"""

site = site_fixture("memory-sync", "redis-async", "three slots-async")
each_way = pytest.mark.parametrize("way", ["grpc", "http"])


@pytest.fixture
def client(site):
    return site.serve(LIMITERS)


@pytest.fixture(scope="module")
def visitor(tmp_path_factory):
    secrets = {"ANY": "secret-any", "NARROW": "secret-narrow"}
    with listening(configured(tmp_path_factory.mktemp("batch"), GUARDED, secrets)) as visitor:
        yield visitor


def brief(answers):
    return [(one.allowed, one.remaining) if isinstance(one, Result) else type(one) for one in answers]


def test_items_on_one_key_are_decided_in_order_and_a_denial_touches_no_other(site, client):
    keys = dict.fromkeys([*site.keys, unique_name()])
    steps = [(Take, 2), (Check, 1), (Take, 2), (Take, 0), (Take, 1), (Check, 1)]
    answers = client.batch([verb("api", key, n) for verb, n in steps for key in keys])
    expected = [(True, 1), (True, 1), (False, 1), (False, 0), (True, 0), (False, 0)]
    assert brief(answers) == [answer for answer in expected for _ in keys]


@pytest.mark.parametrize("site", ["memory-sync", "redis-async"], indirect=True)
def test_items_with_and_without_a_request_id_keep_their_order_on_one_node(site, client):
    for key in dict.fromkeys(site.keys):
        takes = [Take("api", key, request_id=name) for name in (unique_name(), None, unique_name(), None)]
        assert brief(client.batch(takes)) == [(True, 2), (True, 1), (True, 0), (False, 0)]


def test_an_item_without_a_key_is_about_the_shared_state(site):
    name = unique_name()
    client = site.serve({name: "3/day"})
    assert brief(client.batch([Take(name), Take(name, site.key, 2)])) == [(True, 2), (True, 1)]
    assert brief(client.batch([Check(name)])) == [(True, 2)]


def test_a_mistake_is_its_own_items_answer_and_charges_nothing(site, client):
    key = site.key
    mistakes = {
        Take("apj", key): UnknownLimiterError,
        Take("api", key, tier="gold"): InvalidRequestError,
        Take("slots", key): InvalidRequestError,
    }
    answers = client.batch(
        [Take("api", key), *mistakes, Check("slots", key), Take("api", key)], return_errors=True
    )
    assert brief(answers) == [(True, 2), *mistakes.values(), (True, 1), (True, 1)]
    alone = [client.batch([mistake], return_errors=True)[0] for mistake in mistakes]
    assert list(map(repr, answers[1:-2])) == list(map(repr, alone))


def test_a_request_id_is_charged_once_within_a_batch_and_outside_it(site, client):
    key, name = site.key, unique_name()
    take = Take("api", key, request_id=name)
    answers = client.batch([take, take, Take("api", key, 2, request_id=name)], return_errors=True)
    assert brief(answers) == [(True, 2), (True, 2), InvalidRequestError]
    assert client.keyed("api").take(key, request_id=name) == answers[0]
    assert client.keyed("api").check(key).remaining == 2


def test_each_item_has_its_own_tier_override_and_shadow(site, client):
    key, favoured = site.key, unique_name()
    client.set_override("api", favoured, "7/day")
    answers = client.batch([Take("api", key, tier="pro"), Take("api", key), Take("api", favoured)])
    client.clear_override("api", favoured)
    assert [(one.limit, one.remaining) for one in answers] == [(30, 29), (3, 1), (7, 6)]
    assert brief(client.batch([Take("trial", key)] * 2)) == [(True, 0), (True, 0)]


def test_a_thousand_items_are_decided_and_one_more_is_refused_before_any_is_sent(site):
    client, take = site.serve({"large": "600/day"}), Take("large", site.key)
    with pytest.raises(ValueError, match="at most 1,000 items"):
        client.batch([take] * 1001)
    assert brief(client.batch([take] * 1000)) == [(i < 600, max(599 - i, 0)) for i in range(1000)]


@each_way
def test_the_server_refuses_more_than_a_thousand_items_and_charges_none(visitor, way):
    item = {"limiter": "api", "key": unique_name()}
    refusal = visitor.call(way, BATCH, {"items": [item] * 1001}, "secret-any")
    assert refusal == ("INVALID_ARGUMENT", "a batch takes at most 1,000 items, not 1,001")
    _, reply = visitor.call(way, BATCH, {"items": [item]}, "secret-any")
    assert reply["answers"][0]["result"]["remaining"] == "599"


@each_way
def test_an_empty_batch_has_no_answers(visitor, way):
    assert visitor.call(way, BATCH, {}, "secret-any") == ("OK", {"answers": []})


@each_way
def test_an_item_has_the_status_that_it_would_have_had_alone(visitor, way):
    items = [
        {"limiter": "api", "key": ""},
        {"limiter": "api", "key": "é" * 513},
        {"limiter": "login"},
        {"limiter": "unknown"},
        {"limiter": "api", "key": unique_name(), "n": 5, "check": True, "request_id": "x" * 257},
    ]
    _, reply = visitor.call(way, BATCH, {"items": items}, "secret-narrow")
    *refused, decided = reply["answers"]
    assert [answer["error"]["code"] for answer in refused] == [3, 3, 7, 7]
    assert decided["result"]["remaining"] == "600"


@pytest.mark.parametrize(("token", "second"), [("secret-narrow", (True, 599)), ("wrong", AccessDeniedError)])
def test_a_token_is_refused_for_the_items_that_it_does_not_cover(visitor, token, second):
    with Client(visitor.addresses["listen"], timeout=PATIENCE, token=token) as client:
        answers = client.batch([Take("login"), Take("api", unique_name())], return_errors=True)
    assert brief(answers) == [AccessDeniedError, second]


@pytest.mark.parametrize("letter", ["x", "\N{GRINNING FACE}"])
def test_the_largest_batch_that_the_sdk_accepts_is_not_too_large_for_the_server(visitor, letter):
    text = letter * (1024 // len(letter.encode()))
    with Client(visitor.addresses["listen"], timeout=PATIENCE, token="secret-any") as client:
        largest = Take(text, text, 2**63, tier=text, request_id=text[: len(text) // 4])
        assert set(brief(client.batch([largest] * 1000, return_errors=True))) == {UnknownLimiterError}
        for field in "limiter", "key", "tier", "request_id":
            with pytest.raises(ValueError, match=r"^ratelimit: .*(1,?024|256) bytes"):
                client.batch([Take(**{"limiter": "api", field: text + letter})])


def test_the_sdk_sends_nothing_for_an_empty_or_a_malformed_batch():
    errors = []
    with refusing_address() as down, Client(down, on_error=errors.append) as client:
        assert client.batch([]) == []
        for malformed in ("api", "ann"), Take("api", ""), Take(""), Check("api", tier=""):
            with pytest.raises(ValueError, match=r"^ratelimit: "):
                client.batch([Take("api"), malformed])
    assert errors == []


@pytest.mark.parametrize(("fail", "allowed"), [(None, True), ("closed", False)])
def test_without_a_server_the_clients_policy_answers_each_item(fail, allowed):
    errors = []
    with refusing_address() as down, Client(down, on_error=errors.append) as client:
        *answers, senseless = client.batch([Take("api"), Check("api", "ann"), Take("api", n=0)], fail=fail)
    assert [(one.allowed, one.degraded) for one in answers] == [(allowed, True)] * 2
    assert senseless == Result(False, 0)
    assert {type(error) for error in errors} == {UnreachableError}


def test_without_a_store_each_limiters_policy_answers_and_a_mistake_stays_one():
    with refusing_address() as down, serving(redis_store(f"redis://{down}"), LIMITERS) as client:
        api, login, unknown = client.batch(
            [Take("api", request_id="once"), Take("login"), Take("apj")], return_errors=True
        )
    assert (api, login) == (Result(True, 3, degraded=True), Result(False, 1, retry_after=1.0, degraded=True))
    assert isinstance(unknown, UnknownLimiterError)


def test_an_items_error_is_raised_unless_it_is_asked_for(site, client):
    with pytest.raises(UnknownLimiterError):
        client.batch([Take("api", site.key), Take("apj")])
    assert brief(client.batch([Check("api", site.key)])) == [(True, 2)]
