"""`serve --snapshot`, with real processes and signals, and the warning about going without."""

import re
import resource
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from ratelimit_client import Client
from tests.support.cli import assert_fails, run
from tests.support.internals import load_settings
from tests.support.polling import PATIENCE, eventually
from tests.support.server import COMMAND, ServerProcess, clean_environment, settings_of

WARNING = "a restart forgets what was used of limits of a day or more"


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


def refusal(arguments):
    command = [COMMAND, "serve", *arguments, "--listen", "127.0.0.1:0"]
    done = subprocess.run(
        command, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    return done.stderr


def test_sigterm_loses_nothing(arguments, file):
    with ServerProcess(*arguments) as server, client_of(server) as client:
        reservation = client.reserve([("plan", "ann", 500), ("slots", "ann")], ttl=600).id
        client.set_override("plan", "vip", "9000/year")
        client.keyed("plan").block("eve", 600)
        client.keyed("plan").take("bob", 5, request_id="once")
    assert (server.process.returncode, server.errors) == (0, "")
    assert f"snapshot: {file}\n" in server.output

    with ServerProcess(*arguments) as server, client_of(server) as client:
        plan = client.keyed("plan")
        assert (plan.check("ann").remaining, client.inspect("slots", "ann").remaining) == (500, 1)
        assert (plan.check("vip").limit, plan.check("eve").reason) == (9000, "blocked")
        assert plan.take("bob", 5, request_id="once").remaining == 995
        assert client.reservation(reservation).settle({"plan": 100})
        assert (plan.check("ann").remaining, client.inspect("slots", "ann").remaining) == (900, 2)


def test_sigkill_loses_only_what_came_after_the_last_write(arguments, file):
    with ServerProcess(*arguments) as server, client_of(server) as client:
        client.keyed("plan").take("ann", 500)
        eventually(file.exists, pause=0.05)
        client.keyed("plan").take("ann", 7)
        server.process.kill()
    with ServerProcess(*arguments) as server, client_of(server) as client:
        assert client.keyed("plan").check("ann").remaining == 500


def test_a_file_in_use_or_damaged_stops_the_start(arguments, file):
    with ServerProcess(*arguments):
        assert f"the snapshot {file} is in use" in refusal(arguments)
        assert not file.exists()
    file.write_bytes(damaged := file.read_bytes()[:-1] + b"??")
    assert f"the snapshot {file} is damaged" in refusal(arguments)
    assert file.read_bytes() == damaged


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="limits another process's files, as Linux can")
def test_a_failed_write_is_logged_and_counted_while_serving_goes_on(arguments, file):
    with ServerProcess(*arguments, "--http-listen", "127.0.0.1:0") as server, client_of(server) as client:
        address = re.match(r"listening on (\S+) \(HTTP\)", server.process.stdout.readline())[1]

        def failures():
            with closing(HTTPConnection(address, timeout=PATIENCE)) as connection:
                connection.request("GET", "/metrics")
                page = connection.getresponse().read().decode()
            return float(re.search(r"^ratelimit_snapshot_errors_total (\S+)", page, re.MULTILINE)[1])

        assert failures() == 0
        _, most = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, most))  # As on a full disk.
        client.keyed("plan").take("k" * 1000)
        eventually(failures, pause=0.1)
        assert [path.name for path in file.parent.glob("*.snapshot*")] == ["limits.snapshot.lock"]
        assert client.keyed("plan").take("k" * 1000).remaining == 998
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (most, most))
    assert f"cannot write the snapshot {file}: [Errno 27] File too large" in server.errors
    assert file.exists()


def test_it_is_a_variable_too_and_not_for_redis(config, file):
    assert load_settings(limits=["api=1/s"], environ={"RATELIMIT_SNAPSHOT": str(file)}).snapshot == file
    outcome = run(
        "validate", "--config", config, "--snapshot", str(file), env={"RATELIMIT_STORE": "redis://a"}
    )
    assert_fails(outcome, 2, "--snapshot: only the memory store has a snapshot")


def test_serve_and_validate_warn_unless_something_keeps_the_counts(config, arguments, file):
    with ServerProcess("--config", config) as server:
        pass
    assert f"{WARNING} ('plan')" in server.errors
    assert f"{WARNING} ('plan')" in run("validate", "--config", config).stderr
    assert run("validate", *arguments).stderr == ""
    assert run("validate", "--config", config, env={"RATELIMIT_STORE": "redis://a"}).stderr == ""
    assert not list(file.parent.glob("*.snapshot*"))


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
def test_which_limiters_are_warned_about(limiter, is_long):
    assert [WARNING in line for line in settings_of({"api": limiter}).warnings] == [True] * is_long


@pytest.mark.parametrize(("unit", "is_long"), [("hour", False), ("day", True), ("year", True)])
def test_which_envoy_rules_are_warned_about(unit, is_long):
    inner = f"{{key: user, rate_limit: {{unit: {unit}, requests_per_unit: 5}}}}"
    settings = settings_of(
        {"api": "1/s"}, f"domain: shop\ndescriptors: [{{key: path, descriptors: [{inner}]}}]"
    )
    assert [f"{WARNING} (Envoy domain 'shop')" in line for line in settings.warnings] == [True] * is_long
