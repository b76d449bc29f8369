"""The snapshot of `serve`, with real processes and signals."""

import json
import os
import random
import re
import resource
import stat
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import pytest

from ratelimit import EmbeddedClient, RateLimitError, StoreError
from ratelimit_client import Client
from ratelimit_server._config import open_kept
from tests.support.cli import assert_fails, run
from tests.support.internals import load_settings
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually
from tests.support.server import COMMAND, ServerProcess, clean_environment, settings_of

needs_prlimit = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux has prlimit")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "limits.snapshot"


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "limits.yaml"
    path.write_text("limiters: {plan: 1000/year, slots: {algorithm: concurrency, limit: 2}}")
    return str(path)


@pytest.fixture
def arguments(config, file):
    return "--config", config, "--snapshot", str(file)


def client_of(server):
    return Client(server.address, timeout=PATIENCE)


def fixed_address():
    return f"127.0.0.1:{free_port()}"


def state_directory():
    return Path(os.environ["XDG_STATE_HOME"], "ratelimit")


def http_address(server):
    return re.match(r"listening on (\S+) \(HTTP\)", server.process.stdout.readline())[1]


@contextmanager
def full_disk(server):
    _, most = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, most))
    yield
    with suppress(ProcessLookupError):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))


def refusal(arguments, listen="127.0.0.1:0"):
    command = [COMMAND, "serve", *arguments, "--listen", listen]
    done = subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    return done.stderr


def test_by_default_a_restart_loses_nothing(config):
    command = ServerProcess("--config", config, listen=fixed_address())
    with command as server, client_of(server) as client:
        reservation = client.reserve([("plan", "ann", 500), ("slots", "ann")], ttl=600).id
        client.set_override("plan", "vip", "9000/year")
        client.keyed("plan").block("eve", 600)
        client.keyed("plan").take("bob", 5, request_id="once")
    assert (server.process.returncode, server.errors) == (0, "")
    (file,) = state_directory().glob("limits-127.0.0.1-*.db")
    assert f"snapshot: {file}\n" in server.output
    assert [stat.S_IMODE(one.stat().st_mode) for one in (file.parent, file)] == [0o700, 0o600]

    with command as server, client_of(server) as client:
        plan = client.keyed("plan")
        assert (plan.check("ann").remaining, client.inspect("slots", "ann").remaining) == (500, 1)
        assert (plan.check("vip").limit, plan.check("eve").reason) == (9000, "blocked")
        assert plan.take("bob", 5, request_id="once").remaining == 995
        assert client.reservation(reservation).settle({"plan": 100})
        assert (plan.check("ann").remaining, client.inspect("slots", "ann").remaining) == (900, 2)


def test_each_configuration_file_and_address_has_its_own_counts(config, tmp_path, monkeypatch):
    def snapshot_of(config, listen):
        kept, store = open_kept(load_settings(Path(config), flags={"listen": listen}, environ={}))
        store.close()
        return kept.snapshot

    (namesake := tmp_path / "other" / "limits.yaml").parent.mkdir()
    namesake.write_text(Path(config).read_text())
    addresses = "127.0.0.1:1", "127.0.0.1:2", "unix:/a/b", "unix:/a-b"
    assert len({snapshot_of(one, address) for one in (config, namesake) for address in addresses}) == 8
    monkeypatch.chdir(namesake.parent)
    assert snapshot_of("../limits.yaml", "127.0.0.1:1") == snapshot_of(config, "127.0.0.1:1")
    assert snapshot_of(config, "127.0.0.1:0") is None


@pytest.mark.parametrize("where", ["file", "flag", "variable"])
def test_off_keeps_nothing(config, tmp_path, where):
    Path(config).write_text(f"limiters: {{plan: 5/year}}\nsnapshot: {'off' if where == 'file' else 'a.db'}")
    flags = {"snapshot": "off"} if where == "flag" else {}
    variables = {"RATELIMIT_SNAPSHOT": "off"} if where == "variable" else {}
    assert open_kept(load_settings(Path(config), flags=flags, environ=variables))[0].snapshot is None
    assert (list(tmp_path.iterdir()), state_directory().exists()) == ([Path(config)], False)


def test_the_banner_says_off(config):
    with ServerProcess("--config", config, "--snapshot", "off", listen=fixed_address()) as server:
        pass
    assert ("snapshot: off\n" in server.output, server.errors) == (True, "")


ADMIN_CALLS = {
    "AdminService/SetOverride": (
        {"key": "new", "limit": "7/year"},
        lambda client: client.set_override("plan", "new", "7/year"),
        lambda plan: plan.check("new").limit == 7,
    ),
    "AdminService/ClearOverride": (
        {"key": "vip"},
        lambda client: client.clear_override("plan", "vip"),
        lambda plan: plan.check("vip").limit == 1000,
    ),
    "KeyedLimiterService/Block": (
        {"key": "new", "duration": "600s"},
        lambda client: client.keyed("plan").block("new", 600),
        lambda plan: plan.check("new").reason == "blocked",
    ),
    "KeyedLimiterService/Reset": (
        {"key": "ann"},
        lambda client: client.keyed("plan").reset("ann"),
        lambda plan: plan.check("ann").remaining == 1000,
    ),
    "KeyedLimiterService/ResetAll": (
        {},
        lambda client: client.keyed("plan").reset_all(),
        lambda plan: plan.check("ann").remaining == 1000,
    ),
}


@needs_prlimit
@pytest.mark.parametrize("listener", ["grpcio", "fast", "http"])
@pytest.mark.parametrize("method", ADMIN_CALLS)
def test_an_admins_change_is_acknowledged_only_once_it_would_outlast_a_kill(
    config, arguments, file, listener, method
):
    body, call, is_in_force = ADMIN_CALLS[method]

    def is_acknowledged():
        if listener == "http":
            with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
                text, kind = json.dumps({"limiter": "plan", **body}), {"Content-Type": "application/json"}
                connection.request("POST", f"/ratelimit.v1.{method}", text, kind)
                status = connection.getresponse().status
                assert status in (200, 503)
                return status == 200
        with suppress(StoreError):
            call(client)
            return True
        return False

    with EmbeddedClient(config, snapshot=file) as earlier:
        earlier.keyed("plan").take("ann", 5)
        earlier.set_override("plan", "vip", "9000/year")
    flags = ("--http-listen", "127.0.0.1:0") if listener == "http" else ("--transport", listener)
    with ServerProcess(*arguments, *flags) as server, client_of(server) as client:
        address = listener == "http" and http_address(server)
        with full_disk(server):
            assert not is_acknowledged()
        assert is_acknowledged()
        server.process.kill()
    with EmbeddedClient(config, snapshot=file) as later:
        assert is_in_force(later.keyed("plan"))


def test_kills_at_random_moments_lose_at_most_a_second_and_no_part_of_a_group(config, arguments, file):
    algorithms = "fixed_window", "sliding_window"
    limiters = {name: {"algorithm": name, "limit": "1000000/year"} for name in algorithms}
    Path(config).write_text(json.dumps({"limiters": limiters}))
    chance = random.Random(24)
    for key in "abcd":
        answered = []
        with ServerProcess(*arguments) as server, client_of(server) as client:
            (killer := threading.Timer(chance.uniform(1.1, 2), server.process.kill)).start()
            with suppress(RateLimitError):
                while not client.take_all([(name, key) for name in limiters]).degraded:
                    answered.append(time.monotonic())
                    time.sleep(0.002)
            killer.join()
        with EmbeddedClient(config, snapshot=file) as later:
            (used,) = {later.inspect(name, key).used for name in limiters}
        assert sum(moment < answered[-1] - 1 for moment in answered) <= used <= len(answered) + 1


def test_a_file_in_use_or_damaged_stops_the_start(arguments, file):
    with ServerProcess(*arguments):
        assert f"the snapshot {file} is in use" in refusal(arguments)
    file.write_bytes(damaged := file.read_bytes()[:-4096])
    assert f"the snapshot {file} is damaged" in refusal(arguments)
    assert file.read_bytes() == damaged


def test_a_default_file_that_is_damaged_stops_the_start_whatever_the_limits():
    settings = load_settings(limits=["api=1/s"], environ={})
    kept, store = open_kept(settings)
    store.close()
    kept.snapshot.write_text("something else")
    with pytest.raises(StoreError, match="is not a snapshot"):
        open_kept(settings)
    assert kept.snapshot.read_text() == "something else"


@needs_prlimit
def test_a_failed_write_is_logged_and_counted_while_serving_goes_on(arguments, file):
    with ServerProcess(*arguments, "--http-listen", "127.0.0.1:0") as server, client_of(server) as client:
        address = http_address(server)

        def failures():
            with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()
            return float(re.search(r"^ratelimit_snapshot_errors_total (\S+)", page, re.MULTILINE)[1])

        assert failures() == 0
        with full_disk(server):
            client.keyed("plan").take("ann")
            eventually(failures, pause=0.1)
            assert client.keyed("plan").take("bob")
    assert f"cannot write the snapshot {file}: " in server.errors
    assert server.process.returncode == 0
    with EmbeddedClient(arguments[1], snapshot=file) as later:
        assert [later.inspect("plan", key).used for key in ("ann", "bob")] == [1, 1]


@needs_prlimit
def test_a_failed_last_write_is_a_failed_exit(arguments):
    with ServerProcess(*arguments) as server, client_of(server) as client, full_disk(server):
        client.keyed("plan").take("ann")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 1
    assert "what came after the last write is lost" in server.errors


def test_it_is_a_variable_too_and_not_for_redis(config, file):
    assert load_settings(limits=["api=1/s"], environ={"RATELIMIT_SNAPSHOT": str(file)}).snapshot == file
    outcome = run(
        "validate", "--config", config, "--snapshot", str(file), env={"RATELIMIT_STORE": "redis://a"}
    )
    assert_fails(outcome, 2, "--snapshot: only the memory store has a snapshot")


def test_validate_makes_no_file(config, arguments, file):
    assert run("validate", "--config", config).stderr == run("validate", *arguments).stderr == ""
    assert (list(file.parent.iterdir()), state_directory().exists()) == ([Path(config)], False)


@pytest.fixture
def nowhere_to_write(monkeypatch, config):
    monkeypatch.setenv("XDG_STATE_HOME", f"{config}/state")


@pytest.mark.usefixtures("nowhere_to_write")
def test_with_nowhere_to_write_a_long_limit_stops_the_start_and_a_short_one_warns(config):
    said = refusal(["--config", config], fixed_address())
    assert all(words in said for words in ("('plan')", "--snapshot FILE", "--store URL", "--snapshot off"))
    with (
        ServerProcess("--limit", "api=5/hour", listen=fixed_address()) as server,
        client_of(server) as client,
    ):
        assert client.keyed("api").take("ann").remaining == 4
    assert "a restart will forget counts" in server.errors
    assert "snapshot: off\n" in server.output


def stops_the_start(settings, naming):
    try:
        assert open_kept(settings)[0].snapshot is None
    except StoreError as error:
        assert f"limits of a day or more ({naming})" in str(error)  # noqa: PT017
        return True
    return False


def test_a_user_with_no_home_has_nowhere_to_write(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in "XDG_STATE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert stops_the_start(settings_of({"api": "5/day"}), "'api'")
    assert not stops_the_start(settings_of({"api": "5/hour"}), "'api'")


def test_a_disk_that_has_filled_since_the_last_start_is_nowhere_to_write():
    open_kept(short := settings_of({"api": "5/hour"}))[1].close()
    long = replace(short, limiters=settings_of({"api": "5/day"}).limiters)
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, earlier[1]))
    try:
        stopped = [stops_the_start(settings, "'api'") for settings in (short, long)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)
    assert stopped == [False, True]


@pytest.mark.usefixtures("nowhere_to_write")
@pytest.mark.parametrize(
    ("limiter", "is_long"),
    [
        ("5/day", True),
        ("5/36h", True),
        ({"limit": "1000/day", "burst": 1}, True),
        ({"limit": "1/hour", "burst": 24}, True),
        ({"limit": "5/month", "algorithm": "fixed_window"}, True),
        ({"limit": "5/minute", "tiers": {"pro": "9000/week"}}, True),
        ({"limit": "5/minute", "tiers": {"none": "0/day", "all": "unlimited"}}, False),
        ({"limit": "5/23h", "algorithm": "sliding_window"}, False),
        ("33.33/hour", False),
        ({"limit": 5, "algorithm": "concurrency"}, False),
    ],
)
def test_which_limiters_need_a_snapshot(limiter, is_long):
    assert stops_the_start(settings_of({"api": limiter}), "'api'") is is_long


@pytest.mark.usefixtures("nowhere_to_write")
@pytest.mark.parametrize(("unit", "is_long"), [("hour", False), ("day", True), ("year", True)])
def test_which_envoy_rules_need_a_snapshot(unit, is_long):
    inner = f"{{key: user, rate_limit: {{unit: {unit}, requests_per_unit: 5}}}}"
    settings = settings_of(
        {"api": "1/s"}, f"domain: shop\ndescriptors: [{{key: path, descriptors: [{inner}]}}]"
    )
    assert stops_the_start(settings, "Envoy domain 'shop'") is is_long
