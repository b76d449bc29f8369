"""statsd and DogStatsD, read from sockets that the tests open."""

import json
import os
import re
import select
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from ratelimit import ConfigError, MemoryStore
from tests.support.files import write
from tests.support.internals import load_settings
from tests.support.polling import PATIENCE, eventually
from tests.support.server import COMMAND, InProcessServer

RULES = """
domain: edge
descriptors:
  - {key: user, detailed_metric: true, rate_limit: &two {unit: year, requests_per_unit: 2}}
  - {key: a, value: 10.0.0.1, descriptors: [{key: b, descriptors: [{key: c, rate_limit: *two}]}]}
  - {key: odd, value: "x:1|c\\ny,z", rate_limit: *two}
"""
RULE = "ratelimit.service.rate_limit.edge"
LOADS = "ratelimit.service.config_load_success"
CALLS = "ratelimit_server.ShouldRateLimit.total_requests"


class Collector:
    """Holds its port from the start. Over TCP, it refuses connections until `listen`."""

    def __init__(self, kind):
        self.socket, self.text = socket.socket(type=kind), ""
        self.socket.bind(("127.0.0.1", 0))
        self.socket.setblocking(False)
        self.variables = {"STATSD_HOST": "127.0.0.1", "STATSD_PORT": str(self.socket.getsockname()[1])}

    def lines(self):
        with suppress(BlockingIOError):
            while True:
                if self.socket.type == socket.SOCK_DGRAM:
                    packet = self.socket.recv(65_536)
                    assert len(packet) <= 1432
                    self.text += packet.decode()
                else:
                    with self.socket.accept()[0] as stream, stream.makefile() as file:
                        self.text += file.read()
        return self.text.splitlines()

    def counts(self):
        counts = Counter()
        for line in self.lines():
            name, value, kind = re.fullmatch(r"([^:|]+):([\d.]+)\|(c|ms)(?:\|[@#][^|]+)*", line).groups()
            if kind == "c":
                counts[name] += int(value)
        return counts


@pytest.fixture
def tcp():
    collector = Collector(socket.SOCK_STREAM)
    with collector.socket:
        yield collector


@pytest.fixture
def udp():
    collector = Collector(socket.SOCK_DGRAM)
    with collector.socket:
        yield collector


@pytest.fixture
def environ(tmp_path):
    write(tmp_path / "config" / "edge.yaml", RULES)
    return (
        {"RATELIMIT_STORE": "memory", "RUNTIME_ROOT": str(tmp_path), "RATELIMIT_TRANSPORT": "grpcio"}
        | dict.fromkeys(("GRPC_HOST", "HOST", "DEBUG_HOST"), "127.0.0.1")
        | dict.fromkeys(("GRPC_PORT", "PORT", "DEBUG_PORT"), "0")
    )


def load(environ):
    return load_settings(environ=environ, envoy_env=True)


@contextmanager
def serving(environ):
    fields = {name: value for name, value in vars(load(environ)).items() if name not in ("limiters", "store")}
    with InProcessServer(MemoryStore(), **fields) as server:
        yield server.addresses["envoy_http_listen"]


def ask(address, domain="edge", limit=None, **entries):
    descriptor = {"entries": [{"key": key, "value": value} for key, value in entries.items()], "limit": limit}
    body = json.dumps({"domain": domain, "descriptors": [descriptor]}).encode()
    try:
        with build_opener(ProxyHandler({})).open(f"http://{address}/json", body, PATIENCE) as response:
            return response.status
    except HTTPError as error:
        with error:
            return error.code


def test_a_stopping_server_sends_the_references_names_and_no_callers_text(environ, tcp):
    tcp.socket.listen()
    with serving(environ | tcp.variables | {"STATS_FLUSH_INTERVAL": "1h", "SHADOW_MODE": "true"}) as web:
        assert [ask(web, user="evil:1|c\nmore") for _ in range(3)] == [200] * 3
        ask(web, a="10.0.0.1", b="evil", c="evil")
        ask(web, odd="x:1|c\ny,z")
        for domain in ("edge", "evil"):
            ask(web, domain, {"requests_per_unit": 9, "unit": "DAY"}, evil="evil")
        assert ask(web, "", user="ann") == 400
    once = ("a_10_0_0_1.b.c", "odd_x_1_c_y,z", "override")
    assert tcp.counts() == {
        f"{RULE}.user.total_hits": 3,
        f"{RULE}.user.within_limit": 2,
        f"{RULE}.user.near_limit": 1,
        f"{RULE}.user.over_limit": 1,
        **{f"{RULE}.{path}.{stat}": 1 for path in once for stat in ("total_hits", "within_limit")},
        "ratelimit.service.global_shadow_mode": 1,
        "ratelimit.service.call.should_rate_limit.service_error": 1,
        LOADS: 1,
        CALLS: 8,
    }
    assert sum(line.endswith("|ms") for line in tcp.lines()) == 8


@pytest.mark.parametrize("calls", [125, 600])
def test_many_calls_give_a_sample_of_times_and_extra_tags_end_each_name(environ, udp, calls):
    environ |= {"STATSD_PROTOCOL": "udp", "EXTRA_TAGS": "v:1.2,az:b", "STATS_FLUSH_INTERVAL": "1h"}
    with serving(environ | udp.variables) as web, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: ask(web, user="ann"), range(calls)))
    assert udp.counts()[f"{CALLS}.__az=b.__v=1_2"] == calls
    timer = r"ratelimit_server\.ShouldRateLimit\.response_time\.__az=b\.__v=1_2:(.+)\|ms(?:\|@(.+))?\n"
    times, rates = zip(*re.findall(timer, udp.text), strict=True)
    assert len(times) == 100
    assert list(times) == sorted(times, key=float)
    # statsd_exporter counts a value a whole number of times. Other collectors keep the fraction.
    weights = [1 / float(rate or 1) for rate in rates]
    assert sum(map(int, weights)) == round(sum(weights)) == calls


def test_dogstatsd_has_real_tags_and_the_first_mogrifier_that_matches(environ, udp):
    environ |= {
        "USE_DOG_STATSD": "true",
        "EXTRA_TAGS": "az:b",
        "DD_ENV": "prod",
        "USE_DOG_STATSD_MOGRIFIERS": "rule,REST",
        "DOG_STATSD_MOGRIFIER_RULE_PATTERN": r"\.rate_limit\.([^.]+)\.(.+)\.(\w+)$",
        "DOG_STATSD_MOGRIFIER_RULE_NAME": "ratelimit.rule.$3",
        "DOG_STATSD_MOGRIFIER_RULE_TAGS": "domain:$1,rule:$2",
        "DOG_STATSD_MOGRIFIER_REST_PATTERN": "total_.*",
        "DOG_STATSD_MOGRIFIER_REST_NAME": "$0.$7",
    }
    with serving(environ | udp.variables) as web:
        ask(web, a="10.0.0.1", b="1", c="2")
    assert {
        "ratelimit.rule.total_hits:1|c|#az:b,env:prod,domain:edge,rule:a_10_0_0_1.b.c",
        "total_requests.$7:1|c|#az:b,env:prod",
        f"{LOADS}:1|c|#az:b,env:prod",
    } <= set(udp.lines())


def test_counts_wait_for_a_collector_that_is_down_and_are_sent_once(environ, tcp, caplog):
    with serving(environ | tcp.variables | {"STATS_FLUSH_INTERVAL": "100ms"}) as web:
        assert ask(web, user="ann") == 200
        eventually(lambda: "cannot send metrics" in caplog.text, "a warning")
        assert [ask(web, user="ann") for _ in range(2)] == [200, 429]
        tcp.socket.listen()
        eventually(lambda: tcp.counts()[CALLS] == 3, "the counts")
        ask(web, user="ann")
    assert (tcp.counts()[f"{RULE}.user.total_hits"], tcp.counts()[LOADS]) == (4, 1)
    assert caplog.text.count("cannot send metrics") == 1


def test_workers_add_up_across_a_reload(environ, udp, tmp_path, redis_server, prefix):
    environ |= udp.variables | {"USE_DOG_STATSD": "true", "STATS_FLUSH_INTERVAL": "200ms"}
    environ |= {"RATELIMIT_STORE": redis_server.url, "RATELIMIT_STORE_PREFIX": prefix}
    environ |= {"RATELIMIT_STORE_TIMEOUT": "20s", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    command = [COMMAND, "serve", "--envoy-env", "--workers", "2"]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stdout], [], [], PATIENCE)[0]
            web = re.findall(r"listening on (\S+)", process.stdout.readline() + process.stdout.readline())[1]
            for _ in range(15):
                ask(web, user="ann")
            write(tmp_path / "config" / "edge.yaml", RULES + "  - {key: new, rate_limit: *two}\n")
            eventually(lambda: udp.counts()[LOADS] == 2, "the reload")
            for _ in range(15):
                ask(web, user="ann")
        finally:
            process.terminate()
    counts = udp.counts()
    assert (counts[CALLS], counts[f"{RULE}.user.over_limit"], counts[LOADS]) == (30, 28, 2)


@pytest.mark.parametrize(
    ("variables", "protocol", "warning"),
    [
        ({}, None, "USE_STATSD is not set"),
        ({"USE_STATSD": "true"}, "tcp", None),
        ({"STATSD_PORT": "8125"}, "tcp", None),
        ({"USE_STATSD": "false", "STATSD_PORT": "unread"}, None, None),
        ({"USE_PROMETHEUS": "true", "STATSD_PORT": "8125"}, None, None),
        ({"USE_STATSD": "true", "DISABLE_STATS": "true"}, None, None),
        ({"USE_STATSD": "false", "USE_DOG_STATSD": "true"}, "udp", None),
        ({"USE_STATSD": "true", "USE_DOG_STATSD": "true"}, "udp", "USE_STATSD is ignored"),
        ({"STATS_FLUSH_INTERVAL": "0"}, "tcp", "STATS_FLUSH_INTERVAL is outside"),
    ],
)
def test_what_turns_statsd_on(environ, variables, protocol, warning):
    settings = load(environ | variables)  # No server runs, so nothing is sent.
    statsd = settings.statsd
    assert (statsd and (statsd.host, statsd.port, statsd.protocol)) == (
        protocol and ("localhost", 8125, protocol)
    )
    assert [text.startswith(warning) for text in settings.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("STATSD_PORT", "0"),
        ("STATSD_PORT", "70000"),
        ("STATS_FLUSH_INTERVAL", "10"),
        ("EXTRA_TAGS", "a:b,c"),
        ("DOG_STATSD_MOGRIFIER_A_PATTERN", "("),
        ("DOG_STATSD_MOGRIFIER_A_NAME", ""),
    ],
)
def test_a_bad_variable_is_named(environ, name, text):
    environ |= {"USE_DOG_STATSD": "true", "USE_DOG_STATSD_MOGRIFIERS": "A"}
    environ |= {"DOG_STATSD_MOGRIFIER_A_PATTERN": "a", "DOG_STATSD_MOGRIFIER_A_NAME": "b"}
    with pytest.raises(ConfigError, match=name):
        load(environ | {name: text})
