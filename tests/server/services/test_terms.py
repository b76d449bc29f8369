"""Every result describes the limit that judged its call."""

import pytest

from tests.support.listeners import TAKE, TAKE_ALL, configured, listening

LIMITERS = """
limiters:
  api: {algorithm: token_bucket, limit: 10/minute, burst: 20, tiers: {pro: 100/second}}
  login: {algorithm: sliding_window, limit: 1/hour, fail: closed, tiers: {staff: unlimited}}
  mail: {algorithm: fixed_window, limit: 8/minute, fail: local, local_share: 0.25}
  trial: {algorithm: fixed_window, limit: 8/minute, fail: closed, shadow: true}
  slots: {algorithm: concurrency, limit: 2, fail: closed}
"""
TERMS = {
    "api": ("token_bucket", "120s", "FAIL_POLICY_OPEN", 0),
    "login": ("sliding_window", "3600s", "FAIL_POLICY_CLOSED", 0),
    "mail": ("fixed_window", "60s", "FAIL_POLICY_LOCAL", 0.25),
    "trial": ("fixed_window", "60s", "FAIL_POLICY_OPEN", 0),
    "slots": ("concurrency", None, "FAIL_POLICY_CLOSED", 0),
}
RATES = ["api", "login", "mail", "trial"]

pytestmark = pytest.mark.parametrize("way", ["grpc", "fast", "http"])


@pytest.fixture(scope="module")
def visitor(tmp_path_factory):
    with listening(configured(tmp_path_factory.mktemp("terms"), LIMITERS)) as visitor:
        yield visitor


def terms_in(result):
    return tuple(map(result["terms"].get, ("algorithm", "refillTime", "fail", "localShare")))


def test_a_result_has_its_terms_whether_it_admits_or_denies(visitor, way):
    for name in RATES * 2:
        assert terms_in(visitor.call(way, TAKE, {"limiter": name, "key": way})[1]["result"]) == TERMS[name]


def test_the_terms_are_those_of_the_tier(visitor, way):
    _, pro = visitor.call(way, TAKE, {"limiter": "api", "key": way, "tier": "pro"})
    _, staff = visitor.call(way, TAKE, {"limiter": "login", "key": way, "tier": "staff"})
    assert terms_in(pro["result"]) == ("token_bucket", "1s", "FAIL_POLICY_OPEN", 0)
    assert staff["result"]["terms"]["fail"] == "FAIL_POLICY_OPEN"


@pytest.mark.parametrize(
    ("path", "names"), [(TAKE_ALL, RATES), ("/ratelimit.v1.ReservationService/Reserve", list(TERMS))]
)
def test_each_charge_of_a_group_has_its_own_terms(visitor, way, path, names):
    _, reply = visitor.call(way, path, {"charges": [{"limiter": name, "key": way} for name in names]})
    assert list(map(terms_in, reply["results"])) == [TERMS[name] for name in names]


def test_a_mistake_in_a_batch_shifts_no_terms(visitor, way):
    items = [{"limiter": name, "key": way} for name in ("unknown", "login", "slots", "mail")]
    _, reply = visitor.call(way, "/ratelimit.v1.BatchService/Batch", {"items": items})
    _, login, _, mail = reply["answers"]
    assert [terms_in(login["result"]), terms_in(mail["result"])] == [TERMS["login"], TERMS["mail"]]
