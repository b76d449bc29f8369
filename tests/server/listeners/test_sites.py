"""`sites` and `/auth/NAME`, asked as a gateway asks."""

import http.client
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from typer.testing import CliRunner

from ratelimit.middleware import Request, by_header
from ratelimit.redis import RedisStore
from tests.support.internals import app
from tests.support.listeners import TAKE, configured, listening
from tests.support.network import free_port, refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.server import ServerProcess

CONFIG = """
limiters:
  api: 3/24h
  login: {limit: 1/24h, fail: closed}
  trial: {limit: 1/24h, shadow: true, fail: closed}
sites:
  shop:
    trusted_proxies: [10.0.0.0/8]
    rules:
      - {limiter: login, path: /login, methods: [POST], key: address}
      - {limiter: api, path: /api, key: "header:X-API-Key"}
      - {limiter: trial, path: /new}
  blog:
    deny_status: 403
    headers: ietf
    rules: [{limiter: api}, {limiter: api, path: /login}, {limiter: login, path: /login}]
  wiki: {headers: none, rules: [{limiter: login, key: [address, path]}]}
"""


def ask(address, uri="/login", *more, method="POST", chain="192.0.2.1", at="/auth/shop", verb="GET"):
    lines = [("X-Forwarded-Method", method), ("X-Forwarded-Uri", uri), ("X-Forwarded-For", chain), *more]
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.putrequest(verb, at)
        for name, value in lines:
            if value is not None:
                connection.putheader(name, value)
        connection.endheaders()
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@pytest.fixture
def server(tmp_path):
    with listening(configured(tmp_path, CONFIG)) as visitor:
        yield visitor


@pytest.fixture
def address(server):
    return server.addresses["http_listen"]


def test_a_visitor_is_allowed_and_then_told_when_to_return(server, address):
    first, second = ask(address), ask(address)
    assert (first.status, first.headers["X-RateLimit-Remaining"]) == (200, "0")
    assert (second.status, second.headers["Retry-After"]) == (429, "86400")
    assert ask(address, chain="192.0.2.2").status == 200
    for free in (ask(address, method="GET"), ask(address, "/logins"), ask(address, "/?next=/../login")):
        assert (free.status, free.headers["X-RateLimit-Limit"]) == (200, None)
    assert "Sites/Auth" in server.http("/metrics")[1]


def test_no_spelling_of_a_request_escapes_its_rule_or_key(address):
    assert ask(address).status == 200
    for uri in (
        *("/login/", "//login", "/%6cogin", "/a/../login", "/login/../a", "/a/%2e%2e/login", "/login?a=/b"),
        *("/login#a", "/a#/../login", "/a%2Fb/../login", "http://shop.test/login", "/login/%ff\xff"),
        *("/login\xa0", "/login\x85", "/%6cogin\xa0\x85", "/login\x1f"),
    ):
        assert ask(address, uri).status == 429, uri
    for chain in ("198.51.100.1, 192.0.2.1", "junk,192.0.2.1, 10.1.1.1", "::ffff:192.0.2.1"):
        assert ask(address, chain=chain).status == 429, chain
    for at in ("/auth/shop/", "/auth/shop/../wiki", "/auth/shop/a%0Ab", "/auth/shop?site=wiki"):
        assert ask(address, at=at).status == 429, at
    for verb in ("HEAD", "POST", "PROPFIND"):
        assert ask(address, verb=verb, method="post").status == 429, verb
    assert ask(address, "/login", ("Origin", "https://shop.test"), ("Authorization", "Basic a")).status == 429


def test_a_stray_space_gives_a_path_no_budget_of_its_own(address):
    uris = "/a", "/a\xa0", "/%C3%A0", "/\xc3\xa0"
    assert [ask(address, uri, at="/auth/wiki").status for uri in uris] == [200, 429, 200, 429]


def test_large_cookies_may_arrive_in_pieces(address):
    host, _, port = address.rpartition(":")
    head = "GET /auth/shop HTTP/1.1|Host: a|X-Forwarded-Method: GET|X-Forwarded-Uri: /|X-Forwarded-For: ::1|"
    with socket.create_connection((host, int(port)), PATIENCE) as connection:
        connection.sendall(head.replace("|", "\r\n").encode() + b"Cookie: a=")
        for _ in range(6):
            connection.sendall(b"a" * 30_000)
            ask(address, "/")  # By its answer, the server has read that piece.
        connection.sendall(b"\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")
def test_the_ipv4_wildcard_covers_ipv6_on_every_listener(tmp_path):
    with listening(configured(tmp_path, CONFIG), host="0.0.0.0") as server:
        for address in server.addresses.values():
            for host in ("127.0.0.1", "::1"):
                socket.create_connection((host, int(address.rpartition(":")[2])), PATIENCE).close()


def test_a_question_that_is_not_whole_is_refused_and_charges_nothing(address):
    unclear = [ask(address, None), ask(address, method=None), ask(address, chain=None)]
    unclear += [ask(address, "/", (name, "/login")) for name in ("X-Forwarded-Uri", "X-Forwarded-Method")]
    assert {(one.status, "the gateway must set" in one.text) for one in unclear} == {(400, True)}
    for at in ("/auth/shoq", "/auth", "/auth/", "/auth//shop", "/authors/shop"):
        assert ask(address, at=at).status == 404, at
    assert ask(address).status == 200


def test_the_chain_may_come_in_several_lines_and_other_headers_may_repeat(address):
    assert ask(address, "/login", ("Cookie", "a=1"), ("Cookie", "b=2")).status == 200
    assert ask(address, "/login", ("X-Forwarded-For", "192.0.2.1"), chain="198.51.100.1").status == 429
    assert ask(address, "/login", ("X-Forwarded-For", "10.0.0.1")).status == 429
    assert ask(address, "/login", ("X-Forwarded-For", ""), chain="").status == 400


def test_a_gateway_on_a_unix_socket_can_trust_its_peer_and_a_path_may_be_raw_utf8(tmp_path):
    config = CONFIG.replace("10.0.0.0/8", "unix").replace("path: /login", "path: /caf\u00e9")
    with listening(configured(tmp_path, config)) as server:
        address = server.addresses["http_listen"]
        visits = ("/caf%C3%A9", 1), ("/caf\xc3\xa9", 1), ("/caf%C3%A9", 2)
        assert [ask(address, uri, chain=f"192.0.2.{n}, unix:").status for uri, n in visits] == [200, 429, 200]


def test_keys_are_the_middlewares(server, address):
    key = by_header("X-API-Key")(Request(headers=[("X-API-Key", "ann")]))
    for spent in (key, "192.0.2.1"):
        assert server.status("http", TAKE, {"limiter": "api", "key": spent, "n": 3}) == "OK"
    assert ask(address, "/api", ("X-API-Key", "ann"), chain="192.0.2.9").status == 429
    assert ask(address, "/api", ("X-API-Key", "bob")).status == 200
    assert ask(address, "/api", chain="192.0.2.1, 10.0.0.1").status == 429


def test_preflights_count_apart(address):
    preflight = ("Origin", "https://a.test"), ("Access-Control-Request-Method", "PUT")
    assert [ask(address, "/api", *preflight, method="OPTIONS").status for _ in range(4)] == [200] * 3 + [429]
    assert ask(address, "/api").status == 200


def test_matching_rules_are_one_group_that_charges_each_counter_once(address):
    assert [ask(address, at="/auth/blog").status for _ in range(3)] == [200, 403, 403]
    headers = ask(address, "/", at="/auth/blog").headers
    assert headers["RateLimit"].startswith('"api";r=1')
    assert (headers["RateLimit-Policy"], headers["X-RateLimit-Limit"]) == ('"api";q=3;w=86400', None)


def test_a_list_of_keys_and_no_headers(address):
    answers = [ask(address, uri, at="/auth/wiki") for uri in ("/a", "/b", "/a/?x#y")]
    assert [one.status for one in answers] == [200, 200, 429]
    assert (answers[2].headers["Retry-After"], answers[2].headers["X-RateLimit-Limit"]) == ("86400", None)


def test_requests_at_once_get_no_more_than_the_limit(address):
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: ask(address, "/api").status, range(16))) == [200] * 3 + [429] * 13


def test_a_shadow_limiter_never_denies(address):
    assert [ask(address, "/new").status for _ in range(3)] == [200] * 3


def test_failure_policies_answer_while_the_store_is_down(tmp_path):
    with (
        refusing_address() as nowhere,
        listening(configured(tmp_path, CONFIG), store=RedisStore(f"redis://{nowhere}")) as server,
    ):
        address = server.addresses["http_listen"]
        assert [ask(address, uri).status for uri in ("/api", "/login", "/new")] == [200, 429, 200]


def test_the_gateway_needs_a_token_for_all_of_the_sites_limiters(tmp_path):
    tokens = "tokens: [{env: ALL, role: use}, {env: FEW, role: use, limiters: [login]}]"
    with listening(configured(tmp_path, CONFIG + tokens, {"ALL": "all", "FEW": "few"})) as server:
        address = server.addresses["http_listen"]
        refused = ask(address, "/login", ("Authorization", "Bearer all"))
        assert (refused.status, "X-RateLimit-Token" in refused.text) == (401, True)
        statuses = [ask(address, "/login", ("X-RateLimit-Token", one)).status for one in ("no", "few", "all")]
        assert statuses == [401, 403, 200]
        assert ask(address, "/", ("X-RateLimit-Token", "few"), at="/auth/wiki").status == 200


def test_sites_reload_and_keep_their_usage(tmp_path):
    file, address = tmp_path / "limits.yaml", f"127.0.0.1:{free_port()}"
    file.write_text(CONFIG)
    with ServerProcess("--config", str(file), "--http-listen", address):
        assert ask(address).status == 200
        file.write_text(CONFIG.replace("path: /login", "path: /enter"))
        eventually(lambda: ask(address, "/enter").status == 429, "the reload", pause=0.05)
        assert ask(address).status == 200


def validated(tmp_path, site):
    file = tmp_path / "limits.yaml"
    file.write_text(f"limiters: {{api: 1/s, jobs: {{algorithm: concurrency, limit: 1}}}}\nsites:\n  {site}")
    return CliRunner().invoke(app, ["validate", "--config", str(file)])


def test_validate_lists_sites_and_warns_that_nothing_serves_them(tmp_path):
    done = validated(tmp_path, "shop: {rules: [{limiter: api}]}")
    assert done.exit_code == 0
    assert "site shop: 1 rule" in done.output
    assert "--http-listen" in done.output


@pytest.mark.parametrize(
    ("site", "problem"),
    [
        ("a/b: {rules: [{limiter: api}]}", "part of a URL"),
        ("a: {rules: []}", "needs 1 to 128"),
        ("a: {rules: [{path: /}]}", "the limiter is missing"),
        ("a: {rules: [{limiter: apj}]}", "did you mean 'api'"),
        ("a: {rules: [{limiter: jobs}]}", "limits concurrency"),
        ("a: {rules: [{limiter: api, path: /a/*}]}", "plain prefix"),
        ("a: {rules: [{limiter: api, methods: [PSOT]}]}", "methods must list"),
        ("a: {rules: [{limiter: api, key: ip}]}", "unknown key 'ip'"),
        ("a: {rules: [{limiter: api, key: []}]}", "lists nothing"),
        ("a: {rules: [{limiter: api, key: 'header:'}]}", "name of a header"),
        ("a: {rules: [{limiter: api, key: 'header:x-ratelimit-token'}]}", "gateway's secret"),
        ("a: {rules: [{limiter: api}], deny_status: 200}", "400 to 599"),
        ("a: {rules: [{limiter: api}], headers: all}", "unknown value"),
        ("a: {rules: [{limiter: api}], trusted_proxies: [lan]}", "must be a CIDR"),
    ],
)
def test_validate_points_at_a_mistake(tmp_path, site, problem):
    done = validated(tmp_path, site)
    assert done.exit_code != 0
    assert "limits.yaml:3: sites." in done.output
    assert problem in done.output
