"""examples/gateways, run by the real nginx, Caddy and Traefik with only the ports changed."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.files import ROOT
from tests.support.internals import load_settings
from tests.support.listeners import listening
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually

EXAMPLES = ROOT / "examples" / "gateways"
SECRETS = {"GATEWAY_TOKEN": "change-me"}
ARGUMENTS = {
    "nginx": ["-p", ".", "-e", "stderr", "-c", "nginx.conf"],
    "caddy": ["run", "--config", "Caddyfile"],
    "traefik": ["--configFile", "traefik.yaml"],
}
WHILE_DOWN = {"nginx": 200, "caddy": 502, "traefik": 502}
WHILE_HUNG = {"nginx": 200, "caddy": 504, "traefik": 504}
BALANCER = "127.0.0.3"
BEHIND_A_BALANCER = {
    "  shop: &shop\n": f"  shop: &shop\n    trusted_proxies: [{BALANCER}/32]\n",
    "uri /auth/shop\n": f"uri /auth/shop\ntrusted_proxies {BALANCER}/32\n",
    "  web:\n": f"  web:\n    forwardedHeaders: {{trustedIPs: [{BALANCER}/32]}}\n",
    "trustForwardHeader: false": "trustForwardHeader: true",
}
# All in memory, because the workers of an nginx that root started cannot write to the test's directory.
LARGE_UPLOADS = {
    "location / {": "location / { client_max_body_size 9m; client_body_buffer_size 9m; proxy_buffering off;"
}


class App(BaseHTTPRequestHandler):
    """Answers with the headers and the body that it got."""

    def do_GET(self):
        body = bytes(self.headers) + self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        if own := self.headers["X-Own"]:
            self.send_header(f"X-RateLimit-{own}", "77")
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def app_port():
    with ThreadingHTTPServer(("127.0.0.1", 0), App) as app:
        threading.Thread(target=app.serve_forever, args=(0.01,)).start()
        try:
            yield app.server_port
        finally:
            app.shutdown()


class Gateway:
    def __init__(self, name, stop_server, server_port):
        self.name, self.stop_server, self.server_port, self.port = name, stop_server, server_port, free_port()

    def visit(self, method, path, headers=(), source="127.0.0.1", body="user=ann"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE, (source, 0))
        with closing(connection):
            connection.request(method, path, body if method == "POST" else None, dict(headers))
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def is_up(self):
        with suppress(ConnectionError):
            return self.visit("GET", "/").status == 200


@pytest.fixture
def changes():
    return {}


@pytest.fixture(params=ARGUMENTS)
def gateway(request, tmp_path, changes):
    if not (program := shutil.which(name := request.param)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}; see scripts/ensure-gateways.sh")
    for file in EXAMPLES.iterdir():
        text = file.read_text()
        for old, new in changes.items():
            text = text.replace(old, new)
        (tmp_path / file.name).write_text(text)
    with ExitStack() as stack:
        serving = stack.enter_context(ExitStack())
        server = serving.enter_context(listening(load_settings(tmp_path / "limits.yaml", environ=SECRETS)))
        gateway = Gateway(name, serving.close, int(server.addresses["http_listen"].rpartition(":")[2]))
        ports = {
            8000: gateway.port,
            3000: stack.enter_context(app_port()),
            8001: free_port(),
            8080: gateway.server_port,
        }
        for file in tmp_path.iterdir():
            text = re.sub(r"(?<=:)\d{4}\b", lambda port: str(ports[int(port[0])]), file.read_text())
            file.write_text(text)
        environment = {"HOME": str(tmp_path), **SECRETS}
        process = stack.enter_context(
            subprocess.Popen([program, *ARGUMENTS[name]], cwd=tmp_path, env=environment)
        )
        stack.callback(process.terminate)
        eventually(lambda: process.poll() is not None or gateway.is_up(), name, pause=0.05)
        assert process.poll() is None
        yield gateway


def test_a_visitor_gets_429_and_retry_after_and_cannot_talk_their_way_out(gateway):
    first, second, third = (gateway.visit("POST", "/login") for _ in range(3))
    assert (first.status, second.status, third.status) == (200, 200, 429)
    assert first.text.endswith("user=ann")
    assert SECRETS["GATEWAY_TOKEN"] not in first.text
    assert first.headers["Retry-After"] is None
    assert first.headers["X-RateLimit-Remaining"] == ("1" if gateway.name == "nginx" else None)
    assert (third.headers["Retry-After"], third.headers["X-RateLimit-Remaining"]) == ("1800", "0")
    assert third.text == "Too Many Requests\n"

    for path in ("//login", "/%6cogin", "/a/../login", "/login?a=b", "/login/%0A", "http://shop.test/login"):
        assert gateway.visit("POST", path).status == 429, path
    for header in {
        "X-Forwarded-For": "198.51.100.1",
        "X-Forwarded-Uri": "/",
        "X-Forwarded-Method": "GET",
        "X-RateLimit-Token": "other",
        "Authorization": "Bearer other",
        "Host": "shop.test",
        "Origin": "https://other.test",
        "Connection": "X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Method, X-RateLimit-Token",
    }.items():
        assert gateway.visit("POST", "/login", [header]).status == 429, header
    # One that the server cannot parse must not pass for an outage.
    assert gateway.visit("GET", "/api", {"X-Odd": "a\x0bb\x0c"}).status >= 400

    assert gateway.visit("GET", "/login").status == 200
    assert gateway.visit("POST", "/login", source="127.0.0.2").status == 200


@pytest.mark.parametrize("changes", [BEHIND_A_BALANCER], ids=["balancer"])
def test_the_guides_changes_tell_visitors_apart_behind_a_balancer(gateway):
    def status(chain, source=BALANCER):
        headers = {"X-Forwarded-For": chain, "X-Forwarded-Uri": "/", "X-Forwarded-Method": "GET"}
        return gateway.visit("POST", "/login", headers, source).status

    assert [status(f"198.51.100.{n}, 192.0.2.1") for n in range(3)] == [200, 200, 429]
    assert status("192.0.2.2") == 200
    assert [status(f"192.0.2.{n}", "127.0.0.1") for n in (3, 4, 5)] == [200, 200, 429]


def test_an_apps_own_limit_is_neither_doubled_nor_mixed_with_ours(gateway):
    for last, own in enumerate(("Limit", "Remaining", "Reset"), 2):
        headers = gateway.visit("POST", "/login", {"X-Own": own}, f"127.0.0.{last}").headers
        assert [text for name, text in headers.items() if "ratelimit" in name.lower()] == ["77"]


def test_while_the_server_is_down(gateway):
    gateway.stop_server()
    assert gateway.visit("POST", "/login").status == WHILE_DOWN[gateway.name]


def test_while_the_server_hangs(gateway):
    gateway.stop_server()
    # As with a frozen process, the kernel accepts connections and nothing reads them.
    with socket.create_server(("127.0.0.1", gateway.server_port)):
        assert gateway.visit("POST", "/login").status == WHILE_HUNG[gateway.name]


@pytest.mark.parametrize("changes", [LARGE_UPLOADS], ids=["9m"])
def test_large_uploads_and_upgrades_are_limited_like_any_request(gateway):
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert gateway.visit("POST", "/login", body="a" * 2**21).text.endswith("a" * 2**21)
    assert [gateway.visit("POST", "/login", upgrade).status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("changes", [{"key: address": "key: 'header:X-Forwarded-Host'"}], ids=["host"])
def test_each_host_can_have_a_budget(gateway):
    def status(host, claimed):
        return gateway.visit("POST", "/login", {"Host": host, "X-Forwarded-Host": claimed}).status

    assert [status("a.test", f"{n}.test") for n in range(3)] == [200, 200, 429]
    assert status("b.test", "a.test") == 200


REDIRECTS = """
location /once { auth_request /_ratelimit; try_files /none /plain; }
location /twice { auth_request /_ratelimit; try_files /none /; }
location /never { auth_request /_ratelimit; return 200; }
location /plain { proxy_pass http://127.0.0.1:3000; }
location / {"""


@pytest.mark.parametrize("gateway", ["nginx"], indirect=True)
@pytest.mark.parametrize("changes", [{"location / {": REDIRECTS, "path: /login, ": ""}], ids=["redirects"])
def test_nginx_asks_in_each_location_that_a_request_passes_through(gateway):
    for last, (path, allowed) in enumerate({"/once": 2, "/twice": 1, "/never": 3}.items(), 2):
        statuses = [gateway.visit("POST", path, source=f"127.0.0.{last}").status for _ in range(3)]
        assert statuses.count(200) == allowed, path
