"""Rules over xDS, from a real go-control-plane server."""

import os
import signal
import ssl
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

from tests.support.envoy import METHOD, Envoy
from tests.support.files import IMAGE_VARIABLES, instructions, write
from tests.support.internals import RateLimitRequest, RateLimitResponse
from tests.support.network import free_port, refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import workers_of
from tests.support.server import COMMAND
from tests.support.workers import reach_every_worker
from tests.support.xds import NODE, ControlPlane, Follower, config, variables_for

# The first of these tests may have to download and compile go-control-plane.
pytestmark = [pytest.mark.timeout(600), pytest.mark.xdist_group("xds")]

FORCE_START = {"FORCE_START_WITHOUT_INITIAL_CONFIG": "true"}
BAD = config(1, unit="UNKNOWN")


@pytest.fixture
def plane():
    with ControlPlane() as plane:
        yield plane


def page(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}{path}", timeout=PATIENCE) as response:
        return response.read().decode()


def test_each_response_replaces_the_rules_and_usage_survives(plane, tmp_path):
    main = write(tmp_path / "limits.yaml", "limiters: {before: 5/hour}")
    variables = variables_for(plane.address) | {
        "RATELIMIT_CONFIG": str(main),
        "RATELIMIT_HTTP_LISTEN": "127.0.0.1:0",
        "CONFIG_GRPC_XDS_NODE_METADATA": "zone=a,query=b=c",
        "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS": "Authorization:Bearer a:b,x-id-bin:7",
    }
    with Follower(variables) as server:
        first = eventually(lambda: plane.requests)[0]
        assert (first["node"], first["metadata"]) == (NODE, {"zone": "a", "query": "b=c"})
        assert (first["headers"]["authorization"], first["headers"]["x-id-bin"]) == (["Bearer a:b"], ["7"])
        assert "listening on" not in server.output

        plane.push("1", config(5), config(9, "blog"))
        assert [server.ask(), server.ask(), server.ask(domain="blog")] == [(5, 4), (5, 3), (9, 8)]
        plane.push("2", config(10))
        assert [server.ask(), server.ask(domain="blog")] == [(10, 7), "no limit"]

        write(main, "limiters: {after: 5/hour}")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: 'limiter="after"' in page(server.address_of(r"HTTP\)"), "/metrics"))
        assert server.ask() == (10, 6)

        plane.push("3")
        assert server.ask() == "no limit"
        plane.push("4", config(10))
        assert server.ask() == (10, 5)
        assert [one["nonce"] for one in plane.requests] == ["", "1", "2", "3", "4"]


def test_a_reload_cannot_switch_to_rule_files(plane, tmp_path):
    main = write(tmp_path / "limits.yaml", "limiters: {api: 5/hour}")
    rules = write(tmp_path / "rules.yaml", "domain: shop\ndescriptors: [{key: user, limiter: api}]")
    with Follower(
        variables_for(plane.address) | {"RATELIMIT_CONFIG": str(main), "LOG_LEVEL": "info"}
    ) as server:
        plane.push("1", config(9))
        write(main, f"envoy_config: {rules}\nlimiters: {{api: 5/hour}}")
        server.says("reload failed.*xDS, which needs a restart")
        assert server.ask() == (9, 8)
        write(main, "limiters: {api: 6/hour}")
        server.says("reloaded the configuration")
        assert server.ask() == (9, 7)


def test_no_call_is_lost_or_fails_while_the_rules_change(plane):
    plane.offer("0", config(1000))
    with Follower(variables_for(plane.address)) as server, ThreadPoolExecutor(4) as pool:
        assert server.ask() == (1000, 999)
        calls = [pool.submit(server.ask) for _ in range(200)]
        for version in range(1, 21):
            plane.push(str(version), config(1000 + version))
        answers = [call.result() for call in calls]
        assert sorted(limit - left for limit, left in answers) == list(range(2, 202))


def test_bad_rules_are_refused_whole_at_a_measured_pace(plane):
    variables = variables_for(plane.address) | {"USE_PROMETHEUS": "true", "PROMETHEUS_ADDR": "127.0.0.1:0"}
    with Follower(variables) as server:
        plane.push("good", config(5))
        plane.offer("bad", config(7, "blog"), BAD)
        eventually(lambda: len(plane.nacks()) >= 2)
        first, second, *_ = plane.nacks()
        assert (first["version"], first["nonce"], second["nonce"]) == ("good", "2", "3")
        assert first["error"].startswith("resource 'shop': descriptors[0].rate_limit.unit: the unit must be")
        assert len(plane.nacks()) <= 2 + plane.nacks()[-1]["at"] - plane.acks("good")[0]["at"]
        assert [server.ask(), server.ask(domain="blog")] == [(5, 4), "no limit"]
        assert server.output.count("refused version 'bad', so the old rules stay") == 1
        assert "config_load_error 1.0" in page(server.address_of("metrics"), "/metrics")
        plane.push("mended", config(6))
        assert server.ask() == (6, 4)


def test_the_rules_outlast_the_management_server_and_its_versions():
    port = free_port()
    with Follower(variables_for(f"127.0.0.1:{port}") | FORCE_START) as server:
        server.says("no stream from .*, so there are no rules yet")
        assert server.ask() == "FAILED_PRECONDITION"
        with ControlPlane(port) as plane:
            plane.push("1", config(5))
            assert server.ask() == (5, 4)
        server.says("no stream from .*, so the old rules stay")
        assert server.ask() == (5, 3)
        with ControlPlane(port) as plane:
            eventually(lambda: plane.requests)
            assert server.ask() == (5, 2)
            plane.push("1", config(8))
            assert server.ask() == (8, 4)


def test_a_response_over_the_size_limit_ends_the_stream_and_the_pauses_grow(plane):
    variables = variables_for(plane.address) | {
        "XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES": "1000",
        "XDS_CLIENT_BACKOFF_JITTER": "false",
        "LOG_LEVEL": "debug",
    }
    with Follower(variables) as server:
        plane.push("1")
        assert server.ask() == "no limit"
        plane.offer("2", config(5, name="n" * 1000))
        server.says(r"(?s)again in 0\.1s: RESOURCE_EXHAUSTED.*again in 0\.2s.*again in 0\.4s")
        assert server.ask() == "no limit"
        plane.push("3", config(5))
        assert server.ask() == (5, 4)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_server_that_waits_for_rules_can_be_stopped(workers, redis_server):
    options = {"RATELIMIT_WORKERS": workers, "RATELIMIT_STORE": redis_server.url}
    with refusing_address() as address, Follower(variables_for(address) | options) as server:
        server.says("no stream from")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "listening on" not in server.output
        assert "killing" not in server.output


def test_every_worker_follows_and_a_replacement_inherits_the_rules(redis_server, prefix):
    request = RateLimitRequest(domain="shop", descriptors=[{"entries": [{"key": "user", "value": "ann"}]}])

    def limits_of_all_workers():
        limits = set()
        for channel in reach_every_worker(server):
            with channel:
                reply = channel.unary_unary(METHOD)(request.SerializeToString(), timeout=PATIENCE)
            limits.add(RateLimitResponse.FromString(reply).statuses[0].current_limit.requests_per_unit)
        return limits

    options = {"RATELIMIT_WORKERS": "2", "RATELIMIT_STORE": redis_server.url, "CACHE_KEY_PREFIX": prefix}
    with ExitStack() as stack:
        with ControlPlane() as plane:
            server = stack.enter_context(Follower(variables_for(plane.address) | options))
            for count in 500, 600:
                plane.push(str(count), config(count), streams=2)
                assert limits_of_all_workers() == {count}
            plane.offer("bad", BAD)
            server.says("(?s)refused version 'bad'.*refused version 'bad'")
        os.kill(victim := min(workers_of(server)), signal.SIGKILL)
        eventually(lambda: len(workers_of(server) - {victim}) == 2, "a replacement")
        assert limits_of_all_workers() == {600}


class Certs:
    """Envoy Gateway's /certs, and the pair of a management server."""

    def __init__(self, directory, name="envoy-gateway"):
        self.authority, self.directory = trustme.CA(), directory
        self.ca = write(directory / "ca.crt", self.authority.cert_pem.bytes().decode())
        pair = self.authority.issue_cert(name).private_key_and_cert_chain_pem
        self.plane = {"pair": write(directory / "plane.pem", pair.bytes().decode()), "ca": self.ca}
        self.issue(self.authority)
        self.variables = {
            "CONFIG_GRPC_XDS_SERVER_USE_TLS": "true",
            "CONFIG_GRPC_XDS_CLIENT_TLS_CERT": str(directory / "tls.crt"),
            "CONFIG_GRPC_XDS_CLIENT_TLS_KEY": str(directory / "tls.key"),
            "CONFIG_GRPC_XDS_SERVER_TLS_CACERT": str(self.ca),
            "CONFIG_GRPC_XDS_SERVER_TLS_SAN": "envoy-gateway",
        }

    def issue(self, authority):
        issued = authority.issue_cert("127.0.0.1")
        write(self.directory / "tls.crt", issued.cert_chain_pems[0].bytes().decode())
        write(self.directory / "tls.key", issued.private_key_pem.bytes().decode())


@pytest.fixture
def certs(tmp_path):
    return Certs(tmp_path / "certs")


def test_mutual_tls_checks_both_sides_and_takes_renewed_files(certs):
    with ControlPlane(**certs.plane) as plane:
        plane.offer("1", config(5))
        variables = variables_for(plane.address) | certs.variables
        with Follower(variables | {"CONFIG_GRPC_XDS_SERVER_TLS_SAN": "another"}) as server:
            server.says("no stream from .*UNAVAILABLE.*(?i:verification|peer name)")

        write(certs.ca, trustme.CA().cert_pem.bytes().decode())
        certs.issue(trustme.CA())
        with Follower(variables) as server:
            server.says("no stream from .*UNAVAILABLE.*CERTIFICATE_VERIFY_FAILED")
            write(certs.ca, "no certificate")
            server.says("no stream from .*ca.crt: not a certificate")
            write(certs.ca, certs.authority.cert_pem.bytes().decode())
            server.says("(?s)not a certificate.*no stream from .*UNAVAILABLE")
            assert not plane.requests
            certs.issue(certs.authority)
            assert server.ask() == (5, 4)


@pytest.mark.parametrize("has_own", [False, True], ids=["alone", "beside another"])
def test_by_default_the_address_is_verified_and_the_systems_authorities_count(tmp_path, has_own):
    certs = Certs(tmp_path, "127.0.0.1")
    trust = {
        "SSL_CERT_FILE": str(certs.ca),
        "CONFIG_GRPC_XDS_SERVER_TLS_CACERT": str(Certs(tmp_path / "other").ca) if has_own else "",
        "CONFIG_GRPC_XDS_SERVER_TLS_SAN": "",
    }
    with ControlPlane(**certs.plane) as plane:
        plane.offer("1", config(5))
        with Follower(variables_for(plane.address) | certs.variables | trust) as server:
            assert server.ask() == (5, 4)


# Mounts of this namespace alone turn read-only. The inner namespace has the user, and no capabilities.
CONFINE = """
findmnt --list --noheadings --output TARGET | grep -Ev '^/(proc|dev|sys)(/|$)' | while read -r target; do
    mount -o remount,bind,ro "$target" || exit
done || exit
test ! -w / -a ! -w /tmp -a ! -w /var/tmp -a ! -w . || exit
exec unshare --map-user=65534 --map-group=65534 "$@"
"""
CONFINED = ["unshare", "--map-root-user", "--mount", "sh", "-c", CONFINE, "sh"]


@pytest.fixture
def pod_command(tmp_path):
    """The image's /bin/ratelimit, made by the Dockerfile's own line, and confined as Envoy Gateway does."""
    if subprocess.run([*CONFINED, "true"], check=False).returncode:
        pytest.skip("this system has no user namespaces")
    (line,) = (one for one in instructions("RUN") if "> /bin/ratelimit" in one)
    script = tmp_path / "ratelimit"
    line = line.replace("/opt/ratelimit/bin/ratelimit", "{0}").replace("/bin/ratelimit", "{1}")
    subprocess.run(["sh", "-c", line.format(COMMAND, script)], check=True)
    return [*CONFINED, script]


def pod_variables(plane, certs, redis_server, prefix):
    """The image's and Envoy Gateway's, but for the addresses and paths."""
    return {
        **IMAGE_VARIABLES,
        **variables_for(plane.address),
        **certs.variables,
        **FORCE_START,
        "PATH": os.environ["PATH"],
        "RATELIMIT_STORE": "",
        "CACHE_KEY_PREFIX": prefix,
        "RUNTIME_ROOT": "/data",
        "RUNTIME_SUBDIRECTORY": "ratelimit",
        "RUNTIME_IGNOREDOTFILES": "true",
        "RUNTIME_WATCH_ROOT": "false",
        "LOG_LEVEL": "info",
        "GRPC_SERVER_USE_TLS": "true",
        "GRPC_SERVER_TLS_CERT": str(certs.directory / "tls.crt"),
        "GRPC_SERVER_TLS_KEY": str(certs.directory / "tls.key"),
        "GRPC_SERVER_TLS_CA_CERT": str(certs.ca),
        "REDIS_SOCKET_TYPE": "tcp",
        "REDIS_URL": redis_server.address,
        "USE_PROMETHEUS": "true",
        "PROMETHEUS_ADDR": "127.0.0.1:0",
        "PROMETHEUS_MAPPER_YAML": "/etc/statsd-exporter/conf.yaml",
    }


@pytest.mark.parametrize("workers", [1, 2])
def test_envoy_gateways_pod_limits_a_real_envoy(pod_command, certs, redis_server, prefix, tmp_path, workers):
    with ControlPlane(**certs.plane) as plane:
        variables = pod_variables(plane, certs, redis_server, prefix)
        variables |= {"RATELIMIT_WORKERS": "2"} if workers > 1 else {}
        with (
            Follower(variables, pod_command) as server,
            Envoy(server.address, tmp_path, str(certs.ca)) as envoy,
        ):
            server.says("transport: fast")
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            assert "CapEff:\t0000000000000000" in status
            assert Path(f"/proc/{server.process.pid}/uid_map").read_text().split()[0] == "65534"
            assert page(server.address_of("/healthcheck"), "/healthcheck") == "OK"
            assert envoy.get("/", "ann").status == 500  # The example has `failure_mode_deny`.

            plane.push("1", config(2), streams=workers)
            assert [envoy.get("/", "ann").status for _ in range(3)] == [200, 200, 429]
            plane.push("2", config(4), streams=workers)
            assert [envoy.get("/", "ann").status for _ in range(2)] == [200, 429]
            plane.push("3", streams=workers)
            assert envoy.get("/", "ann").status == 200
            over = 'ratelimit_service_rate_limit_over_limit{domain="shop",key1="user"} 2.0'
            eventually(lambda: over in page(server.address_of("metrics"), "/metrics"), pause=0.05)


def test_workers_with_nowhere_to_write_say_so(pod_command, redis_server):
    options = {"PATH": os.environ["PATH"], "RATELIMIT_WORKERS": "2", "RATELIMIT_STORE": redis_server.url}
    with refusing_address() as address:
        done = subprocess.run(
            pod_command,
            env=variables_for(address) | options,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
    assert done.returncode == 2
    assert "name one with TMPDIR" in done.stderr


def test_envoy_gateways_pod_serves_a_renewed_certificate(certs, redis_server, prefix):
    with (
        ControlPlane(**certs.plane) as plane,
        Follower(pod_variables(plane, certs, redis_server, prefix)) as server,
    ):
        plane.push("1", config(5))
        host, _, port = server.address.rpartition(":")
        for _ in range(2):
            served = ssl.get_server_certificate((host, int(port)), timeout=PATIENCE)
            assert served == (certs.directory / "tls.crt").read_text()
            certs.issue(certs.authority)
        plane.push("2", config(6))
