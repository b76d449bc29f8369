"""In every language: a connection that goes silent is replaced, and no proxy gets a call to this host."""

import asyncio
import os
import time
from contextlib import ExitStack, closing, suppress

import pytest

from ratelimit import MemoryStore
from ratelimit_client import Client
from ratelimit_client._transport import connection as transport
from tests.support import drivers
from tests.support.backends import in_thread
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.rules import Rule
from tests.support.server import InProcessServer

pytestmark = pytest.mark.xdist_group("conformance")  # It builds the same drivers.


@pytest.fixture
def server(clock):
    with InProcessServer(MemoryStore(clock=clock)) as server:
        server.define("api", Rule("token_bucket", 1000, 60))
        yield server


def check(address, timeout=PATIENCE):
    connection = {"address": address, "fail": "open", "call_timeout_ms": int(timeout * 1000)}
    return connection | {"call": "check", "limiter": "api", "key": "key"}


class Nat:
    """Relays to the server. After `forget`, the connections so far stay open and carry nothing."""

    def __init__(self, server, loop):
        self._port, self._loop = int(server.address.rpartition(":")[2]), loop
        self._writers, self._known = [], set()
        self._listener = loop.call(asyncio.start_server, self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"

    def forget(self):
        self._loop.call(self._known.clear)

    def close(self):
        for one in (self._listener, *self._writers):
            self._loop.call(one.close)

    async def _relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += to_client, to_server
        self._known.add(to_client)

        async def forward(reader, writer):
            with suppress(OSError):
                while data := await reader.read(1 << 16):
                    if to_client in self._known:
                        writer.write(data)

        await asyncio.gather(forward(from_client, to_server), forward(from_server, to_client))


def test_a_silent_connection_is_replaced(server, loop, monkeypatch):
    """gRPC's clock cannot be moved, so the times of its pings are shortened."""
    quick = [
        (name, 100 if "keepalive" in name or "ping" in name else value) for name, value in transport._OPTIONS
    ]
    monkeypatch.setattr(transport, "_OPTIONS", quick)
    with (
        closing(Nat(server, loop)) as nat,
        Client(nat.address, timeout=0.5, on_error=lambda _: None) as client,
    ):
        eventually(lambda: not client.keyed("api").check("key").degraded)
        nat.forget()
        assert client.keyed("api").check("key").degraded
        eventually(lambda: not client.keyed("api").check("key").degraded, "a new connection")


@pytest.mark.skipif(not os.environ.get("CI"), reason="it needs 15 s of real time")
def test_a_silent_connection_is_replaced_in_the_other_languages(server, loop):
    """They go together, because nothing outside their processes can shorten the times of their pings."""

    def recovers(driver):
        with closing(Nat(server, loop)) as nat:

            def answered_within(seconds):
                deadline = time.monotonic() + seconds
                while (
                    degraded := driver.ask(check(nat.address, 1))["degraded"]
                ) and time.monotonic() < deadline:
                    time.sleep(0.5)  # Calls with gaps between them, in which a keepalive could lapse.
                return not degraded

            assert answered_within(PATIENCE)
            nat.forget()
            assert not answered_within(0)
            return answered_within(55)  # gRPC's own timeout for a ping is a minute.

    languages = [one for one in drivers.TOOLCHAINS if one != "python"]
    with ExitStack() as stack:
        started = {one: stack.enter_context(closing(drivers.start(one))) for one in languages}
        jobs = {language: in_thread(recovers, driver) for language, driver in started.items()}
        assert {language: job.result() for language, job in jobs.items()} == dict.fromkeys(languages, True)


@pytest.mark.parametrize("language", drivers.TOOLCHAINS)
def test_a_call_to_this_host_goes_through_no_proxy(language, server, monkeypatch):
    drivers.require(language)
    if language != "python":
        drivers.command_of(language, "driver")  # The build may need the real proxy.
    port = server.address.rpartition(":")[2]
    with refusing_address() as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://{proxy}")
            monkeypatch.setenv(name.upper(), f"http://{proxy}")
        for name in ("no_grpc_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(
            "JAVA_TOOL_OPTIONS", "-Dhttps.proxyHost={} -Dhttps.proxyPort={}".format(*proxy.split(":"))
        )
        with closing(drivers.start(language)) as driver:
            hosts = "127.0.0.1", "localhost", "LocalHost", "dns:///127.0.0.1", "[::ffff:127.0.0.1]"
            assert [host for host in hosts if driver.ask(check(f"{host}:{port}"))["degraded"]] == []


@pytest.mark.parametrize(
    ("target", "direct"),
    [
        ("[::1]:1", True),
        ("127.8.9.1:1", True),
        ("0.0.0.0:1", True),
        ("limits.localhost:1", True),
        ("ipv4:127.0.0.1:1,127.0.0.2:1", True),
        ("ipv6:[::1]:1", True),
        ("10.0.0.1:1", False),
        ("localhost.example:1", False),
        ("127.0.0.1.example:1", False),
        ("dns://127.0.0.1:53/limits.example:1", False),
    ],
)
def test_the_sdk_keeps_the_proxy_for_other_hosts(target, direct):
    assert transport._is_loopback(target) is direct
