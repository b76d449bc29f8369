"""`listen` offers the same on either transport, as real grpcio clients see it."""

import datetime
import queue
import socket
import ssl
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from ratelimit import ConfigError, ManualClock, MemoryStore
from ratelimit_client import TLS
from tests.support.fast import FULL, LIMITERS
from tests.support.http2 import take_request
from tests.support.internals import METHODS, StartError, load_settings
from tests.support.listeners import ENVOY, RESET, TAKE, Visitor, configured, envoy_request, listening
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import connections_of, workers_of
from tests.support.rules import START
from tests.support.server import InProcessServer, ServerProcess
from tests.support.tls import PrivateCA

ANN = {"limiter": "api", "key": "ann"}
API = "limiters: {api: 1000/day}\n"


@pytest.fixture(params=["grpcio", "fast"])
def transport(request):
    return request.param


@contextmanager
def serving(transport, listen="127.0.0.1:0", **settings):
    store = MemoryStore(clock=ManualClock(START))
    with InProcessServer(store, listen, transport=transport, **settings) as server:
        server.serve(LIMITERS)
        yield server


def take(channel, **options):
    reply = channel.unary_unary(TAKE)(take_request("ann"), PATIENCE, **options)
    return FULL - METHODS[TAKE].response.FromString(reply).result.remaining


def test_every_method_answers_alike(tmp_path):
    def answers(transport):
        with listening(configured(tmp_path, API), transport=transport) as visitor:
            found = []
            for path, method in METHODS.items():
                fields = method.request.DESCRIPTOR.fields_by_name
                body = {name: text for name, text in ANN.items() if name in fields}
                found.append(visitor.call("grpc", path, envoy_request() if "domain" in fields else body))
            return found

    expected = answers("grpcio")
    assert [status for status, _ in expected].count("OK") > len(METHODS) / 2
    assert answers("fast") == expected


def test_reflection_answers_alike_one_request_at_a_time():
    def answers(transport):
        with serving(transport) as server, grpc.insecure_channel(server.address) as channel:
            requests = queue.Queue()
            replies = ServerReflectionStub(channel).ServerReflectionInfo(
                iter(requests.get, None), PATIENCE, compression=grpc.Compression.Gzip
            )

            def ask(**request):
                requests.put(ServerReflectionRequest(**request))
                return next(replies)

            names = [one.name for one in ask(list_services="").list_services_response.service]
            files = [ask(file_containing_symbol=name) for name in (*names, "absent" * 20_000)]
            requests.put(None)
            assert list(replies) == []
            assert list(ServerReflectionStub(channel).ServerReflectionInfo(iter(()), PATIENCE)) == []
            return names, files

    names, files = answers("fast")
    assert "envoy.service.ratelimit.v3.RateLimitService" in names
    assert all(one.file_descriptor_response.file_descriptor_proto for one in files[:-1])
    assert (names, files) == answers("grpcio")


def test_watchers_hear_of_a_stop_and_one_that_leaves_disturbs_nobody(transport):
    with serving(transport) as server, grpc.insecure_channel(server.address) as channel:
        staying, leaving, unknown = watches = [
            HealthStub(channel).Watch(HealthCheckRequest(service=name), PATIENCE)
            for name in ("", "", "absent")
        ]
        statuses = [HealthCheckResponse.ServingStatus.Name(next(watch).status) for watch in watches]
        assert statuses == ["SERVING", "SERVING", "SERVICE_UNKNOWN"]
        leaving.cancel()
        unknown.cancel()
        assert take(channel) == 1
        server.begin_stop()
        assert next(staying).status == HealthCheckResponse.NOT_SERVING
        assert take(channel) == 2


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_a_compressed_request_is_read(transport, compression):
    with serving(transport) as server, grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary(TAKE)(take_request("a" * 500), PATIENCE, compression=compression)
    assert METHODS[TAKE].response.FromString(reply).result.remaining == FULL - 1


@pytest.mark.parametrize(("count", "size"), [(1, 17_000), (1, 60_000), (2000, 1), (10, 12_000)])
def test_oversized_headers_end_their_call_alone(transport, count, size):
    with serving(transport) as server, grpc.insecure_channel(server.address) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest(), PATIENCE)
        next(watch)
        with pytest.raises(grpc.RpcError) as refused:
            take(channel, metadata=[("x", "a" * size)] * count)
        assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert take(channel) == 1
        server.begin_stop()
        assert next(watch).status == HealthCheckResponse.NOT_SERVING


@pytest.mark.parametrize("form", ["unix:{}/a b", "unix://{}/a%20b"])
def test_a_unix_socket_replaces_a_dead_one_allows_resets_and_is_removed(transport, tmp_path, form):
    address, file = form.format(tmp_path), tmp_path / "a b"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(file))
    with ServerProcess("--limit", "api=5/day", "--transport", transport, listen=address.replace(" ", "%20")):
        with pytest.raises(StartError, match="already in use"), serving(transport, address):
            pass
        visitor = Visitor({"listen": f"unix:{tmp_path}/a%20b"})
        assert visitor.status("grpc", TAKE, ANN) == visitor.status("grpc", RESET, ANN) == "OK"
    assert not file.exists()


def test_a_unix_socket_does_not_replace_another_file(transport, tmp_path):
    (file := tmp_path / "notes").write_text("kept")
    with pytest.raises(StartError, match="cannot listen"), serving(transport, f"unix:{file}"):
        pass
    assert file.read_text() == "kept"


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("client", ["127.0.0.1", "[::1]"])
@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_a_wildcard_covers_ipv4_and_ipv6_and_allows_no_reset(transport, wildcard, client):
    if "[" in wildcard + client and not has_ipv6_loopback():
        pytest.skip("this machine has no IPv6")
    with serving(transport, f"{wildcard}:0") as server:
        visitor = Visitor({"listen": server.address.replace(wildcard, client)})
        assert [visitor.status("grpc", path, ANN) for path in (TAKE, RESET)] == ["OK", "PERMISSION_DENIED"]


def test_tokens_guard_calls_over_tls_but_not_health_or_reflection(transport, tmp_path):
    ca = PrivateCA(tmp_path)
    text = API + "tls_cert: cert.pem\ntls_key: key.pem\ntokens: [{env: T, role: use}]"
    with listening(configured(tmp_path, text, {"T": "s3cret"}), transport=transport) as plain:
        visitor = plain.using(TLS(ca=ca.ca_file))
        statuses = [visitor.status("grpc", TAKE, ANN, token) for token in ("s3cret", "wrong", None)]
        assert statuses == ["OK", "UNAUTHENTICATED", "UNAUTHENTICATED"]
        assert plain.status("grpc", TAKE, ANN, "s3cret") == "UNAVAILABLE"
        with visitor.channel() as channel:
            assert next(HealthStub(channel).Watch(HealthCheckRequest(), PATIENCE)).status
            assert services_of(channel)


def services_of(channel):
    requests = iter([ServerReflectionRequest(list_services="")])
    (reply,) = ServerReflectionStub(channel).ServerReflectionInfo(requests, PATIENCE)
    return reply.list_services_response.service


@contextmanager
def mutual(directory, transport, trusted, name=None):
    """Yields a visitor without a certificate, and a function that makes one from a key and chain in PEM."""
    ca = PrivateCA(directory)
    (directory / "clients.pem").write_bytes(trusted.cert_pem.bytes())
    text = API + "tls_cert: cert.pem\ntls_key: key.pem\ntls_client_ca: clients.pem"
    with listening(configured(directory, text), transport=transport, tls_client_san=name) as visitor:

        def status_with(pem):
            (pair := directory / "pair.pem").write_bytes(pem)
            return visitor.using(TLS(ca=ca.ca_file, cert=pair, key=pair)).status("grpc", TAKE, ANN)

        yield visitor.using(TLS(ca=ca.ca_file)), status_with


def issued(authority, name):
    return authority.issue_cert(name).private_key_and_cert_chain_pem.bytes()


@pytest.mark.parametrize("name", ["app.test", "10.0.0.1", "fd00::1"])
def test_mutual_tls_admits_only_the_named_client(transport, tmp_path, name):
    root = trustme.CA()
    with mutual(tmp_path, transport, root, name) as (anonymous, status_with):
        assert status_with(issued(root, name)) == status_with(issued(root.create_child_ca(), name)) == "OK"
        assert status_with(issued(root, "other.test")) == "UNAUTHENTICATED"
        assert status_with(issued(trustme.CA(), name)) == anonymous.status("grpc", TAKE, ANN) == "UNAVAILABLE"
        with anonymous.channel("fast") as channel, pytest.raises(grpc.RpcError) as refused:
            services_of(channel)
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_mutual_tls_trusts_an_intermediate_authority_alike(tmp_path):
    child, statuses = trustme.CA().create_child_ca(), []
    for transport in "grpcio", "fast":
        with mutual(tmp_path, transport, child) as (_, status_with):
            statuses.append(status_with(issued(child, "app.test")))
    assert statuses == ["OK", "OK"]


def test_only_grpcio_admits_a_short_rsa_key(tmp_path):
    root, key, statuses = trustme.CA(), rsa.generate_private_key(65537, 1024), []
    certificate = x509.CertificateBuilder(
        x509.load_pem_x509_certificate(root.cert_pem.bytes()).subject,
        x509.Name.from_rfc4514_string("CN=app"),
        key.public_key(),
        1,
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        datetime.datetime(2100, 1, 1, tzinfo=datetime.UTC),
    ).sign(serialization.load_pem_private_key(root.private_key_pem.bytes(), None), hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    pair = key.private_bytes(pem, form, serialization.NoEncryption()) + certificate.public_bytes(pem)
    for transport in "grpcio", "fast":
        with mutual(tmp_path, transport, root) as (_, status_with):
            statuses.append(status_with(pair))
    assert statuses == ["OK", "UNAVAILABLE"]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_tls_agrees_on_h2_and_follows_a_new_certificate(transport, tmp_path, version):
    ca = PrivateCA(tmp_path)
    with serving(transport, tls_cert=Path(ca.cert_file), tls_key=Path(ca.key_file)) as server:
        context = ssl.create_default_context(cafile=PrivateCA(tmp_path).ca_file)
        context.minimum_version = context.maximum_version = version
        context.set_alpn_protocols(["h2"])
        host, port = server.address.split(":")
        with context.wrap_socket(
            socket.create_connection((host, port), PATIENCE), server_hostname=host
        ) as peer:
            assert peer.selected_alpn_protocol() == "h2"


@pytest.fixture
def load(tmp_path):
    def load(text="", environ=None, envoy_env=False, flag=None):
        configured(tmp_path, API)
        (config := tmp_path / "limits.yaml").write_text(f"envoy_config: rules.yaml\n{API}{text}")
        environ = {"USE_STATSD": "false", **(environ or {})}
        return load_settings(config, (), {"store": "memory", "transport": flag}, environ, envoy_env)

    return load


def test_the_transport_can_be_chosen(load):
    told = load(flag="grpcio"), load("transport: grpcio"), load(environ={"RATELIMIT_TRANSPORT": "grpcio"})
    assert {settings.transport for settings in told} == {"grpcio"}
    with pytest.raises(ConfigError, match=r"--transport.*grpcio"):
        load(flag="quick")


@pytest.mark.parametrize("envoy_env", [False, True])
def test_fast_serves_where_it_is_installed_except_under_mutual_tls(load, tmp_path, monkeypatch, envoy_env):
    def chosen(text="", flag=None):
        return load(text, {}, envoy_env, flag).transport

    PrivateCA(tmp_path)
    tls = "tls_cert: cert.pem\ntls_key: key.pem\n"
    assert chosen() == chosen(tls) == chosen(tls + "tls_client_ca: ca.pem", flag="fast") == "fast"
    assert chosen(tls + "tls_client_ca: ca.pem") == "grpcio"
    monkeypatch.setitem(sys.modules, "ngh2", None)
    assert chosen() == "grpcio"
    with pytest.raises(ConfigError, match=r"--transport.*needs the extra `fast`"):
        chosen(flag="fast")


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_workers_under_envoy_env_share_a_limit_on_the_fast_transport(
    redis_server, prefix, tmp_path, monkeypatch, host
):
    configured(tmp_path, f"{API}store_prefix: {prefix}\nstore_timeout: 20s")
    for name, text in {"HOST": "127.0.0.1", "PORT": "0", "DEBUG_PORT": "0"}.items():
        monkeypatch.setenv(name, text)
    options = "--config", str(tmp_path / "limits.yaml"), "--store", redis_server.url, "--workers", "2"
    with ServerProcess("--envoy-env", *options, listen=f"{host}:0") as server, ExitStack() as stack:
        address, workers, left = server.address.replace(host, "127.0.0.1"), workers_of(server), []

        def enough_have_answered():
            channel = stack.enter_context(
                grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
            )
            reply = channel.unary_unary(TAKE)(take_request("ann"), PATIENCE)
            left.append(METHODS[TAKE].response.FromString(reply).result.remaining)
            return all(connections_of(pid, address) for pid in workers)

        eventually(enough_have_answered, "a connection to each worker")
        assert left == list(range(999, 999 - len(left), -1))
        assert Visitor({"listen": address}).call("grpc", ENVOY, envoy_request())[1]["overallCode"] == "OK"
        watch = HealthStub(stack.enter_context(grpc.insecure_channel(address))).Watch(
            HealthCheckRequest(), PATIENCE
        )
        assert next(watch).status == HealthCheckResponse.SERVING
        server.process.terminate()
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        watch.cancel()
        server.process.wait(PATIENCE)
    assert (server.process.returncode, server.errors, len(workers)) == (0, "", 2)
    assert "transport: fast" in server.output
