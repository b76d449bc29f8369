"""The two promises, shown on the release itself: its programs keep working, and its replicas can stay."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import cycle

import httpx
import pytest

from ratelimit_client import Client, InvalidRequestError
from tests.support import release
from tests.support.files import write
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.rules import unique_name

pytestmark = pytest.mark.xdist_group("release")

RATES = "token_bucket", "leaky_bucket", "fixed_window", "sliding_window", "sliding_window_counter"
HUGE = 10**12
# The servers read the real clock, so nothing may recover, and no window may end, while a test runs.
PERIOD = "10000d"
LIMITERS = {
    **{
        name: {"algorithm": name, "limit": f"10/{PERIOD}", "tiers": {"pro": f"20/{PERIOD}"}} for name in RATES
    },
    "concurrency": {"algorithm": "concurrency", "limit": 10, "tiers": {"pro": 20}},
    "huge": {"algorithm": "fixed_window", "limit": f"{HUGE}/{PERIOD}"},
    "log": {"algorithm": "sliding_window", "limit": f"400/{PERIOD}"},
}
PREFIX, SECRET = "mixed", "a-secret-that-both-versions-know"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return release.release(tmp_path_factory.mktemp("release")), release.checkout()


@pytest.fixture(scope="module")
def surfaces(versions):
    old = versions[0].answer("-m", "tests.support.surface")
    return old, versions[1].answer("-m", "tests.support.surface", given=old["words"])


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


class Replica:
    """A server, with the checkout's SDK as its client."""

    def __init__(self, addresses, client, http):
        self.addresses, self.client, self.http = addresses, client, http

    def by_id(self, method, reservation_id, **fields):
        url = f"http://{self.addresses['HTTP']}/ratelimit.v1.ReservationService/{method}"
        reply = self.http.post(url, json={"reservation_id": reservation_id, **fields})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def used(self, limiter, key, tier=None):
        return self.client.inspect(limiter, key, tier=tier).used


@contextmanager
def replicas(versions, config, *flags, variables=dict, token=None):
    flags = "--config", config, "--http-listen", "127.0.0.1:0", *flags
    shared = {"RATELIMIT_STORE_PREFIX": PREFIX, "RATELIMIT_STORE_TIMEOUT": "10s"}
    headers = {"authorization": f"Bearer {token}"} if token else {}
    with ExitStack() as stack:
        starting = [stack.enter_context(each.serving(*flags, **shared, **variables())) for each in versions]
        http = stack.enter_context(httpx.Client(headers=headers, timeout=PATIENCE, trust_env=False))
        found = [addresses() for addresses in starting]
        clients = [Client(each["gRPC"], timeout=PATIENCE, fail="closed", token=token) for each in found]
        yield [
            Replica(each, stack.enter_context(client), http)
            for each, client in zip(found, clients, strict=True)
        ]


@pytest.fixture(scope="module")
def fleet(versions, redis, tmp_path_factory):
    """An old replica and a new one."""
    config = json.dumps({"store": redis.url, "limiters": LIMITERS})
    with replicas(versions, write(tmp_path_factory.mktemp("fleet") / "limits.yaml", config)) as running:
        yield running


@pytest.fixture(scope="module")
def guarded_fleet(versions, redis, tmp_path_factory):
    """Another two, which want a token and serve Envoy's endpoints."""
    directory = tmp_path_factory.mktemp("guarded")
    rule = {"key": "user", "rate_limit": {"unit": "year", "requests_per_unit": 3}}
    rules = write(directory / "rules.yaml", json.dumps({"domain": "edge", "descriptors": [rule]}))
    tokens = [{"env": "SECRET", "role": "admin"}]
    config = {"store": redis.url, "limiters": LIMITERS, "tokens": tokens, "envoy_config": str(rules)}

    def variables():
        hosts = dict.fromkeys(["HOST", "DEBUG_HOST"], "127.0.0.1")
        return {"SECRET": SECRET, "PORT": str(free_port()), "DEBUG_PORT": str(free_port()), **hosts}

    file = write(directory / "limits.yaml", json.dumps(config))
    with replicas(versions, file, "--envoy-env", variables=variables, token=SECRET) as running:
        yield running


@pytest.fixture(params=["old, then new", "new, then old"])
def pair(request, fleet):
    return fleet if request.param.startswith("old") else fleet[::-1]


@pytest.fixture
def key():
    return f"{unique_name()}: Zoë {{日本}} 100% 🙂"


# What a program can name.

# Users get these from a call. Their constructors take private types.
PRIVATE_CONSTRUCTORS = {
    "ratelimit.MultiResult.__init__",
    "ratelimit.aio.MultiResult.__init__",
    "ratelimit_client.Reservation.__init__",
    "ratelimit_client.AsyncReservation.__init__",
}


def broken_calls(old, new):
    """The ways in which a call that suits the parameters `old` can fail on `new`, or mean something else."""
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    kept = set()
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [kind for _, kind, _ in new]:
                yield f"*{name} is gone"
            continue
        is_unnamed = kind == "POSITIONAL_ONLY" or name == "self"
        kept.add(now_named := new[place][0] if is_unnamed and place < len(new) else name)
        if now_named not in by_name:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = by_name[now_named]
        if not is_unnamed and new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has become {new_kind}"
        if kind != "KEYWORD_ONLY" and new_place != place:
            yield f"{name} has moved"
        if default and new_default != default and not (new_default and "unstated" in (default, new_default)):
            yield f"the default of {name} has changed from {default} to {new_default}"
    for name, kind, default in new:
        if name not in kept and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("new", "fault"),
    [
        ([], "n is gone"),
        ([("n", "KEYWORD_ONLY", "1")], "n has become KEYWORD_ONLY"),
        ([("m", "POSITIONAL_OR_KEYWORD", "1"), ("n", "POSITIONAL_OR_KEYWORD", "1")], "n has moved"),
        ([("n", "POSITIONAL_OR_KEYWORD", "2")], "the default of n has changed from 1 to 2"),
        ([("n", "POSITIONAL_OR_KEYWORD", "1"), ("m", "KEYWORD_ONLY", None)], "m is new and required"),
    ],
)
def test_the_comparison_of_parameters_sees_a_break(new, fault):
    assert list(broken_calls([("n", "POSITIONAL_OR_KEYWORD", "1")], new)) == [fault]


def test_every_python_name_is_kept_with_its_parameters_and_bases(surfaces):
    old, new = (surface["names"] for surface in surfaces)
    assert {"ratelimit.aio.KeyedTokenBucket.take", "ratelimit_client.Reservation.id"} <= old.keys()
    faults = []
    for name, was in old.items():
        if name in PRIVATE_CONSTRUCTORS:
            continue
        if (now := new.get(name)) is None:
            faults.append(f"{name} is gone")
            continue
        faults += [
            f"{name} is no {base}" for base in was.get("bases", []) if base not in now.get("bases", [])
        ]
        if was.get("async") != now.get("async"):
            faults.append(f"{name} is called in another way")
        elif "parameters" in was:
            faults += [f"{name}: {fault}" for fault in broken_calls(was["parameters"], now["parameters"])]
    assert not faults, "\n".join(faults)


def test_every_command_and_flag_is_kept(surfaces):
    old, new = (surface["commands"] for surface in surfaces)
    assert "ratelimit override set --ttl" in old
    assert {name: new.get(name) for name in old} == old
    added = [name for name in new.keys() - old.keys() if new[name].get("required")]
    assert [name for name in added if name.split(" -")[0].split(" argument")[0] in old] == []


def test_every_configuration_key_and_variable_is_kept(surfaces):
    old, new = surfaces
    assert old["known"]["keys"] == old["words"]["keys"]
    assert new["known"] == old["known"]
    # `validate` has nothing to say of these, so the next test uses them.
    unseen = set(old["words"]["variables"]) - set(old["known"]["variables"])
    assert unseen == {"RATELIMIT_SERVER", "RATELIMIT_TOKEN", "RATELIMIT_STORE_PREFIX"}


def test_each_command_line_asks_the_other_server(versions, guarded_fleet, redis):
    key, printed = unique_name(), []
    for version, replica in zip(versions, reversed(guarded_fleet), strict=True):
        variables = {"RATELIMIT_SERVER": replica.addresses["gRPC"], "RATELIMIT_TOKEN": SECRET}
        done = version.python("-m", "ratelimit_server", "take", "fixed_window", key, "--json", **variables)
        assert done.returncode == 0, done.stderr
        printed.append(json.loads(done.stdout))
    assert [each["remaining"] for each in printed] == [9, 8]
    assert printed[0].keys() <= printed[1].keys()
    assert redis.keys(key) == [f"{PREFIX}:v1:fixed_window:fw:{{{key}}}".encode()]


def test_every_http_route_answers_as_it_did(surfaces, guarded_fleet):
    routes = surfaces[0]["words"]["routes"]

    def statuses(replica):
        return {
            (kind, verb, route): replica.http.request(verb, f"http://{address}{route}", json={}).status_code
            for kind, address in replica.addresses.items()
            if "gRPC" not in kind
            for route in routes
            for verb in ("GET", "POST")
        }

    old, new = map(statuses, guarded_fleet)
    # A POST that names no limiter gets 404 too, but a GET of its route gets 405.
    served = {call: status for call, status in old.items() if status != 404}
    assert {route for *_, route in served} == set(routes)
    assert {call: new.get(call) for call in served} == served


def test_the_example_configuration_of_the_release_means_the_same(versions):
    command = "-m", "ratelimit_server", "validate", "--config", versions[0].tree / "examples/limits.yaml"
    old, new = (version.python(*command) for version in versions)
    assert (old.returncode, new.returncode, new.stdout) == (0, 0, old.stdout), new.stderr


PROGRAM = """
import asyncio, json, sys
from ratelimit_client import AsyncClient, Check, Client, Take, UnknownLimiterError

address, key = json.load(sys.stdin)
seen = {}
with Client(address, timeout=20, fail="closed") as client:
    bucket = client.keyed("token_bucket")
    seen["take"] = bucket.take(key, 2, tier="pro", request_id=key).remaining, bucket.allow(key)
    seen["group"] = client.take_all([("token_bucket", key), ("fixed_window", key, 11)]).denied_by
    seen["batch"] = [each.remaining for each in client.batch([Take("log", key, 5), Check("log", key)])]
    with client.reserve([("sliding_window", key, 6), ("concurrency", key)]) as held:
        seen["reserve"] = held.renew(120), held.settle({"sliding_window": 2})
    client.set_override("sliding_window", key, "50/10000d", ttl=60)
    seen["list"] = key in [each.key for each in client.list_overrides("sliding_window")]
    state = client.inspect("sliding_window", key)
    seen["inspect"] = state.source, state.limit, state.used, client.clear_override("sliding_window", key)
    bucket.block(key, 600)
    seen["block"] = bucket.allow(key), bucket.reset(key), bucket.allow(key)
    try:
        client.keyed("misspelt").take(key)
    except UnknownLimiterError as error:
        seen["error"] = str(error)

async def crowd():
    async with AsyncClient(address, timeout=20, fail="closed") as client:
        return sum(await asyncio.gather(*(client.keyed("leaky_bucket").allow(key) for _ in range(30))))

print(json.dumps(seen | {"crowd": asyncio.run(crowd())}))
"""


@pytest.mark.parametrize(("sdk", "server"), [(0, 1), (1, 0)], ids=["old SDK", "new SDK"])
def test_each_sdk_works_with_the_other_server(versions, fleet, key, sdk, server):
    assert versions[sdk].answer("-c", PROGRAM, given=[fleet[server].addresses["gRPC"], key]) == {
        "take": [18, True],
        "group": ["fixed_window"],
        "batch": [395, 395],
        "reserve": [True, True],
        "list": True,
        "inspect": ["override", 50, 2, True],
        "block": [False, None, True],
        "error": "no limiter is named 'misspelt'",
        "crowd": 10,
    }


# What is stored.


@pytest.mark.parametrize("limiter", RATES)
def test_replicas_count_together(pair, key, limiter):
    results = [replica.client.keyed(limiter).take(key, 2) for replica in pair * 3]
    assert [(each.allowed, each.remaining) for each in results] == [
        *((True, left) for left in (8, 6, 4, 2, 0)),
        (False, 0),
    ]
    pair[0].client.keyed(limiter).reset(key)
    assert pair[1].used(limiter, key) == 0


@pytest.mark.parametrize("limiter", [*RATES, "concurrency"])
def test_replicas_that_race_admit_exactly_the_limit(fleet, key, limiter):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda replica: replica.client.reserve([(limiter, key)]), fleet * 12)
        assert sum(map(bool, answers)) == 10


def test_replicas_count_envoys_checks_together(guarded_fleet, key):
    body = {"domain": "edge", "descriptors": [{"entries": [{"key": "user", "value": key}]}]}
    urls = [f"http://{replica.addresses['HTTP: /healthcheck, /json']}/json" for replica in guarded_fleet * 2]
    assert [guarded_fleet[0].http.post(url, json=body).status_code for url in urls] == [200, 200, 200, 429]


@pytest.mark.parametrize("limiter", [*RATES, "concurrency"])
def test_replicas_share_blocks(pair, key, limiter):
    first, second = (replica.client.keyed(limiter) for replica in pair)
    first.block(key, 600)
    denial = second.check(key)
    assert not denial.allowed
    assert 500 < pair[1].client.inspect(limiter, key).blocked_for <= 600
    second.reset(key)
    assert first.check(key).allowed


def test_replicas_share_request_ids(pair, key):
    first, second = (replica.client for replica in pair)
    charges = [("token_bucket", key, 3), ("sliding_window", key, 4)]
    for client in first, second:
        assert client.keyed("fixed_window").take(key, 2, tier="pro", request_id=f"a{key}").remaining == 18
        assert client.take_all(charges, request_id=f"b{key}").allowed
    held = [client.reserve(charges, request_id=f"c{key}") for client in (first, second)]
    assert held[0].id
    assert held[1].id == held[0].id
    assert [pair[1].used(name, key) for name in ("fixed_window", "token_bucket", "sliding_window")] == [
        2,
        6,
        8,
    ]
    with pytest.raises(InvalidRequestError):
        second.keyed("fixed_window").take(key, 3, tier="pro", request_id=f"a{key}")


def test_replicas_share_the_request_ids_of_a_token(guarded_fleet, key):
    takes = [replica.client.keyed("fixed_window").take(key, request_id=key) for replica in guarded_fleet]
    assert [each.remaining for each in takes] == [9, 9]


@pytest.mark.parametrize("shared", [False, True], ids=["a key", "the shared state"])
@pytest.mark.parametrize("tier", [None, "pro"])
@pytest.mark.parametrize("ending", ["Settle", "Cancel"])
def test_a_replica_renews_and_ends_the_others_reservation(pair, key, shared, tier, ending):
    maker, other = pair
    key = None if shared else key
    names = [*RATES, "concurrency", "huge"]
    if shared:
        for name in names:
            maker.client.limiter(name).reset()
    cost = 15 if tier else 5
    held = maker.client.reserve([(name, key, HUGE if name == "huge" else cost) for name in names], tier=tier)
    assert held.id

    renewal = other.by_id("Renew", held.id, ttl="3600s")
    assert renewal["renewed"]
    assert datetime.fromisoformat(renewal["expiresAt"]).timestamp() > held.expires_at + 3000

    if ending == "Settle":
        costs = [{"index": index, "n": 2} for index in range(len(RATES))] + [{"index": 6, "n": HUGE - 7}]
        assert other.by_id("Settle", held.id, costs=costs) == {"settled": True}
        used = [2] * len(RATES) + [0, HUGE - 7]
    else:
        assert other.by_id("Cancel", held.id) == {"cancelled": True}
        used = [0] * len(names)
    assert maker.by_id("Cancel", held.id) == {"cancelled": False}
    assert [maker.used(name, key) for name in names] == used


@pytest.mark.parametrize("refunders", [[0], [1], [0, 1]], ids=["old", "new", "both"])
def test_refunds_deep_in_a_sliding_log_never_admit_too_much(fleet, key, refunders):
    """The release may lose a refund that lies over 32 entries from both ends, which errs towards denying."""
    held = [replica.client.reserve([("log", key, 4)]) for replica in fleet * 45]
    for reservation, refunder in zip(held[38:50], cycle(refunders)):
        assert fleet[refunder].by_id("Settle", reservation.id, costs=[{"index": 0, "n": 1}])["settled"]
    charged, refunded = 90 * 4, 12 * 3
    if refunders == [1]:
        assert fleet[1].used("log", key) == charged - refunded < fleet[0].used("log", key)
    for replica in fleet:
        assert charged - refunded <= replica.used("log", key) <= charged
    admitted = sum(replica.client.keyed("log").allow(key, 2) for replica in fleet[::-1] * 22) * 2
    assert 400 - charged <= admitted <= 400 - charged + refunded


def await_limit(replica, key, limit):
    def follows():
        return replica.client.keyed("token_bucket").check(key).limit == limit

    eventually(follows, f"a limit of {limit}", pause=0.01)


def test_replicas_share_overrides(pair, key):
    first, second = pair
    override = first.client.set_override("token_bucket", key, "50/day", burst=70, ttl=600)
    await_limit(second, key, 70)
    assert override in second.client.list_overrides("token_bucket")
    assert second.client.clear_override("token_bucket", key)
    await_limit(first, key, 10)


@pytest.mark.parametrize("lost", [["table"], ["table", "expiries", "log"]], ids=["the table", "everything"])
def test_replicas_agree_after_redis_loses_the_overrides(fleet, redis, key, lost):
    fleet[0].client.set_override("token_bucket", key, "70/day")
    await_limit(fleet[1], key, 70)
    assert redis.client.delete(*(f"{PREFIX}:v1:@overrides:{part}:{{overrides}}" for part in lost))
    for replica in fleet:
        await_limit(replica, key, 10)
    fleet[1].client.set_override("token_bucket", key, "80/day")
    await_limit(fleet[0], key, 80)
