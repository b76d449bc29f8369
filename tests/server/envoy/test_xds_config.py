"""The xDS variables, and how resources become rules."""

import json
import math
import subprocess
import sys
from dataclasses import fields
from itertools import islice

import pytest
from google.protobuf import any_pb2

from ratelimit import ConfigError
from tests.support.files import write
from tests.support.internals import RateLimitConfig, load_rules, load_settings, read_resources
from tests.support.server import COMMAND
from tests.support.tls import PrivateCA
from tests.support.xds import TYPE_URL, config

XDS = {"CONFIG_TYPE": "GRPC_XDS_SOTW", "USE_STATSD": "false", "RATELIMIT_STORE": "memory"}
TLS = {"CONFIG_GRPC_XDS_SERVER_USE_TLS": "true"}
LIMIT = {"unit": "WEEK", "requests_per_unit": 3}


def load(variables, **flags):
    return load_settings(flags=flags, environ=XDS | variables, envoy_env=True)


def packed(one):
    return any_pb2.Any(type_url=TYPE_URL, value=RateLimitConfig(**one).SerializeToString())


def read(*configs, merge=False):
    return read_resources(map(packed, configs), merge=merge)


def domain_with(*rules):
    return {"name": "r", "domain": "shop", "descriptors": rules}


def plain(level):
    return [
        {one.name: getattr(rule, one.name) for one in fields(rule)} | {"children": plain(rule.children)}
        for rule in level.rules
    ]


def test_the_defaults_are_the_references():
    settings = load({"SHADOW_MODE": "true"})
    xds = settings.xds
    assert (xds.address, xds.node_id, xds.tls, xds.waits_for_rules) == (
        "localhost:18000",
        "default",
        None,
        True,
    )
    assert (xds.connect_interval, xds.max_message_bytes) == (3, 4 * 1024 * 1024)
    assert (settings.envoy_config, settings.envoy.shadow_mode, settings.warnings) == (None, True, ())


def test_the_servers_own_rule_files_win(tmp_path):
    rules = write(tmp_path / "rules.yaml", "domain: shop\ndescriptors: [{key: user}]")
    settings = load({"FORCE_START_WITHOUT_INITIAL_CONFIG": "true"}, envoy_config=str(rules))
    assert (settings.xds, list(settings.envoy.domains)) == (None, ["shop"])
    assert [warning.split()[0] for warning in settings.warnings] == [
        "CONFIG_TYPE",
        "FORCE_START_WITHOUT_INITIAL_CONFIG",
    ]


def test_validate_loads_neither_grpc_nor_protobuf():
    command = [sys.executable, "-X", "importtime", COMMAND, "validate", "--envoy-env"]
    done = subprocess.run(command, env=XDS | TLS, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "ratelimit_server._config" in imported
    assert not {"grpc", "google.protobuf"} & imported


@pytest.mark.parametrize(
    ("name", "text", "pauses"),
    [
        ("RANDOM_FACTOR", "0.5", [10, 20, 40, 60, 60]),
        ("RANDOM_FACTOR", "1", [10] * 5),
        ("RANDOM_FACTOR", "3", [10, 30, 60, 60, 60]),
        ("RANDOM_FACTOR", "inf", [10, 60, 60, 60, 60]),
        ("INITIAL_INTERVAL", "0", [0.1, 0.2, 0.4, 0.8, 1.6]),
        ("MAX_INTERVAL", "5s", [5] * 5),
    ],
)
def test_the_pauses_grow_to_the_longest(name, text, pauses):
    variables = {f"XDS_CLIENT_BACKOFF_{name}": text, "XDS_CLIENT_BACKOFF_JITTER": "false"}
    assert list(islice(load(variables).xds.backoff.pauses(), 5)) == pauses


def test_jitter_stays_between_the_first_pause_and_the_longest():
    pauses = list(islice(load({}).xds.backoff.pauses(), 2000))
    assert 10 == min(pauses) < max(pauses) < 60


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", "authorization=s3cret"),
        ("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", "a:s3cret\nb:c"),
        ("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", "a b:s3cret"),
        ("CONFIG_GRPC_XDS_SERVER_CONNECT_RETRY_INTERVAL", "3"),
        ("CONFIG_GRPC_XDS_SERVER_URL", "localhost:180000"),
        ("CONFIG_GRPC_XDS_SERVER_URL", "dns:///localhost:65536"),
        ("CONFIG_GRPC_XDS_SERVER_USE_TLS", "yes"),
        ("CONFIG_GRPC_XDS_CLIENT_TLS_KEY", "alone.key"),
        ("XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES", "4MB"),
        ("XDS_CLIENT_BACKOFF_RANDOM_FACTOR", "nan"),
    ],
)
def test_a_bad_variable_is_named(name, text):
    with pytest.raises(ConfigError, match=name) as error:
        load(TLS | {name: text})
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("name", ["CONFIG_GRPC_XDS_NODE_METADATA", "CONFIG_GRPC_XDS_SERVER_TLS_CACERT"])
def test_a_variable_without_effect_earns_a_warning(name):
    (warning,) = load({name: "a:b"}).warnings
    assert "CONFIG_GRPC_XDS_" in warning


@pytest.mark.parametrize("faulty", ["CLIENT_TLS_CERT", "CLIENT_TLS_KEY", "SERVER_TLS_CACERT"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_faulty_tls_file_stops_the_start(tmp_path, faulty, exists):
    ca, file = PrivateCA(tmp_path), tmp_path / "faulty.pem"
    if exists:
        file.write_text("text")
    files = {"CLIENT_TLS_CERT": ca.cert_file, "CLIENT_TLS_KEY": ca.key_file, faulty: str(file)}
    with pytest.raises(ConfigError, match=r"faulty\.pem: "):
        load(TLS | {f"CONFIG_GRPC_XDS_{name}": path for name, path in files.items()})


def test_a_resource_gives_the_rules_that_the_same_file_does(tmp_path):
    metadata = {"text": "no", "digits": "007", "null": "null", "on": True, "n": [1, 2.5, None, {"<<": ""}]}
    route = "httproute/default/shop/rule/0/match/0/*"
    one = domain_with(
        {"key": route, "value": route, "descriptors": [{"key": "null", "value": "~", "rate_limit": LIMIT}]},
        {"key": "free", "rate_limit": {"unlimited": True, "name": "free"}, "detailed_metric": True},
        {"key": "shut", "rate_limit": {"unit": "DAY", "requests_per_unit": 0}, "shadow_mode": True},
        {"key": "vip", "rate_limit": LIMIT | {"replaces": [{"name": "free"}]}, "quota_mode": True},
        {"key": "noted", "value": " é\n", "metadata": metadata},
    )
    file = write(tmp_path / "rules.yaml", json.dumps({key: one[key] for key in ("domain", "descriptors")}))
    domains, warnings = read(one)
    assert plain(domains["shop"]) == plain(load_rules(file, ()).domains["shop"])
    assert (domains["shop"].rules[-1].metadata, warnings) == (metadata, [])


@pytest.mark.parametrize(
    ("configs", "problem"),
    [
        ([{"name": "r"}], "resource 'r': domain: the domain is missing"),
        ([domain_with({"key": "a"}, {})], r"descriptors\[1\]: the rule has no key"),
        ([domain_with({"key": "a"}, {"key": "a"})], r"descriptors\[1\]: an earlier rule"),
        ([domain_with({"key": "a", "rate_limit": {}})], "the unit must be one of"),
        ([config(1, unit=99)], "the unit must be one of"),
        ([config(1, unlimited=True)], "an unlimited rule has no unit"),
        ([config(1, name="a", replaces=[{"name": "a"}])], "must name another limit"),
        ([domain_with({"key": "a", "metadata": {"n": math.nan}})], "resource 'r': .*NaN"),
        ([config(1), domain_with()], "'shop' is in resource 'r' too; keep it in one resource"),
    ],
)
def test_a_mistake_names_its_resource_and_rule(configs, problem):
    with pytest.raises(ConfigError, match=problem):
        read(*configs)


@pytest.mark.parametrize(("url", "value"), [("example.com/Cluster", b""), (TYPE_URL, b"\xff")])
def test_what_is_no_rate_limit_config_is_refused(url, value):
    with pytest.raises(ConfigError, match="RateLimitConfig"):
        read_resources([any_pb2.Any(type_url=url, value=value)], merge=False)


def test_merged_resources_are_ordered_by_name():
    assert load({"MERGE_DOMAIN_CONFIG": "true"}).xds.merge_domains
    domains, _ = read(config(1, key="z") | {"name": "b"}, config(1, key="y") | {"name": "a"}, merge=True)
    assert [rule.key for rule in domains["shop"].rules] == ["y", "z"]
