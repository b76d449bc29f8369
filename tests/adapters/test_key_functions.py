"""Whose budget a request is charged to."""

import pytest

from ratelimit import build_key
from ratelimit._web.keys import _warned_of_proxy
from ratelimit.middleware import Request, by_address, by_forwarded, by_header, by_path, combine

PROXIES = by_forwarded("10.0.0.0/8", "fd00::/8", "::ffff:172.16.0.0/108")


def forwarded(peer, *lines):
    return Request(peer=peer, headers=[("X-Forwarded-For", line) for line in lines])


def with_api_key(*lines):
    return Request(peer="192.0.2.1", headers=[("x-api-key", line) for line in lines])


@pytest.mark.parametrize(
    ("peer", "key"),
    [
        ("192.0.2.1", "192.0.2.1"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("2001:DB8:1:2:aaaa::1", "2001:db8:1:2::/64"),
        ("fe80::1%eth0", "fe80::/64"),
        (None, "unix"),
        ("<local>", "unix"),
    ],
)
def test_a_peer_is_known_by_its_address_or_its_subnet(peer, key):
    assert by_address(forwarded(peer, "198.51.100.9")) == key


@pytest.mark.parametrize(
    ("peer", "lines", "key"),
    [
        ("192.0.2.1", ["198.51.100.9"], "192.0.2.1"),
        (None, ["198.51.100.9"], "unix"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", ["203.0.113.5, 198.51.100.9, 10.0.0.2"], "198.51.100.9"),
        ("10.0.0.1", ["203.0.113.5", "198.51.100.9", "10.0.0.2"], "198.51.100.9"),
        ("10.0.0.1", ["10.0.0.3,10.0.0.2"], "10.0.0.3"),
        ("::ffff:10.0.0.1", ["198.51.100.9:4711"], "198.51.100.9"),
        ("172.16.0.1", ["[::ffff:198.51.100.9]"], "198.51.100.9"),
        ("fd00::1", ["[2001:db8::7]:443, [fd00::2]"], "2001:db8::/64"),
        ("10.0.0.1", ["junk, 198.51.100.9"], "198.51.100.9"),
        ("10.0.0.1", ["198.51.100.9, unknown, 10.0.0.2"], "10.0.0.2"),
        ("10.0.0.1", ["198.51.100.9,"], "10.0.0.1"),
        ("10.0.0.1", ["[" * 50_000], "10.0.0.1"),
        ("10.0.0.1", ["9" * 50_000], "10.0.0.1"),
        ("10.0.0.1", ["\x00\ud800"], "10.0.0.1"),
    ],
)
def test_the_client_is_the_first_untrusted_hop_from_the_right(peer, lines, key):
    assert PROXIES(forwarded(peer, *lines)) == key


def test_a_proxy_on_a_unix_socket_can_be_trusted():
    key = by_forwarded("unix")
    assert key(forwarded(None, "203.0.113.5, 198.51.100.9")) == "198.51.100.9"
    assert key(forwarded("10.0.0.1", "198.51.100.9")) == "10.0.0.1"


def test_a_header_gives_the_documented_key_and_never_that_of_an_address():
    key = by_header("X-API-Key")
    assert key(with_api_key(" abc ")) == key(with_api_key("abc", "abc")) == build_key("x-api-key", "abc")
    assert key(with_api_key("192.0.2.1")) != key(with_api_key())


@pytest.mark.parametrize("lines", [[], [""], [" "], ["", ""]])
def test_without_a_value_a_header_falls_back(lines):
    assert by_header("X-API-Key")(with_api_key(*lines)) == "192.0.2.1"
    assert by_header("X-API-Key", fallback=by_path)(with_api_key(*lines)) == "/"


def test_lines_that_disagree_share_one_key_whoever_sends_them():
    key = by_header("X-API-Key")
    (shared,) = {
        key(Request(peer=f"192.0.2.{host}", headers=[("x-api-key", line) for line in lines]))
        for host, lines in enumerate([("k", ""), ("", "k"), ("k", "a"), ("k", "b", "k")])
    }
    assert shared not in {key(with_api_key(value)) for value in ("", "k", shared, shared.split("\x1f")[1])}


def test_spellings_of_a_path_share_a_key():
    assert {by_path(Request(path=path)) for path in ("/a/b", "//a/./b/", "/../a/x/../b")} == {"/a/b"}


@pytest.mark.parametrize("joint", ["_", ":", "{", "}", "*", "\x1f"])
def test_the_parts_of_a_combination_cannot_run_together(joint):
    key = combine(lambda request: request.header("a"), lambda request: request.header("b"))
    pairs = (f"a{joint}b", "c"), ("a", f"b{joint}c")
    assert len({key(Request(headers=[("a", a), ("b", b)])) for a, b in pairs}) == 2


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        *((by_forwarded, [cidr]) for cidr in ("10.0.0.0/33", "10.0.0.1/8", "proxy", "", 7, ["10.0.0.0/8"])),
        (by_forwarded, []),
        (by_header, ["X API"]),
        (combine, []),
        (combine, ["path"]),
        (combine, [by_path, by_forwarded]),
    ],
)
def test_a_bad_key_function_is_refused_when_made(make, arguments):
    with pytest.raises(ValueError, match=r"^ratelimit: "):
        make(*arguments)


def test_a_cdns_header_is_believed_only_from_its_peers():
    key = by_forwarded("10.0.0.0/8", header="CF-Connecting-IP")
    headers = [("cf-connecting-ip", "198.51.100.9"), ("X-Forwarded-For", "203.0.113.5")]
    assert key(Request(peer="10.0.0.1", headers=headers)) == "198.51.100.9"
    assert key(Request(peer="192.0.2.1", headers=headers)) == "192.0.2.1"


def test_an_unnamed_proxy_is_logged_once_with_the_cure(caplog):
    _warned_of_proxy.clear()
    for request in (
        forwarded("8.8.8.8", "1.1.1.1"),
        forwarded("10.0.0.7"),
        forwarded("10.0.0.8", "10.0.0.8"),
    ):
        by_address(request)
    assert not caplog.messages
    assert {by_address(forwarded("10.0.0.1", client)) for client in ("1.1.1.1", "8.8.8.8")} == {"10.0.0.1"}
    assert ['by_forwarded("10.0.0.1")' in message for message in caplog.messages] == [True]
