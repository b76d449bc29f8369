"""The decisions of envoyproxy/ratelimit, as envoy/cases.yaml records them."""

from pathlib import Path

import pytest
import yaml
from google.protobuf import json_format
from google.protobuf.json_format import MessageToDict

from ratelimit import ConfigError
from tests.support.backends import STORES
from tests.support.envoy import LISTENERS, CallFailedError
from tests.support.internals import RateLimitRequest, RateLimitResponse, load_rules

CASES = yaml.safe_load((Path(__file__).parent / "cases.yaml").read_bytes())


def each_case(refused):
    chosen = [case for case in CASES if case.get("refused", False) == refused]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


@pytest.fixture
def rules(case, tmp_path):
    for name, text in case["config"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path


def described(status):
    fields = {"code": RateLimitResponse.Code.Name(status.code), "remaining": status.limit_remaining}
    if not status.HasField("current_limit"):
        return {**fields, "limit": None}
    limit = status.current_limit
    return {**fields, "limit": limit.requests_per_unit, "unit": MessageToDict(limit).get("unit", "UNKNOWN")}


def outcome_of(service, request):
    try:
        response = service.ask(request)
    except CallFailedError:
        return {"error": True}
    overall = RateLimitResponse.Code.Name(response.overall_code)
    return {"overall": overall, "statuses": [described(status) for status in response.statuses]}


@each_case(refused=False)
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("listener", LISTENERS)
def test_decisions_are_those_of_the_reference(case, rules, store, listener, envoy_services, request):
    service = envoy_services(request, store, listener)
    service.load(rules)
    for number, step in enumerate(case["steps"], 1):
        message = json_format.ParseDict(step["request"], RateLimitRequest())
        outcomes = [outcome_of(service, message) for _ in range(step.get("repeat", 1))]
        for status, expected in zip(
            outcomes[-1].get("statuses", []), step["expect"].get("statuses", []), strict=False
        ):
            if "remaining" not in expected:  # A few cases leave it open.
                del status["remaining"]
        assert outcomes[-1] == step["expect"], f"step {number}: {case['why']}"


@each_case(refused=True)
def test_what_the_reference_refuses_is_refused_with_file_and_line(case, rules):
    with pytest.raises(ConfigError, match=rf"{case['name']}[-\w]*\.yaml(:|, line )\d+"):
        load_rules(rules, {})
