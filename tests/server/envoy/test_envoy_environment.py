"""`--envoy-env`: the variables and endpoints of envoyproxy/ratelimit, with TLS and logs."""

import http.client
import inspect
import json
import logging
import re
import select
import subprocess
from contextlib import closing, contextmanager
from unittest import mock

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ratelimit import ConfigError, KeyedTokenBucket, MemoryStore
from ratelimit_server._envoy.config import environment
from ratelimit_server._envoy.config.ignored import warnings_of_ignored
from tests.support.backends import redis_store
from tests.support.documented import MAX_BODY_BYTES
from tests.support.envoy import LOOPBACK
from tests.support.files import IMAGE_VARIABLES
from tests.support.internals import FORMATTERS, RateLimitRequest, StartError, load_settings, parse_location
from tests.support.polling import PATIENCE, eventually
from tests.support.redis import RedisServer
from tests.support.sentinel import MASTER, SentinelGroup
from tests.support.server import COMMAND, InProcessServer
from tests.support.tls import PrivateCA

RULES = "domain: edge\ndescriptors:\n  - {key: user, rate_limit: {unit: year, requests_per_unit: 2}}\n"
REQUEST = json.dumps({"domain": "edge", "descriptors": [{"entries": [{"key": "user", "value": "ann"}]}]})
PASSWORD = "s3cret/?#@% +"


@pytest.fixture
def istio(tmp_path):
    """The variables of Istio's sample, with its ConfigMap mounted as Kubernetes does it."""
    mount = tmp_path / "ratelimit" / "config"
    (mount / "..2031").mkdir(parents=True)
    (mount / "..2031" / "config.yaml").write_text(RULES)
    (mount / "..data").symlink_to("..2031")
    (mount / "config.yaml").symlink_to("..data/config.yaml")
    return {
        "LOG_LEVEL": "debug",
        "REDIS_SOCKET_TYPE": "tcp",
        "REDIS_URL": "redis:6379",
        "USE_STATSD": "false",
        "RUNTIME_ROOT": str(tmp_path),
        "RUNTIME_SUBDIRECTORY": "ratelimit",
        "RUNTIME_WATCH_ROOT": "false",
        "RUNTIME_IGNOREDOTFILES": "true",
    }


def load(environ, **flags):
    return load_settings(flags=flags, environ=environ, envoy_env=True)


def ask(address, path, body=None):
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def is_serving(address):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service="ratelimit")
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE)
    return reply.status == reply.SERVING


@contextmanager
def serving(settings, store=None):
    fields = {name: value for name, value in vars(settings).items() if name not in ("limiters", "store")}
    with InProcessServer(store or MemoryStore(), **fields) as server:
        yield server.addresses.values()


def test_istios_sample_needs_no_change_and_earns_no_warning(istio):
    settings = load(istio)
    assert list(settings.addresses.values()) == ["0.0.0.0:8081", "0.0.0.0:8080", "127.0.0.1:6070"]
    assert (settings.store, settings.log_level, settings.warnings) == ("redis://redis:6379", "debug", ())
    assert list(settings.envoy.domains) == ["edge"]
    assert load_settings(**vars(settings.sources)).store == settings.store


def test_the_images_variables_leave_the_addresses_to_istios_sample(istio):
    settings = load(IMAGE_VARIABLES | istio)
    assert (settings.addresses, settings.warnings) == (load(istio).addresses, ())
    assert load(IMAGE_VARIABLES | istio | {"GRPC_PORT": "9000"}).listen == "0.0.0.0:9000"


def test_workers_serve_every_endpoint_from_a_redis_with_tls_and_a_password(istio, tmp_path):
    ca = PrivateCA(tmp_path)
    with RedisServer(tls=ca, password=PASSWORD) as redis:
        environ = istio | LOOPBACK | {"REDIS_URL": redis.address, "REDIS_AUTH": PASSWORD, "REDIS_TLS": "true"}
        environ |= {"REDIS_TLS_CACERT": ca.ca_file, "CACHE_KEY_PREFIX": "blue_", "LOG_FORMAT": "json"}
        environ |= {"REDIS_PERSECOND": "true", "RATELIMIT_STORE_TIMEOUT": "20s"}
        command = [COMMAND, "serve", "--envoy-env", "--workers", "2"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environ, **pipes) as process:
            try:
                assert select.select([process.stdout], [], [], PATIENCE)[0]
                banner = "".join(process.stdout.readline() for _ in range(6))
                rpc, web, debug = re.findall(r"listening on (\S+)", banner)
                assert is_serving(rpc)
                assert ask(web, "/healthcheck") == (200, "OK")
                answers = [ask(web, "/json", REQUEST) for _ in range(3)]
                listed = ask(debug, "/rlconfig")[1]
                assert ask(web, "/rlconfig")[0] == 404
            finally:
                process.terminate()
            _, log = process.communicate(timeout=PATIENCE)
        assert len(redis.keys("blue_ratelimit:v1:@envoy")) == 1
    assert process.returncode == 0
    assert [status for status, _ in answers] == [200, 200, 429]
    assert json.loads(answers[0][1])["statuses"][0]["limitRemaining"] == 1
    assert json.loads(answers[2][1])["overallCode"] == "OVER_LIMIT"
    assert listed == "edge.user: unit=YEAR requests_per_unit=2, shadow_mode: false, quota_mode: false\n"
    assert "Envoy domain 'edge'" in banner
    assert json.loads(log)["message"].startswith("REDIS_PERSECOND is ignored")
    assert "s3cret" not in banner + log


def test_json_refuses_bad_bodies_and_charges_nothing(istio):
    with serving(load(istio | LOOPBACK)) as (_, web, _):
        for body in ("", "{", "7", "null", "{}", '{"domian": "x"}', b"\xff", "[" * 9999, '{"\\ud800": 1}'):
            assert ask(web, "/json", body)[0] == 400, body
        assert ask(web, "/json", REQUEST.ljust(MAX_BODY_BYTES + 1))[0] == 413
        status, reply = ask(web, "/json", REQUEST.ljust(MAX_BODY_BYTES))
        assert (status, json.loads(reply)["statuses"][0]["limitRemaining"]) == (200, 1)


def test_health_follows_redis_on_request_and_an_outage_is_a_503(istio):
    settings = load(istio | LOOPBACK | {"REDIS_HEALTH_CHECK_ACTIVE_CONNECTION": "true"})
    with RedisServer() as redis, serving(settings, redis_store(redis.url)) as (rpc, web, _):
        assert ask(web, "/healthcheck")[0] == 200
        redis.stop()
        eventually(lambda: ask(web, "/healthcheck") == (500, ""), pause=0.02)
        assert not is_serving(rpc)
        assert ask(web, "/json", REQUEST)[0] == 503
        redis.start()
        eventually(lambda: is_serving(rpc), pause=0.02)


def test_health_needs_a_domain_on_request_and_a_taken_http_port_is_named(istio, tmp_path):
    (tmp_path / "empty").mkdir()
    environ = istio | LOOPBACK | {"HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED": "1"}
    with serving(load(environ, envoy_config=str(tmp_path / "empty"))) as (_, web, _):
        assert ask(web, "/healthcheck")[0] == 500
        second = load(environ | {"PORT": web.rpartition(":")[2]})
        with pytest.raises(StartError, match=f"cannot listen on {web}"), serving(second):
            pass


def test_redis_variables_name_each_topology(istio):
    def location(**variables):
        return parse_location(load(istio | {"REDIS_AUTH": f"app:{PASSWORD}:\n"} | variables).store)

    unix = location(REDIS_SOCKET_TYPE="", REDIS_URL="/run/my redis.sock").settings
    assert (unix["path"], unix["username"], unix["password"]) == ("/run/my redis.sock", "app", f"{PASSWORD}:")
    assert location(REDIS_URL="redis://a:1/3").settings["db"] == 3
    secure = {"REDIS_URL": "rediss://app:pw@a:1/3", "REDIS_AUTH": "", "REDIS_SOCKET_TYPE": ""}
    assert load(istio | secure).store == secure["REDIS_URL"]
    cluster = location(REDIS_TYPE="CLUSTER", REDIS_URL="a:1, b:2")
    assert (cluster.kind, cluster.addresses) == ("cluster", [("a", 1), ("b", 2)])
    sentinel = location(REDIS_TYPE="sentinel", REDIS_URL="main,a:1,b:2", REDIS_SENTINEL_AUTH=PASSWORD)
    assert (sentinel.master, sentinel.addresses) == ("main", [("a", 1), ("b", 2)])
    assert sentinel.sentinel_settings["password"] == PASSWORD
    unnamed = location(REDIS_TLS="t", REDIS_TLS_SKIP_HOSTNAME_VERIFICATION="t")
    assert unnamed.settings["ssl_check_hostname"] is False


def test_switches_and_addresses_are_read(istio):
    on = "SHADOW_MODE QUOTA_MODE STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT RESPONSE_DYNAMIC_METADATA"
    environ = istio | dict.fromkeys([*on.split(), "LIMIT_RESPONSE_HEADERS_ENABLED"], "True")
    environ |= {"LIMIT_RESET_HEADER": "X-Reset", "GRPC_UDS": "/run/rl.sock", "HOST": "::1"}
    settings = load(environ | {"GRPC_MAX_CONNECTION_AGE": "1h30m500ms", "NEAR_LIMIT_RATIO": ".5"})
    envoy = settings.envoy
    assert all((envoy.shadow_mode, envoy.quota_mode, envoy.stop_counting_when_over, envoy.dynamic_metadata))
    assert (envoy.headers, envoy.near_limit_ratio) == (
        ("RateLimit-Limit", "RateLimit-Remaining", "X-Reset"),
        0.5,
    )
    assert (settings.listen, settings.envoy_http_listen) == ("unix:/run/rl.sock", "[::1]:8080")
    assert settings.max_connection_age == 5400.5


def test_our_own_settings_win(istio):
    settings = load(istio | {"BACKEND_TYPE": "memcache", "RATELIMIT_STORE": "memory"}, listen="127.0.0.1:1")
    assert (settings.store, settings.listen) == ("memory", "127.0.0.1:1")
    assert not settings.warnings


@pytest.mark.parametrize("name", ["GRPC_HOST", "GRPC_PORT", "GRPC_UDS"])
def test_an_address_variable_that_ours_overrides_earns_a_warning(istio, name):
    (warning,) = load(istio | {name: "9000", "RATELIMIT_LISTEN": "127.0.0.1:1"}).warnings
    assert re.match(f"{name} is ignored.*RATELIMIT_LISTEN", warning)


@pytest.mark.parametrize(("text", "ratio"), [("1.5", 1), ("-1", 0)])
def test_a_near_limit_ratio_out_of_range_is_bounded_with_a_warning(istio, text, ratio):
    settings = load(istio | {"NEAR_LIMIT_RATIO": text})
    assert settings.envoy.near_limit_ratio == ratio
    assert settings.warnings == (f"NEAR_LIMIT_RATIO is outside 0 to 1; using {ratio}",)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("CONFIG_TYPE", "GRPC_XDS_DELTA"),
        ("BACKEND_TYPE", "memcache"),
        ("REDIS_URL", ""),
        ("REDIS_URL", "app:s3cret"),
        ("REDIS_SOCKET_TYPE", "unix"),
        ("SHADOW_MODE", "maybe"),
        ("GRPC_PORT", "70000"),
        ("GRPC_MAX_CONNECTION_AGE", "10"),
        ("LIMIT_LIMIT_HEADER", "a\nb"),
        ("NEAR_LIMIT_RATIO", "nan"),
    ],
)
def test_a_variable_that_cannot_be_honoured_stops_the_start_by_name(istio, name, text):
    with pytest.raises(ConfigError, match=name) as refusal:
        load(istio | {"REDIS_AUTH": PASSWORD, name: text})
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("form", FORMATTERS)
def test_no_message_can_forge_a_log_line(form):
    record = logging.makeLogRecord({"msg": "a\nb\rc\u2028d\x1b[2J\x85", "levelname": "ERROR"})
    line = FORMATTERS[form].format(record)
    assert line.isprintable()
    assert r"a\nb\rc\u2028d" in line


@pytest.fixture
def tls(istio, tmp_path):
    files = PrivateCA(tmp_path)
    pair = {"GRPC_SERVER_TLS_CERT": files.cert_file, "GRPC_SERVER_TLS_KEY": files.key_file}
    return istio | LOOPBACK | pair | {"GRPC_SERVER_USE_TLS": "true"}


def call_over_tls(address, trusted, client=None):
    identity = (client.private_key_pem.bytes(), client.cert_chain_pems[0].bytes()) if client else ()
    credentials = grpc.ssl_channel_credentials(trusted, *identity)
    with grpc.secure_channel(address, credentials, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        call = channel.unary_unary("/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit")
        request = RateLimitRequest(domain="edge", descriptors=[{}]).SerializeToString()
        return call.future(request, timeout=PATIENCE).code().name


def test_mutual_tls_admits_only_the_named_client(tls, tmp_path):
    clients, trusted = trustme.CA(), (tmp_path / "ca.pem").read_bytes()
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    tls |= {"GRPC_CLIENT_TLS_CACERT": str(tmp_path / "clients.pem"), "GRPC_CLIENT_TLS_SAN": "envoy.mesh.test"}
    with serving(load(tls)) as (rpc, _, _):
        assert call_over_tls(rpc, trusted, clients.issue_cert("envoy.mesh.test")) == "OK"
        assert call_over_tls(rpc, trusted, clients.issue_cert("web.mesh.test")) == "UNAUTHENTICATED"
        assert call_over_tls(rpc, trusted, trustme.CA().issue_cert("envoy.mesh.test")) == "UNAVAILABLE"
        assert call_over_tls(rpc, trusted) == "UNAVAILABLE"


@pytest.mark.parametrize(
    ("borne", "wanted", "status"),
    [
        ("*.Mesh.test", "envoy.mesh.test", "OK"),
        ("*.test", "envoy.mesh.test", "UNAUTHENTICATED"),
        ("*.test/envoy", "spiffe://mesh.test/envoy", "UNAUTHENTICATED"),
    ],
)
def test_a_wildcard_name_covers_one_label_and_no_uri(tls, tmp_path, borne, wanted, status):
    clients, trusted = trustme.CA(), (tmp_path / "ca.pem").read_bytes()
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    tls |= {"GRPC_CLIENT_TLS_CACERT": str(tmp_path / "clients.pem"), "GRPC_CLIENT_TLS_SAN": wanted}
    # The library would refuse to issue a name that no host can have, or lower its case.
    with mock.patch("idna.encode", lambda name, **_: name.encode()):
        certificate = clients.issue_cert(borne)
    with serving(load(tls)) as (rpc, _, _):
        assert call_over_tls(rpc, trusted, certificate) == status


def test_a_new_certificate_is_served_once_its_key_has_come_too(tls, tmp_path, caplog):
    old, authority = (tmp_path / "ca.pem").read_bytes(), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    with serving(load(tls)) as (rpc, _, _):
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        assert [call_over_tls(rpc, old) for _ in range(2)] == ["OK", "OK"]
        assert caplog.text.count("keeping the old certificates") == 1
        issued.private_key_pem.write_to_path(tmp_path / "key.pem")
        assert call_over_tls(rpc, authority.cert_pem.bytes()) == "OK"
        assert call_over_tls(rpc, old) == "UNAVAILABLE"


@pytest.mark.parametrize(
    ("name", "file", "problem"),
    [
        ("GRPC_SERVER_TLS_CERT", "absent.pem", "absent.pem: cannot read"),
        ("GRPC_SERVER_TLS_CERT", "key.pem", "key.pem: not a certificate"),
        ("GRPC_SERVER_TLS_CERT", "ca.pem", "key.pem: not a usable private key.*mismatch"),
        ("GRPC_CLIENT_TLS_CACERT", "key.pem", "key.pem: not a certificate"),
        ("GRPC_CLIENT_TLS_SAN", "envoy", "needs tls_client_ca"),
    ],
)
def test_unsound_tls_stops_the_start(tls, tmp_path, name, file, problem):
    with pytest.raises(ConfigError, match=problem):
        load(tls | {name: str(tmp_path / file)})


def test_a_log_format_other_than_json_is_text(istio):
    settings = load(istio | {"LOG_FORMAT": "console"})
    assert (settings.log_format, settings.warnings) == (
        "text",
        ("LOG_FORMAT is 'console', and not json; using text",),
    )


def test_a_rule_file_beside_the_directory_is_loaded_when_the_reference_would(istio, tmp_path):
    (tmp_path / "app" / "config").mkdir(parents=True)
    for name in "config.yaml", "config.yaml.bak", "other.yaml":
        (tmp_path / "app" / name).write_text(RULES)
    beside = istio | {"RUNTIME_SUBDIRECTORY": "app"}

    settings = load(beside | {"RUNTIME_WATCH_ROOT": ""})
    assert (list(settings.envoy.domains), settings.files) == (["edge"], (tmp_path / "app" / "config.yaml",))
    settings = load(beside)
    assert settings.envoy.domains == {}
    assert "requests are not limited" in settings.warnings[-1]


@pytest.mark.parametrize(
    ("variables", "password"),
    [({}, "p,w/"), ({"REDIS_AUTH": "own", "REDIS_SENTINEL_AUTH": "own"}, "own")],
)
@pytest.mark.parametrize("second", ["redis://:p,w%2F@b:2", " b:2"])
def test_cluster_and_sentinel_addresses_may_be_urls(istio, second, variables, password):
    def location(kind, url):
        return parse_location(load(istio | variables | {"REDIS_TYPE": kind, "REDIS_URL": url}).store)

    nodes = f"redis://:p,w%2F@a:1,{second}"
    cluster, sentinel = location("cluster", nodes), location("sentinel", f"main,{nodes}")
    assert cluster.addresses == sentinel.addresses == [("a", 1), ("b", 2)]
    assert cluster.settings["password"] == sentinel.sentinel_settings["password"] == password
    assert (sentinel.master, sentinel.settings.get("password")) == ("main", variables.get("REDIS_AUTH"))


def test_a_real_sentinel_takes_the_password_in_its_address(istio):
    with SentinelGroup(password="data", sentinel_password="watch") as group:
        url = f"{MASTER},redis://:watch@{group.sentinel.address}"
        settings = load(istio | {"REDIS_TYPE": "sentinel", "REDIS_URL": url, "REDIS_AUTH": "data"})
        with closing(redis_store(settings.store)) as store:
            result = KeyedTokenBucket(3, 3, per=3600, store=store, name="api").take("ann")
    assert (result.remaining, result.degraded) == (2, False)


def test_addresses_with_different_passwords_are_refused_without_showing_them(istio):
    with pytest.raises(ConfigError, match="differ in password") as raised:
        load(istio | {"REDIS_TYPE": "cluster", "REDIS_URL": "redis://:s3cret@a:1,redis://:other@b:2"})
    assert "s3cret" not in str(raised.value)


def test_the_calendar_variables_choose_units_or_stop_the_start(istio):
    year = {"USE_CALENDAR_YEAR_RATE_LIMIT": "true"}
    wanted = {"USE_CALENDAR_MONTH_RATE_LIMIT": "true", "WEEK_RATE_LIMIT_RESET_DAY": "Monday", **year}
    settings = load(istio | wanted)
    assert (settings.envoy.calendar_units, settings.warnings) == ({"week", "month", "year"}, ())
    assert not load(istio).envoy.calendar_units
    for name, text in ("WEEK_RATE_LIMIT_RESET_DAY", "Sunday"), ("YEAR_RATE_LIMIT_START_MONTH", "April"):
        with pytest.raises(ConfigError, match=name):
            load(istio | year | {name: text})


def test_an_unknown_variable_of_the_reference_gets_a_warning_without_its_value(istio):
    unknown = ["REDIS_AUTH_FILE", "LIMIT_PER_UNIT_HEADERS_ENABLED", "USE_NEWS", "GRPC_MAX_CONCURRENT_STREAMS"]
    others = dict.fromkeys(("REDIS_PORT", "REDIS_PORT_6379_TCP", "REDIS_SERVICE_HOST"), "tcp://10.0.0.1:6379")
    settings = load(istio | others | {"GRPC_VERBOSITY": "error"} | dict.fromkeys(unknown, PASSWORD))
    assert settings.warnings == tuple(f"{name} is ignored: this server does not know it" for name in unknown)


def test_no_variable_that_is_read_is_called_unknown():
    source = inspect.getsource(environment)
    read = set(re.findall(r'"([A-Z]+(?:_[A-Z]+)+)"', source))
    xds = re.findall(r'(?:\{_XDS\}|"(?=(?:CLIENT|SERVER)_TLS))([A-Z_]+)', source)
    read |= {f"CONFIG_GRPC_XDS_{name}" for name in xds}
    assert len(read) > 60
    assert list(warnings_of_ignored(dict.fromkeys(read, "1"))) == []
