"""Every way to reach Redis, by URL and by a user's own client, and none that shows a password."""

import logging
import subprocess
import tempfile
import traceback
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import pytest
import redis
import redis.asyncio
from redis.backoff import NoBackoff

from ratelimit import Result
from ratelimit.redis import RedisStore
from ratelimit_client import Client
from tests.support.backends import MODES
from tests.support.cluster import Cluster
from tests.support.files import ROOT
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE
from tests.support.redis import RedisServer
from tests.support.rules import ALGORITHMS, Rule
from tests.support.sentinel import MASTER, SentinelGroup
from tests.support.server import COMMAND, ServerProcess, clean_environment
from tests.support.stores import exact_again
from tests.support.tls import PrivateCA

SECRET = "hunter2"
"""Part of every password here, right or wrong, however it is escaped."""
PASSWORD = f"{SECRET}@:/?#,%é"
LOGIN = f"app:{quote(PASSWORD, safe='')}@"
ADMIN = f"admin-{SECRET}"

PAGE = ROOT / "docs" / "operating" / "stores.md"
each_mode = pytest.mark.parametrize("mode", MODES)


class Deployment(NamedTuple):
    url: str
    primaries: list


def add_user(*nodes):
    """Give `app` the rights that the manual lists, and no others."""
    rights = PAGE.read_text().partition("ACL SETUSER app on >PASSWORD ~ratelimit:*")[2].partition("```")[0]
    for node in nodes:
        node.client.execute_command("ACL SETUSER", "app", "on", f">{PASSWORD}", "~*", *rights.split())


@contextmanager
def standalone(_):
    with RedisServer() as server:
        yield Deployment(server.url, [server])


@contextmanager
def unix(_):
    # A socket's path must be short, and pytest's directories are not.
    with tempfile.TemporaryDirectory() as directory, RedisServer("--unixsocket", f"{directory}/s") as server:
        yield Deployment(f"unix://{directory}/s", [server])


@contextmanager
def tls(ca):
    with RedisServer(tls=ca) as server:
        yield Deployment(f"rediss://{server.address}?ssl_ca_certs={ca.ca_file}", [server])


@contextmanager
def acl(_):
    with RedisServer(password=ADMIN) as server:
        add_user(server)
        yield Deployment(f"redis://{LOGIN}{server.address}/3?client_name=limits", [server])


@contextmanager
def sentinel(_):
    with SentinelGroup() as group, refusing_address() as dead:
        yield Deployment(group.url.replace("//", f"//{dead},"), [group.primary])


@contextmanager
def secure_sentinel(ca):
    with SentinelGroup(tls=ca, password=ADMIN, sentinel_password=ADMIN) as group:
        add_user(group.primary)
        rights = "on", f">watch-{SECRET}", "+sentinel|get-master-addr-by-name"
        group.sentinel.client.execute_command("ACL SETUSER", "watcher", *rights)
        options = f"sentinel_username=watcher&sentinel_password=watch-{SECRET}&ssl_ca_certs={ca.ca_file}"
        url = f"rediss+sentinel://{LOGIN}{group.sentinel.address}/{MASTER}/3?{options}"
        yield Deployment(url, [group.primary])


@contextmanager
def secure_cluster(ca):
    with Cluster(tls=ca, password=ADMIN) as cluster, refusing_address() as dead:
        add_user(*cluster.primaries)
        seeds = f"{dead},{cluster.primaries[0].address}"
        yield Deployment(f"rediss+cluster://{LOGIN}{seeds}?ssl_ca_certs={ca.ca_file}", cluster.primaries)


TOPOLOGIES = [standalone, unix, tls, acl, sentinel, secure_sentinel, secure_cluster]
WITH_LOGIN = [acl, secure_sentinel, secure_cluster]
WITH_TLS = [tls, secure_sentinel, secure_cluster]


def on(topologies):
    return pytest.mark.parametrize("topology", topologies, ids=lambda topology: topology.__name__)


@pytest.fixture(scope="module")
def deployed(request, tmp_path_factory):
    """`deployed(topology)` starts it once."""
    ca = PrivateCA(tmp_path_factory.mktemp("tls"))
    started = {}

    def get(topology):
        if topology not in started:
            running = topology(ca)
            started[topology] = running.__enter__()
            request.addfinalizer(partial(running.__exit__, None, None, None))
        return started[topology]

    return get


def told(*errors):
    return "".join(repr(error) + "".join(traceback.format_exception(error)) for error in errors)


def assert_counts_and_resets(limiter):
    keys = [f"clé:{index}" for index in range(12)]
    for key in keys:
        assert [limiter.allow(key, n) for n in (7, 4, 2)] == [True, False, True]
    limiter.reset(keys[0])
    assert [limiter.check(key).remaining for key in keys] == [10] + [1] * 11
    limiter.reset_all()
    assert [limiter.check(key).remaining for key in keys] == [10] * 12


@each_mode
@on(TOPOLOGIES)
def test_the_library_counts_and_resets(stores, deployed, topology, mode):
    store = stores.open(deployed(topology).url)
    for algorithm in ALGORITHMS:
        assert_counts_and_resets(stores.limiter(store, mode, Rule(algorithm, 10, 60), algorithm))
    assert stores.errors == []


@on(TOPOLOGIES)
def test_the_server_shares_a_limit_with_the_library_and_shows_no_password(stores, deployed, topology, prefix):
    url = deployed(topology).url
    with (
        ServerProcess("--store", url, "--limit", f"{prefix}=10/24h") as server,
        Client(server.address, timeout=PATIENCE, fail="closed") as client,
    ):
        exact_again(client.keyed(prefix), "key")
        assert client.keyed(prefix).take("key", 4) == Result(True, 10, 6)
    store = stores.open(url, clock=None, prefix="ratelimit")
    assert stores.limiter(store, "sync", Rule("token_bucket", 10, 86_400), prefix).take("key").remaining == 5
    assert "store: " in server.output
    assert SECRET not in server.output + server.errors


@on([acl, secure_sentinel])
def test_the_database_in_the_url_is_the_one_used(stores, deployed, topology):
    url, (primary,) = deployed(topology)
    assert stores.limiter(stores.open(url), "sync").take("key").remaining == 9
    assert list(primary.client.info("keyspace")) == ["db3"]


@each_mode
def test_reset_all_clears_its_limiter_on_every_primary_and_spares_the_rest(
    stores, redis_cluster, prefix, mode
):
    store = stores.open(redis_cluster.url)
    keys = redis_cluster.key_on_each_primary()
    for name in "a", "a*b", "a*:tb", "{a*}":
        assert all(map(stores.limiter(store, mode, name=name).take, keys))
    spared = redis_cluster.keys(prefix)
    limiter = stores.limiter(store, mode, name="a*")
    assert all(map(limiter.take, [*keys, *(f"user:{index}" for index in range(100))]))

    stores.limiter(stores.open(redis_cluster.url), mode, name="a*").reset_all()
    assert redis_cluster.keys(prefix) == spared
    assert (len(spared), stores.errors) == (12, [])
    for node in redis_cluster.primaries:
        assert "cmdstat_keys" not in node.client.info("commandstats")


@each_mode
@pytest.mark.parametrize("decode", [False, True], ids=["bytes", "text"])
@pytest.mark.parametrize("kind", ["cluster", "sentinel"])
def test_a_users_own_client_counts_and_resets(stores, request, kind, mode, decode):
    library = redis if mode == "sync" else redis.asyncio
    options = {"retry": library.retry.Retry(NoBackoff(), 0), "decode_responses": decode}
    if kind == "cluster":
        if redis.VERSION < (6,):
            options["cluster_error_retry_attempts"] = 0
        port = request.getfixturevalue("redis_cluster").primaries[0].port
        clients = [library.RedisCluster("127.0.0.1", port, **options)]
    else:
        url = request.getfixturevalue("deployed")(sentinel).url
        watcher = library.Sentinel([("127.0.0.1", int(url.split(":")[-1].split("/")[0]))])
        clients = [watcher.master_for(MASTER, **options), *watcher.sentinels]
    assert_counts_and_resets(stores.limiter(stores.open(clients[0]), mode))
    assert stores.errors == []
    for client in clients:
        stores.loop.call(client.close if mode == "sync" else client.aclose)


@each_mode
@on(WITH_TLS)
def test_a_certificate_from_an_unknown_authority_is_refused(stores, deployed, topology, mode):
    url = deployed(topology).url.partition("ssl_ca_certs")[0]
    assert stores.limiter(stores.open(url), mode).take("key").degraded
    assert "certificate" in str(stores.errors[0])
    assert SECRET not in told(*stores.errors)


@each_mode
@pytest.mark.parametrize(
    ("topology", "before_password"),
    [*((topology, "app:") for topology in WITH_LOGIN), (secure_sentinel, "sentinel_password=")],
)
def test_a_wrong_password_is_reported_and_never_shown(
    stores, deployed, caplog, topology, before_password, mode
):
    caplog.set_level(logging.DEBUG)
    url = deployed(topology).url.replace(before_password, f"{before_password}wrong-")
    for on_error in stores.errors.append, None:
        store = stores.open(url, on_error=on_error)
        limiter = stores.limiter(store, mode)
        assert limiter.take("key").degraded
        limiter.reset_all()
    assert "password" in str(stores.errors[0])
    assert "password" in caplog.text
    assert SECRET not in told(*stores.errors) + caplog.text + repr((store, vars(store), limiter.limiter))


MALFORMED = [
    "http://app:{}@127.0.0.1:1",
    "app:{}@127.0.0.1:1",
    "redis://app:{}@127.0.0.1:port",
    "redis://app:{}@[::1",
    "redis://app:[{}]@127.0.0.1:1",
    "redis://app:{}\u2100@127.0.0.1:1",
    "redis://app:{}/x@127.0.0.1:1",
    "redis://app:{}#x@127.0.0.1:1",
    "redis://127.0.0.1:1/{}@127.0.0.1:1",
    "redis://127.0.0.1:1?{}@127.0.0.1:1",
    "redis://app:{}@127.0.0.1:1/first",
    "redis://127.0.0.1:1?socket_timeout={}",
    "redis://127.0.0.1:1?pasword={}",
    "redis://127.0.0.1:1?ssl_ca_certs=ca.pem&password={}",
    "redis://127.0.0.1:1?password=a&{}=b",
    "redis://:1?{}=b@127.0.0.1:1",
    "redis+cluster://app:{}@127.0.0.1:1?sharded=true",
    "redis+cluster://app:{}@",
    "redis+cluster://app:{}@127.0.0.1:1,",
    "redis+cluster://app:{}@127.0.0.1:1,127.0.0.1:99999",
    "redis+cluster://app:{}/x@127.0.0.1:1",
    "redis+cluster://app:{}@127.0.0.1:1/3",
    "redis+sentinel://app:{}@127.0.0.1:1",
    "redis+sentinel://127.0.0.1:1/{}@127.0.0.1:1/limits",
    "redis+sentinel://127.0.0.1:1/limits/first?sentinel_password={}",
]


@pytest.mark.parametrize("template", MALFORMED)
def test_a_malformed_url_is_refused_without_being_repeated(template):
    with pytest.raises(ValueError, match=r"^ratelimit: ") as refusal:
        RedisStore(template.format(SECRET))
    assert SECRET not in told(refusal.value)


def test_the_command_refuses_a_malformed_url_without_repeating_it():
    command = [
        COMMAND,
        "serve",
        "--limit",
        "api=1/s",
        "--store",
        f"redis+cluster://app:{SECRET}/x@127.0.0.1:1",
    ]
    done = subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert (done.returncode, "URL" in done.stderr) == (2, True)
    assert SECRET not in done.stdout + done.stderr
