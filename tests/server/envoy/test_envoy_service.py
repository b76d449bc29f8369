"""ShouldRateLimit, beyond the recorded cases: costs, odd input, `limiter:` rules, switches, outages."""

from datetime import UTC, datetime

import pytest
from google.protobuf.json_format import MessageToDict

import ratelimit
from ratelimit.middleware import Request, by_header, by_path, combine
from ratelimit_client import Client
from tests.support.backends import STORES, redis_store
from tests.support.documented import MAX_ENTRIES
from tests.support.envoy import CallFailedError, running_service
from tests.support.internals import RateLimitRequest, RateLimitResponse, load_settings
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE
from tests.support.rules import ALGORITHMS

OK, OVER = RateLimitResponse.OK, RateLimitResponse.OVER_LIMIT
LIMITERS = """
limiters:
  bucket: {limit: 6/minute, burst: 3}
  strict: {limit: 5/15m, fail: closed}
  nearby: {limit: 2/day, fail: local}
""" + "".join(f"  {name}: {{algorithm: {name}, limit: 10/minute}}\n" for name in ALGORITHMS)
RULES = """
domain: d
descriptors:
  - {key: two, rate_limit: {name: two, unit: minute, requests_per_unit: 2}, metadata: {m: {a: 1, b: 1}}}
  - {key: ten, rate_limit: {unit: hour, requests_per_unit: 10}, metadata: {m: {b: 2, c: 2}}}
  - {key: shadow, shadow_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: day, requests_per_unit: 9, replaces: [{name: two}]}}
  - {key: quota, quota_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
  - key: u
    rate_limit: {unit: minute, requests_per_unit: 2}
    descriptors: [{key: v, rate_limit: {unit: minute, requests_per_unit: 2}}]
  - {key: bucket, limiter: bucket, descriptors: [{key: and, limiter: bucket}]}
  - {key: plan, value: gold, limiter: bucket, descriptors: [{key: user, limiter: bucket}]}
  - {key: path, value: /own/*, limiter: bucket}
  - {key: path, value: /all/*, share_threshold: true, limiter: bucket}
  - {key: refundable, limiter: bucket, refunds: true}
  - {key: dry, limiter: bucket, shadow_mode: true}
  - {key: Authorization, limiter: bucket, descriptors: [{key: path, limiter: bucket}]}
  - {key: strict, limiter: strict}
  - {key: dry_strict, limiter: strict, shadow_mode: true}
  - {key: nearby, limiter: nearby}
  - {key: dry_nearby, limiter: nearby, shadow_mode: true}
""" + "".join(f"  - {{key: {name}, limiter: {name}, debt: true}}\n" for name in ALGORITHMS)

in_memory = pytest.mark.parametrize("service", ["memory"], indirect=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rules")
    (directory / "rules.yaml").write_text(RULES)
    (directory / "limits.yaml").write_text(LIMITERS)
    return directory / "rules.yaml", directory / "limits.yaml"


@pytest.fixture(params=STORES)
def service(request, envoy_services, files):
    service = envoy_services(request, request.param)
    service.load(*files)
    return service


@pytest.fixture
def cut_off(clock, files):
    """A service whose Redis refuses connections."""
    with refusing_address() as address, running_service(redis_store(f"redis://{address}"), clock) as service:
        service.load(*files)
        yield service


def hit(key, value="ann", *deeper, cost=None, refund=None, **fields):
    texts = (key, value, *deeper)
    entries = [{"key": key, "value": value} for key, value in zip(texts[::2], texts[1::2], strict=True)]
    if refund is not None:
        cost, fields["is_negative_hits"] = refund, True
    if cost is not None:
        fields["hits_addend"] = {"value": cost}
    return {"entries": entries, **fields}


def override(count, unit, multiplier=None, value="ann"):
    more = {} if multiplier is None else {"unit_multiplier": {"value": multiplier}}
    return hit("any", value, limit={"requests_per_unit": count, "unit": unit, **more})


def ask(service, *descriptors, **fields):
    return service.ask(RateLimitRequest(domain="d", descriptors=descriptors, **fields))


def decide(service, *descriptors, **fields):
    """The overall code, then what remains for each descriptor, or "over"."""
    response = ask(service, *descriptors, **fields)
    assert not any(status.limit_remaining for status in response.statuses if status.code == OVER)
    left = [status.limit_remaining if status.code == OK else "over" for status in response.statuses]
    return response.overall_code, *left


def reset_of(service, descriptor):
    return ask(service, descriptor).statuses[0].duration_until_reset.ToNanoseconds() / 1e9


def wire_field(number, payload):
    """A length-delimited field by hand, so that no stub of ours has a say in the bytes."""
    assert len(payload) < 128
    return bytes([number << 3 | 2, len(payload)]) + payload


def raw_request(key, value, domain=b"d", tail=b""):
    entry = wire_field(1, key) + wire_field(2, value)
    return wire_field(1, domain) + wire_field(2, wire_field(1, entry) + tail)


def test_a_cost_of_0_looks_and_is_denied_only_above_the_limit(service):
    assert decide(service, hit("two", cost=0), hit("ten"), hits_addend=4) == (OK, 2, 6)
    assert decide(service, hit("two", cost=2)) == (OK, 0)
    assert decide(service, hit("two", cost=0)) == (OK, 0)
    assert decide(service, hit("two")) == (OVER, "over")
    assert decide(service, hit("two", cost=0)) == (OVER, "over")


def test_a_refund_is_always_ok_and_stops_at_zero(service):
    assert decide(service, hit("ten", refund=5)) == (OK, 10)
    assert decide(service, hit("ten", cost=15)) == (OVER, "over")
    assert decide(service, hit("ten", refund=2)) == (OK, 0)
    assert decide(service, hit("ten", refund=7)) == (OK, 4)
    assert decide(service, hit("ten", refund=99)) == (OK, 10)
    assert decide(service, hit("ten")) == (OK, 9)


@in_memory
def test_costs_and_refunds_have_envoys_field_numbers(service):
    three, negative = wire_field(3, b"\x08\x03"), b"\x20\x01"
    requests = [raw_request(b"ten", b"ann", tail=tail) for tail in (three, three, three + negative)]
    assert [service.ask(request).statuses[0].limit_remaining for request in requests] == [7, 4, 7]


@pytest.mark.parametrize("key", ["ten", "bucket", "token_bucket", "sliding_window"])
def test_the_largest_cost_is_denied_without_an_error(service, key):
    for _ in range(2):
        assert decide(service, hit(key, "greedy", cost=2**64 - 1)) == (OVER, "over")


def test_windows_of_every_unit_are_aligned_to_the_epoch(service):
    days = {"DAY": 1, "WEEK": 7, "MONTH": 30, "YEAR": 365}
    lengths = {"SECOND": 1, "MINUTE": 60, "HOUR": 3600} | {unit: n * 86_400 for unit, n in days.items()}
    service.clock.advance(100_000.25)
    now = int(service.clock.now())
    for unit, length in lengths.items():
        (status,) = ask(service, override(5, unit, value="units")).statuses
        assert (MessageToDict(status.current_limit).get("unit", "UNKNOWN"), status.limit_remaining) == (
            unit,
            4,
        )
        assert status.duration_until_reset.ToNanoseconds() == (length - now % length) * 10**9


def test_a_multiplier_lengthens_the_window_and_is_reported(service):
    limit = override(1, "MINUTE", 5)
    assert ask(service, limit).statuses[0].current_limit.unit_multiplier.value == 5
    service.clock.advance(299)
    assert (decide(service, limit), reset_of(service, limit)) == ((OVER, "over"), 1)
    service.clock.advance(1)
    assert decide(service, limit) == (OK, 0)


def test_the_longest_window_still_limits(service):
    limit = override(1, "YEAR", 2**32 - 1)
    assert [decide(service, limit) for _ in range(2)] == [(OK, 0), (OVER, "over")]


@in_memory
@pytest.mark.parametrize("bad", [override(1, 0), override(1, 99), override(1, "DAY", 0)])
def test_a_malformed_override_is_refused_and_nothing_is_charged(service, bad):
    with pytest.raises(CallFailedError, match=r"INVALID_ARGUMENT.*unit"):
        ask(service, hit("ten"), bad)
    assert decide(service, hit("ten")) == (OK, 9)


@in_memory
@pytest.mark.parametrize("fields", [{"domain": "d"}, {"descriptors": [hit("ten")]}])
def test_a_request_needs_a_domain_and_a_descriptor(service, fields):
    with pytest.raises(CallFailedError, match="INVALID_ARGUMENT"):
        service.ask(RateLimitRequest(**fields))


@pytest.mark.parametrize(("key", "admitted"), [("two", 2), ("bucket", 3)])
def test_odd_values_each_have_a_limit_of_their_own(service, key, admitted):
    raw = [b"\xff", b"\xfe", b"\\xff", "\ufffd".encode(), b"\xed\xb3\xbf", b"", b"\0", b"{a}*"]
    requests = [raw_request(key.encode(), value) for value in raw]
    requests += [RateLimitRequest(domain="d", descriptors=[hit(key, "x" * 70_000 + end)]) for end in "ab"]
    for request in requests:
        assert [service.ask(request).overall_code for _ in range(admitted + 1)] == [OK] * admitted + [OVER]


@in_memory
def test_a_domain_or_key_that_is_not_utf8_matches_nothing(service, files):
    service.load(*files, dynamic_metadata=True)
    for request in raw_request(b"\xff", b"ann"), raw_request(b"two", b"ann", domain=b"\xff"):
        response = service.ask(request)
        assert (response.overall_code, response.statuses[0].HasField("current_limit")) == (OK, False)


@in_memory
def test_entries_that_would_join_alike_count_apart(service):
    assert decide(service, hit("u", "x_v_y"), hit("u", "x", "v", "y")) == (OK, 1, 1)


def test_more_than_128_descriptors_are_denied_and_not_charged(service):
    many = [hit("ten", str(number)) for number in range(129)]
    assert decide(service, *many) == (OVER, *["over"] * 129)
    assert decide(service, *many[:128]) == (OK, *[9] * 128)


@pytest.mark.parametrize("service", ["redis"], indirect=True)
@pytest.mark.parametrize("stop", [False, True])
def test_a_request_is_one_script_call(service, files, redis_server, stop):
    service.load(*files, stop_counting_when_over=stop)
    mixed = hit("two"), hit("ten", refund=1), hit("bucket"), hit("shadow"), override(5, "DAY")
    ask(service, *mixed)
    before = redis_server.script_calls()
    assert [ask(service, *mixed).overall_code for _ in range(2)] == [OK, OVER]
    assert decide(service, hit("unmatched")) == (OK, 0)
    assert redis_server.script_calls() - before == 2


def test_a_limiter_is_charged_only_for_admitted_requests(service):
    assert decide(service, hit("bucket"), hit("two", "bob", cost=3))[0] == OVER
    assert decide(service, hit("bucket"), hit("strict", "bob", cost=6))[0] == OVER
    assert decide(service, hit("bucket", cost=3)) == (OK, 0)


def test_a_plain_rule_counts_a_request_that_a_limiter_denies(service):
    assert decide(service, hit("bucket", cost=4), hit("ten")) == (OVER, "over", 9)
    assert decide(service, hit("ten")) == (OK, 8)


def test_a_limiters_denial_has_the_retry_time_rounded_up(service):
    assert decide(service, hit("bucket", cost=2)) == (OK, 1)
    service.clock.advance(0.5)
    assert decide(service, hit("bucket", cost=3)) == (OVER, "over")
    assert reset_of(service, hit("bucket", cost=3)) == 20
    service.clock.advance(20)
    assert decide(service, hit("bucket", cost=3)) == (OK, 0)


def test_a_cost_above_the_burst_has_no_retry_time(service):
    (status,) = ask(service, hit("bucket", cost=4)).statuses
    assert (status.code, status.duration_until_reset.ToNanoseconds()) == (OVER, 0)


@in_memory
def test_a_status_names_the_limit_and_its_rate(service):
    statuses = ask(service, hit("two"), hit("bucket"), hit("strict")).statuses
    assert [MessageToDict(status.current_limit) for status in statuses] == [
        {"name": "two", "requestsPerUnit": 2, "unit": "MINUTE"},
        {"name": "bucket", "requestsPerUnit": 6, "unit": "MINUTE"},
        {"name": "strict", "requestsPerUnit": 5, "unit": "MINUTE", "unitMultiplier": 15},
    ]


@in_memory
@pytest.mark.parametrize(
    ("entries", "key"),
    [
        (("bucket", "a:b c"), "a:b c"),
        (("plan", "gold", "user", "ann"), "ann"),
        (("path", "/own/1"), "/own/1"),
        (("bucket", "a", "and", "b"), ratelimit.build_key("a", "b")),
        (("bucket", ""), ratelimit.build_key("")),
        (("path", "/all/1"), None),
        (("plan", "gold"), None),
    ],
)
def test_envoy_and_the_sdk_share_a_budget(service, entries, key):
    assert decide(service, hit(*entries)) == (OK, 2)
    with Client(service.server.address, timeout=PATIENCE) as client:
        result = client.limiter("bucket").take() if key is None else client.keyed("bucket").take(key)
    assert result.remaining == 1
    assert decide(service, hit(*entries)) == (OK, 0)


def test_a_limiter_takes_refunds_only_when_its_rule_says_so(service):
    assert decide(service, hit("bucket", cost=3)) == (OK, 0)
    assert decide(service, hit("bucket", refund=2)) == (OK, 0)
    assert decide(service, hit("refundable", refund=2)) == (OK, 2)
    assert decide(service, hit("refundable", refund=9)) == (OK, 3)


def test_a_shadow_limiter_denies_nothing(service):
    assert [decide(service, hit("dry", cost=2), hit("strict")) for _ in range(2)] == [(OK, 1, 4), (OK, 0, 3)]


def test_a_shadow_rule_leaves_its_limiters_budget_to_others(service):
    assert decide(service, hit("dry", cost=3)) == (OK, 0)
    assert decide(service, hit("dry"), hit("bucket")) == (OK, 0, 2)
    with Client(service.server.address, timeout=PATIENCE) as client:
        assert client.keyed("bucket").take("ann").remaining == 1


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_debt_denies_a_cost_of_0_until_the_retry_time(service, algorithm):
    look = hit(algorithm, cost=0)
    assert decide(service, hit(algorithm, cost=8)) == decide(service, look) == (OK, 2)
    assert decide(service, hit(algorithm, cost=8)) == decide(service, look) == (OVER, "over")
    service.clock.advance(reset_of(service, look) - 1)
    assert decide(service, look)[0] == OVER
    service.clock.advance(1)
    assert decide(service, look)[0] == OK


@in_memory
def test_a_shadow_rule_does_not_replace_an_enforced_one(service):
    assert decide(service, hit("trial"), hit("two", cost=3)) == (OVER, 8, "over")


def test_global_shadow_mode_changes_only_the_overall_code(service, files):
    service.load(*files, shadow_mode=True)
    assert decide(service, hit("two", cost=3), hit("ten")) == (OK, "over", 9)
    assert decide(service, *[hit("ten")] * 129)[0] == OK


def test_global_quota_mode_denies_once_every_matched_limit_is_spent(service, files):
    service.load(*files, quota_mode=True)
    request = hit("two"), hit("ten"), hit("unmatched")
    assert decide(service, *request, hits_addend=6) == (OK, "over", 4, 0)
    assert decide(service, *request, hits_addend=6) == (OVER, "over", "over", 0)


def test_stop_counting_charges_only_what_overflows(service, files):
    service.load(*files, stop_counting_when_over=True)
    assert decide(service, hit("two", cost=3), hit("ten")) == (OVER, "over", 10)
    assert decide(service, hit("two", cost=0), hit("ten", cost=0)) == (OVER, "over", 10)


def test_stop_counting_is_not_set_off_by_a_shadow_or_a_quota(service, files):
    service.load(*files, stop_counting_when_over=True)
    request = hit("shadow", cost=2), hit("quota", cost=2), hit("quota", "bob"), hit("ten")
    assert decide(service, *request) == (OK, 0, "over", 0, 9)
    assert decide(service, hit("ten")) == (OK, 8)


@in_memory
def test_headers_describe_the_longest_denial_or_else_the_least_remaining(service, files):
    def headers(*descriptors):
        return {header.key: header.value for header in ask(service, *descriptors).response_headers_to_add}

    assert headers(hit("ten")) == {}
    service.load(*files, headers=("L", "N", "T"))
    assert headers(hit("unmatched")) == {}
    assert headers(hit("ten"), hit("two")) == {"L": "2", "N": "1", "T": "60"}
    denials = hit("two", cost=5), hit("ten", cost=11), hit("quota", cost=2)
    assert headers(*denials) == headers(*reversed(denials)) == {"L": "10", "N": "0", "T": "3600"}


@in_memory
def test_dynamic_metadata_echoes_the_request_and_merges_the_limits_that_passed(service, files):
    assert not ask(service, hit("ten")).HasField("dynamic_metadata")
    service.load(*files, dynamic_metadata=True)
    assert MessageToDict(ask(service, hit("two", cost=1), hit("ten"), hits_addend=2).dynamic_metadata) == {
        "domain": "d",
        "descriptors": [{"entries": ["two=ann"], "hitsAddend": 1}, {"entries": ["ten=ann"]}],
        "hitsAddend": 2,
        "metadata": {"m": {"a": 1, "b": 1, "c": 2}},
    }
    denied = ask(service, hit("two", cost=5), hit("ten"))
    assert MessageToDict(denied.dynamic_metadata)["metadata"] == {"m": {"b": 2, "c": 2}}


@pytest.mark.parametrize("keys", [["two"], ["shadow"], ["bucket", "two"]])
def test_without_the_store_a_plain_rule_leaves_the_choice_to_envoy(cut_off, keys):
    with pytest.raises(CallFailedError, match="UNAVAILABLE"):
        ask(cut_off, *map(hit, keys))


def test_without_the_store_a_limiter_follows_its_own_policy(cut_off):
    assert decide(cut_off, hit("bucket"))[0] == OK
    assert decide(cut_off, hit("unmatched")) == (OK, 0)
    assert decide(cut_off, hit("strict")) == (OVER, "over")
    assert decide(cut_off, hit("two"), hit("strict"))[0] == OVER


@pytest.mark.parametrize("key", ["bucket", "nearby", "dry_strict"])
def test_without_the_store_a_pass_tells_clients_of_no_limit(cut_off, files, key):
    cut_off.load(*files, headers=("L", "N", "T"))
    assert MessageToDict(ask(cut_off, hit(key))) == {"overallCode": "OK", "statuses": [{"code": "OK"}]}
    denied = ask(cut_off, hit(key), hit("strict"))
    assert [header.value for header in denied.response_headers_to_add] == ["5", "0", "1"]


def test_without_the_store_a_shadow_rule_leaves_the_local_budget_to_others(cut_off):
    assert decide(cut_off, hit("dry_nearby", cost=2))[0] == OK
    assert [decide(cut_off, hit("nearby"))[0] for _ in range(3)] == [OK, OK, OVER]


def load_text(service, tmp_path, rules, **switches):
    (tmp_path / "rules.yaml").write_text(f"domain: d\ndescriptors:\n{rules}")
    service.load(tmp_path / "rules.yaml", **switches)


def test_a_star_in_a_key_is_a_wildcard_in_the_order_of_the_file(service, tmp_path):
    rules = [("pa", "x*", 10), ("p*", "", 20), ("pa", "y*", 30), ("pa", "z", 40), ("pa", "", 50)]
    line = "- {{key: '{}', value: '{}', rate_limit: {{unit: day, requests_per_unit: {}}}}}\n"
    shared = "- {key: 's*', share_threshold: true, rate_limit: {unit: day, requests_per_unit: 5}}"
    load_text(service, tmp_path, "".join(line.format(*rule) for rule in rules) + shared)
    entries = [("pa", "x1"), ("pa", "y1"), ("pa", "z"), ("pa", "v"), ("pb", "v"), ("q", "v")]
    assert decide(service, *(hit(*entry) for entry in entries)) == (OK, 9, 19, 39, 19, 19, 0)
    assert decide(service, hit("sa", "1"), hit("sa", "2"), hit("sb", "1")) == (OK, 4, 3, 4)


@pytest.mark.parametrize("costs", [(2, 2), (1, 2), (3, 0)])
def test_one_counter_twice_resets_at_the_windows_end_when_counting_stops(service, files, costs):
    service.load(*files, stop_counting_when_over=True)
    service.clock.advance(15)
    response = ask(service, *(hit("two", cost=cost) for cost in costs))
    assert response.statuses[1].code == OVER
    assert [status.duration_until_reset.seconds for status in response.statuses] == [45, 45]


@in_memory
def test_an_unlimited_rule_is_not_replaced_and_adds_no_metadata(service, tmp_path):
    rules = """
    - {key: free, rate_limit: {name: free, unlimited: true}, metadata: {a: 1}}
    - {key: other, rate_limit: {unit: day, requests_per_unit: 5, replaces: [{name: free}]}}
    """
    load_text(service, tmp_path, rules, dynamic_metadata=True)
    assert decide(service, hit("free"), hit("other")) == (OK, 2**32 - 1, 4)
    assert "metadata" not in ask(service, hit("free")).dynamic_metadata


@in_memory
def test_too_many_entries_are_over_the_limit_and_charge_nothing(service):
    def long(count):
        return {"entries": [{"key": "k"}] * count}

    assert decide(service, hit("two"), long(MAX_ENTRIES)) == (OVER, "over", "over")
    assert decide(service, hit("two"), long(MAX_ENTRIES - 1)) == (OK, 1, 0)


def test_a_credential_gets_the_key_that_middleware_gives_its_header(files, tmp_path):
    (config := tmp_path / "limits.yaml").write_text(f"envoy_config: {files[0]}\n{LIMITERS}")
    table = load_settings(config, environ={}).envoy.table
    request = Request(path="/a", headers=[("Authorization", "Bearer SECRET")])
    header = by_header("Authorization")
    for deeper, key in [((), header), (("path", "/a"), combine(header, by_path))]:
        descriptor = RateLimitRequest.Descriptor(**hit("Authorization", "Bearer SECRET", *deeper))
        assert table.describe("d", [descriptor.SerializeToString()])[0].key == key(request)
        assert "SECRET" not in key(request)


@pytest.mark.parametrize("store", STORES)
def test_a_calendar_month_ends_on_the_first(request, store, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("domain: d\ndescriptors: [{key: m, rate_limit: {unit: month, requests_per_unit: 1}}]")
    clock = ratelimit.ManualClock(datetime(2027, 3, 1, tzinfo=UTC).timestamp())
    with running_service(STORES[store](request, clock), clock) as service:
        service.load(rules, calendar_units=frozenset({"month"}))
        both = hit("m"), override(1, "MONTH")
        for code, days_left in (OK, 31), (OVER, 1):
            told = [(one.code, one.duration_until_reset.seconds) for one in ask(service, *both).statuses]
            assert told == [(code, days_left * 86_400)] * 2
            clock.advance(86_400 * (30 if code == OK else 1))
        assert decide(service, *both) == (OK, 0, 0)
