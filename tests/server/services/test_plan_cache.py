"""A request that repeats reuses its plan and its matches, and is answered as if it did not."""

import gc
import random
import tracemalloc
import weakref
from contextlib import ExitStack
from unittest import mock

import grpc
import pytest

from ratelimit import MemoryStore
from ratelimit.v1.batch_service_pb2 import BatchServiceBatchRequest
from ratelimit_client import Client
from tests.support.internals import RateLimitRequest, counting_module, plan_cache_module
from tests.support.server import InProcessServer, settings_of

ENVOY = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
RULES = """
domain: shop
descriptors:
  - {key: user, limiter: api}
  - {key: tenant, descriptors: [{key: user, limiter: api}]}
  - {key: path, rate_limit: {unit: minute, requests_per_unit: 6}}
"""


def serve(server, limit):
    settings = settings_of({"api": limit}, RULES)
    server.serve(settings.limiters, envoy=settings.envoy)


@pytest.fixture
def open_server(clock):
    with ExitStack() as stack:

        def opened():
            server = stack.enter_context(InProcessServer(MemoryStore(clock=clock)))
            serve(server, "5/minute")
            server.client = stack.enter_context(Client(server.address, timeout=10, fail="closed"))
            server.envoy = stack.enter_context(grpc.insecure_channel(server.address)).unary_unary(ENVOY)
            return server

        yield opened


def act(server, action, key):
    client = server.client
    match action:
        case "take":
            return client.keyed("api").take(key)
        case "envoy":
            entries = ({"entries": [{"key": name, "value": key}]} for name in ("user", "path"))
            return server.envoy(RateLimitRequest(domain="shop", descriptors=entries).SerializeToString())
        case "inspect":
            return client.inspect("api", key)
        case "override":
            return client.set_override("api", key, "9/minute")
        case "brief override":
            return client.set_override("api", key, "2/minute", ttl=7)
        case "clear":
            return client.clear_override("api", key)
        case "reload":
            return serve(server, f"{ord(key) - 90}/minute")


@pytest.mark.parametrize("seed", range(3))
def test_answers_are_those_of_a_server_that_keeps_no_plan(open_server, clock, seed):
    keeping, forgetting, chance, most_kept = open_server(), open_server(), random.Random(seed), 0
    weights = {
        "take": 30,
        "envoy": 30,
        "inspect": 10,
        "override": 1,
        "brief override": 2,
        "clear": 1,
        "reload": 1,
    }
    for action in chance.choices(list(weights), list(weights.values()), k=400):
        key = chance.choice("ab")
        clock.advance(chance.choice([0, 0, 1]))
        answer = act(keeping, action, key)
        forgetting.kept_plans.clear()
        with mock.patch.object(
            counting_module, "keeping_reader", return_value=counting_module.read_descriptor
        ):
            assert act(forgetting, action, key) == answer
        most_kept = max(most_kept, len(keeping.kept_plans))
    assert most_kept >= 4


def test_equal_reservations_are_separate_ones(open_server):
    client = open_server().client
    assert len({client.reserve([("api", "ann")]).id for _ in range(4)}) == 4


def test_only_requests_that_repeat_are_kept_and_only_so_many(open_server, monkeypatch):
    monkeypatch.setattr(plan_cache_module, "_MOST_BYTES", 800)
    api = (server := open_server()).client.keyed("api")
    for index in range(40):
        api.take(f"once:{index}")
    assert not server.kept_plans
    for index in range(80):
        api.take(f"twice:{index // 2:02}")
    assert len(server.kept_plans) == 10


def ask_envoy(server, *entries):
    server.envoy(RateLimitRequest(domain="shop", descriptors=[{"entries": entries}]).SerializeToString())


def test_nothing_kept_holds_on_to_the_rules_of_before_a_reload(open_server):
    server, levels = open_server(), []
    for _ in range(3):
        serve(server, "5/minute")
        top = server.dispatcher.settings.envoy.domains["shop"]
        levels.append([weakref.ref(top), weakref.ref(top.rules[1].children)])
        for _ in range(2):
            ask_envoy(server, {"key": "tenant", "value": "a"}, {"key": "user", "value": "b"})
    gc.collect()
    assert [[level() is not None for level in pair] for pair in levels] == [[False] * 2] * 2 + [[True] * 2]


def test_a_kept_descriptor_is_small_however_many_entries_it_has(open_server):
    ask_envoy(server := open_server(), {"key": "first"})
    tracemalloc.start()
    try:
        for index in range(200):
            ask_envoy(server, {"key": str(index)}, *[{}] * 120)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held / 200 < 2000


@pytest.mark.parametrize(("limiter", "kept"), [("api", 1), ("unknown", 0)])
def test_a_batch_with_a_mistake_is_not_kept(open_server, limiter, kept):
    request = BatchServiceBatchRequest(items=[{"limiter": name, "key": "a"} for name in ("api", limiter)])
    with grpc.insecure_channel((server := open_server()).address) as channel:
        for _ in range(2):
            channel.unary_unary("/ratelimit.v1.BatchService/Batch")(request.SerializeToString())
    assert len(server.kept_plans) == kept
