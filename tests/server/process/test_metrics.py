"""What /metrics shows, read from real servers as Prometheus would read it."""

import asyncio
import json
import os
import re
import signal
import threading

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from ratelimit import ManualClock, MemoryStore
from ratelimit.redis import RedisStore
from tests.support.files import ROOT, write
from tests.support.internals import Exposition, Metrics, backend_of, dispatcher_module, load_settings
from tests.support.listeners import ENVOY, RESET, TAKE, TAKE_ALL, Visitor, envoy_request, listening
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import workers_of
from tests.support.redis import RedisServer
from tests.support.rules import START
from tests.support.server import ServerProcess
from tests.support.workers import reach_every_worker, take

CHECK = "/ratelimit.v1.KeyedResultLimiterService/Check"
OVERRIDE = {"requests_per_unit": 5, "unit": "DAY"}

LIMITERS = """
limiters:
  api: 3/day
  trial: {limit: 1/day, shadow: true}
  strict: {limit: 3/day, fail: closed}
"""
RULES = """
domain: edge
descriptors:
  - {key: user, rate_limit: &ten {unit: day, requests_per_unit: 10}}
  - {key: dry, rate_limit: *ten, shadow_mode: true}
  - {key: named, limiter: api}
  - {key: path, value: "/a:b|*", rate_limit: *ten}
  - {key: remote_address, value: 10.0.0.1, rate_limit: *ten}
  - key: plan
    value: gold
    descriptors:
      - {key: user, descriptors: [{key: verb, rate_limit: *ten}]}
"""


class Page:
    """One scrape. `page(name, **labels)` is the value of that series, named without `ratelimit_`."""

    def __init__(self, server, path="/metrics", listener="http_listen"):
        status, self.text, self.headers = server.http(path, listener=listener)
        assert status == 200
        self.samples = [one for family in text_string_to_metric_families(self.text) for one in family.samples]
        self.series = {(one.name, *sorted(one.labels.items())): one.value for one in self.samples}
        assert len(self.series) == len(self.samples)
        # The parser would add `_total` to a counter's name, which Prometheus does not.
        assert {one.name for one in self.samples} == set(re.findall(r"^\w+", self.text, re.MULTILINE))

    def __call__(self, name, **labels):
        return self.series[f"ratelimit_{name}", *sorted(labels.items())]

    def verdicts(self, limiter):
        results = "allowed", "denied", "shadow_denied"
        return tuple(self("decisions_total", limiter=limiter, result=result) for result in results)

    def hits(self, key1, **labels):
        stats = "total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode"
        return tuple(self(f"service_rate_limit_{stat}", domain="edge", key1=key1, **labels) for stat in stats)

    def labels_of(self, name):
        return {label for one in self.samples if one.name == name for label in one.labels}


def ask(server, limiter="api", key="k", path=TAKE, way="grpc"):
    return server.call(way, path, {"limiter": limiter, "key": key})


def ask_envoy(server, cost=1, **entries):
    descriptor = {"entries": [{"key": key, "value": value} for key, value in entries.items()]}
    return server.status("grpc", ENVOY, {"domain": "edge", "descriptors": [descriptor], "hits_addend": cost})


@pytest.fixture
def settings(tmp_path):
    write(tmp_path / "edge.yaml", RULES)
    return load_settings(write(tmp_path / "limits.yaml", f"envoy_config: edge.yaml{LIMITERS}"), environ={})


def serving(settings, **changes):
    """Each HTTP listener takes a moment to stop, so Envoy's own stay shut."""
    return listening(settings, envoy_http_listen=None, envoy_debug_listen=None, **changes)


@pytest.fixture
def server(settings):
    with serving(settings) as visitor:
        yield visitor


def test_each_charge_counts_by_its_own_verdict_and_a_shadow_denies_nothing(server):
    assert Page(server).verdicts("api") == (0, 0, 0)
    group = {"charges": [{"limiter": name, "key": "k"} for name in ("trial", "api")]}
    answers = [server.call("grpc", TAKE_ALL, group)[1]["allowed"] for _ in range(5)]
    assert answers == [True, True, True, False, False]
    ask(server, "strict", path=CHECK)
    page = Page(server)
    assert [page.verdicts(name) for name in ("api", "trial", "strict")] == [(3, 2, 0), (1, 0, 4), (1, 0, 0)]


def test_calls_are_timed_and_their_errors_counted_over_grpc_and_http(server):
    for way in ("grpc", "http"):
        ask(server, way=way)
        ask(server, "unknown", way=way)
    page, method = Page(server), "KeyedResultLimiterService/Take"
    assert page("call_duration_seconds_count", method=method) == 4
    assert page("call_duration_seconds_bucket", method=method, le="+Inf") == 4
    assert page("call_duration_seconds_sum", method=method) > 0
    assert page("call_errors_total", method=method, code="NOT_FOUND") == 2
    assert page("store_duration_seconds_count") == 2


def test_callers_cannot_add_a_series(server):
    def call_as(number):
        text = f"caller{number}"
        override = OVERRIDE | {"requests_per_unit": number + 1, "unit_multiplier": number + 1}
        assert [
            ask(server, key=text)[0],
            ask(server, limiter=text)[0],
            ask_envoy(server, user=text),
            ask_envoy(server, path=f"/a:b|{text}"),
            ask_envoy(server, **{text: text}),
            server.status("grpc", ENVOY, envoy_request(domain=text, limit=override)),
            server.status("grpc", ENVOY, envoy_request(text, limit=override)),
            server.http(f"/{text}/{text}", {})[0],
        ] == ["OK", "NOT_FOUND", "OK", "OK", "OK", "OK", "OK", 404]

    call_as(0)
    before = Page(server)
    for number in range(1, 12):
        call_as(number)
    after = Page(server)
    assert after.series.keys() == before.series.keys()
    assert after.hits("override")[0] == 12
    assert "caller" not in after.text


def test_keys_and_evictions_follow_the_memory_store(settings):
    clock = ManualClock(START)
    with serving(settings, store=MemoryStore(clock=clock, max_keys=4)) as server:
        for key in "abcdef":
            ask(server, key=key)
        page = Page(server)
        assert (page("keys"), page("evictions_total")) == (4, 2)
        clock.advance(2 * 86_400)
        eventually(lambda: Page(server)("keys") == 0, "recovered keys to be dropped", pause=0.01)
        assert Page(server)("evictions_total") == 2


def test_an_outage_shows_as_degraded_verdicts_store_errors_and_an_open_breaker(settings):
    redis = RedisServer(password="hush")
    with redis, serving(settings, store=RedisStore(f"redis://:hush@{redis.address}", timeout=5)) as server:
        ask(server)
        page = Page(server)
        assert (page("breaker_open", node=redis.address), page("store_errors_total")) == (0, 0)

        redis.stop()
        ask(server)
        ask(server, "strict")
        assert (ask(server, path=RESET)[0], ask_envoy(server, user="ann")) == ("UNAVAILABLE",) * 2
        page = Page(server)
        assert (page("breaker_open", node=redis.address), page("store_errors_total")) == (1, 4)
        assert [page("degraded_total", limiter=name) for name in ("api", "strict", "trial")] == [1, 1, 0]
        assert (page.verdicts("api"), page.verdicts("strict")) == ((2, 0, 0), (0, 1, 0))
        assert page("service_should_rate_limit_error", err_type="redis_error") == 1
        assert "hush" not in page.text

        redis.start()
        eventually(lambda: Page(server)("breaker_open", node=redis.address) == 0, "recovery", pause=0.01)


def test_a_shed_call_is_degraded_but_is_no_error_of_the_store(settings, redis_server, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "MAX_WAITING", 0)
    with serving(settings, store=RedisStore(redis_server.url)) as server:
        ask(server)
        page = Page(server)
    assert (page("shed_total"), page("degraded_total", limiter="api"), page("store_errors_total")) == (
        1,
        1,
        0,
    )


def test_the_page_needs_no_token_and_has_no_envoy_names_without_rules(tmp_path):
    config = write(tmp_path / "limits.yaml", f"tokens: [{{env: T, role: use}}]{LIMITERS}")
    with serving(load_settings(config, environ={"T": "secret"})) as server:
        assert ask(server, way="http")[0] == "UNAUTHENTICATED"
        page = Page(server)
    assert page("call_errors_total", method="KeyedResultLimiterService/Take", code="UNAUTHENTICATED") == 1
    assert page.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert "ratelimit_service_" not in page.text


def test_odd_names_stay_text(tmp_path):
    names = ['a"} 1', "back\\slash\\n", "{le=x},#", "größe ☃"]
    forging = 'x"} 1\nforged 1\n#'
    rule = {"key": forging, "rate_limit": {"unit": "day", "requests_per_unit": 1}}
    write(tmp_path / "edge.yaml", json.dumps({"domain": "edge", "descriptors": [rule]}))
    config = json.dumps({"envoy_config": "edge.yaml", "limiters": dict.fromkeys(names, "1/day")})
    with serving(load_settings(write(tmp_path / "limits.yaml", config), environ={})) as server:
        for name in names:
            ask(server, name)
        ask_envoy(server, **{forging: "v"})
        page = Page(server)
    assert [page.verdicts(name) for name in names] == [(1, 0, 0)] * len(names)
    assert page.hits(forging)[0] == 1


def test_envoy_rules_count_costs_within_near_and_over_the_limit(server):
    seen = []
    for cost in (8, 1, 3, 2):
        ask_envoy(server, cost, user="ann")
        seen.append(Page(server).hits("user"))
    assert seen == [(8, 8, 0, 0, 0), (9, 9, 1, 0, 0), (12, 9, 2, 2, 0), (14, 9, 2, 4, 0)]

    ask_envoy(server, 13, dry="ann")
    for cost in (2, 2):
        ask_envoy(server, cost, named="ann")
    assert server.status("grpc", ENVOY, envoy_request(is_negative_hits=True)) == "OK"
    assert server.status("grpc", ENVOY, {"domain": "edge"}) == "INVALID_ARGUMENT"
    page = Page(server)
    assert page.hits("user") == seen[-1]
    assert (page.hits("dry"), page.hits("named")) == ((13, 0, 2, 3, 3), (4, 2, 0, 2, 0))
    assert (page.verdicts("@envoy"), page.verdicts("api")) == ((2, 2, 1), (1, 1, 0))
    assert page("service_total_requests", grpc_method="ShouldRateLimit") == 9
    assert page("service_response_time_seconds_bucket", grpc_method="ShouldRateLimit", le="+Inf") == 9
    assert page("service_should_rate_limit_error", err_type="service_error") == 1
    assert (page("service_config_load_success"), page("service_config_load_error")) == (1, 0)


def test_envoy_labels_are_the_first_two_levels_of_the_rule(server):
    ask_envoy(server, plan="gold", user="ann", verb="GET")
    ask_envoy(server, path="/a:b|c")
    ask_envoy(server, remote_address="10.0.0.1")
    page = Page(server)
    assert page.hits("plan_gold", key2="user")[0] == 1
    assert page.hits("path_/a_b_*")[0] == 1
    assert page.hits("remote_address_10_0_0_1")[0] == 1


def test_the_variables_of_envoy_open_a_port_for_the_page(tmp_path):
    write(tmp_path / "config" / "edge.yaml", RULES.replace("limiter: api", "rate_limit: *ten"))
    address = f"127.0.0.1:{free_port()}"
    environ = {
        "RATELIMIT_STORE": "memory",
        "RUNTIME_ROOT": str(tmp_path),
        "NEAR_LIMIT_RATIO": "0.5",
        "PROMETHEUS_ADDR": address,
        "PROMETHEUS_PATH": "/stats",
    }
    assert "envoy_metrics_listen" not in load_settings(environ=environ, envoy_env=True).addresses
    with serving(load_settings(environ=environ | {"USE_PROMETHEUS": "true"}, envoy_env=True)) as server:
        assert server.addresses["envoy_metrics_listen"] == address
        ask_envoy(server, 7, user="ann")
        assert Page(server, "/stats", "envoy_metrics_listen").hits("user") == (7, 7, 2, 0, 0)
        assert server.http(TAKE, {}, listener="envoy_metrics_listen")[0] == 404


def test_workers_add_up_count_each_reload_and_never_fall(tmp_path, redis_server, prefix):
    text = f"store: {redis_server.url}\nstore_prefix: {prefix}\nstore_timeout: 20s\nlimiters: {{api: 99/day}}"
    config, address = write(tmp_path / "limits.yaml", text), f"127.0.0.1:{free_port()}"
    visitor, pages = Visitor({"http_listen": address}), []

    def shows(calls, reloads):
        pages.append(page := Page(visitor))
        counted = tuple(page("reloads_total", result=result) for result in ("success", "error"))
        return (page.verdicts("api")[0], counted) == (calls, reloads)

    def call_every_worker():
        return sum(take(channel).allowed for channel in reach_every_worker(server))

    def reload(text):
        write(config, text)
        server.process.send_signal(signal.SIGHUP)

    with ServerProcess("--config", str(config), "--workers", "2", "--http-listen", address) as server:
        calls = call_every_worker()
        reload("limiters: [")
        eventually(lambda: shows(calls, (0, 2)), "both workers' counts", pause=0.005)
        reload(text)
        eventually(lambda: shows(calls, (2, 2)), "both workers' reloads", pause=0.005)

        victim = min(workers_of(server))
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: len(workers_of(server) - {victim}) == 2, "a replacement")
        calls += call_every_worker()
        eventually(lambda: shows(calls, (2, 2)), "the replacement's counts", pause=0.005)

    allowed = [page.verdicts("api")[0] for page in pages]
    assert allowed == sorted(allowed)


def test_a_replacement_inherits_counters_but_not_gauges(tmp_path):
    def measure():
        return {("ratelimit_keys",): 5, ("ratelimit_evictions_total",): 2}.items()

    asyncio.run(Exposition(measure, tmp_path, 0).publish())
    lines = asyncio.run(Exposition(measure, tmp_path, 0).page(for_envoy=False)).decode().splitlines()
    assert {"ratelimit_keys 5.0", "ratelimit_evictions_total 4.0"} <= set(lines)


def test_a_worker_that_cannot_leave_its_counts_fails_scrapes_but_serves_and_stops(settings, tmp_path):
    with serving(settings, metrics_dir=tmp_path / "counts") as server:
        assert (server.http("/metrics")[0], ask(server)[0]) == (500, "OK")


def shipped_queries():
    """Each with the text that shows its labels."""
    dashboard = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            yield variable["query"], "{{" + variable["name"] + "}}"
    for panel in dashboard["panels"]:
        yield from ((target["expr"], target["legendFormat"]) for target in panel.get("targets", ()))
    for group in yaml.safe_load((ROOT / "deploy" / "alerts.yaml").read_text())["groups"]:
        yield from ((rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"])


def test_what_the_dashboard_the_alerts_and_the_manual_name_is_on_the_page(settings, redis_server, prefix):
    with serving(settings, store=RedisStore(redis_server.url, prefix=prefix, timeout=20)) as server:
        ask(server, "unknown")
        ask_envoy(server, plan="gold", user="ann", verb="GET")
        page = Page(server)

    queries = list(shipped_queries())
    assert queries
    for query, caption in queries:
        names = re.findall(r"\bratelimit_\w+", query)
        assert names, query
        assert set(names) <= {one.name for one in page.samples}, query
        grouped = " ".join(re.findall(r"\b(?:by|on|ignoring) \((.*?)\)", query))
        labels = re.findall(r"\w+", grouped) + re.findall(r"(\w+)=~?\"", query)
        labels += re.findall(r"{{(?: \$labels\.)?(\w+) ?}}", caption)
        assert set(labels) <= {"job", "instance"}.union(*map(page.labels_of, names)), query
        for pair in re.findall(r'(\w+)="(.*?)"', query):
            assert any(series[0] in names and pair in series for series in page.series), query

    manual = (ROOT / "docs" / "operating" / "metrics.md").read_text()
    families = re.findall(r"^# TYPE ratelimit_(?:service_)?(\w+)", page.text, re.MULTILINE)
    assert [name for name in families if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("workers", [False, True])
def test_the_loop_runs_while_a_long_page_is_built(tmp_path, workers):
    metrics = Metrics()
    for number in range(1000):
        metrics.decisions[f"l{number}"][0] = number
    metrics.task_crashes["sweep"] += 1
    begun, served = threading.Event(), threading.Event()

    def measure():
        for sample in metrics.samples(backend_of(MemoryStore())):
            if sample[0] == ("ratelimit_degraded_total", "l500"):
                begun.set()
                assert served.wait(PATIENCE)
            yield sample

    async def scrape():
        page = asyncio.create_task(Exposition(measure, tmp_path if workers else None, 0).page(for_envoy=True))
        await asyncio.to_thread(begun.wait, PATIENCE)
        metrics.decisions["new"]  # As a reload would add one.
        served.set()
        return (await page).decode().splitlines()

    lines = asyncio.run(scrape())
    assert len(lines) == len(set(lines))
    assert 'ratelimit_task_crashes_total{task="sweep"} 1.0' in lines
    assert {
        f'ratelimit_decisions_total{{limiter="l{n}",result="allowed"}} {n}.0' for n in range(1000)
    } <= set(lines)


@pytest.mark.skipif(not os.access("/proc/self/stat", os.R_OK), reason="no /proc")
async def test_process_series_add_up_over_workers_but_for_the_start_time(tmp_path):
    async def values(worker):
        text = (await Exposition(list, tmp_path, worker).page(for_envoy=False)).decode()
        return {name: float(value) for name, value in re.findall(r"^process_(\w+) (.+)", text, re.MULTILINE)}

    one, two = await values(0), await values(1)
    assert min(one["resident_memory_bytes"], one["virtual_memory_bytes"], one["cpu_seconds_total"]) > 0
    assert (two["max_fds"], two["start_time_seconds"]) == (2 * one["max_fds"], one["start_time_seconds"])
