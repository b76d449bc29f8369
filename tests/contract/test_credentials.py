"""A credential is never stored or shown, and its key can still be found from its value."""

import pytest

from ratelimit import EmbeddedClient, build_key
from ratelimit.middleware import Request, by_header, by_path, combine
from tests.support.backends import redis_store

SECRET = "sk-live-1234"
HEADERS = (
    "X-API-Key",
    "apikey",
    "Authorization",
    "Proxy-Authorization",
    "Cookie",
    "X-Auth-Token",
    "X-Session-Id",
)


def key_of(name, value=SECRET, key=by_header):
    return key(name)(Request(headers=[(name, value)]))


@pytest.mark.parametrize("name", HEADERS)
def test_a_credential_becomes_a_digest(name):
    assert key_of(name) == build_key(name.lower(), SECRET) != key_of(name, SECRET + "5")
    assert key_of(name).startswith(name.lower())
    assert SECRET not in key_of(name)


@pytest.mark.parametrize("name", ["X-Tenant-Id", "X-Author", "X-Monkey", "X-Auth-Request-User"])
def test_any_other_header_stays_readable(name):
    assert key_of(name, "acme") == f"{name.lower()}\x1facme"


def test_redis_never_holds_one_however_the_key_was_made(redis_server, prefix):
    store = redis_store(redis_server.url, prefix=prefix)
    by_hand = f"x-api-key\x1f{SECRET}"
    with EmbeddedClient({"limiters": {"api": "10/hour"}}, store=store) as client:
        client.set_override("api", by_hand, "20/hour")
        held = client.reserve([("api", by_hand, 5)])
        assert client.keyed("api").take(key_of("X-API-Key"), 2).remaining == 13
        client.keyed("api").block(by_hand, 60)
        assert held.cancel()
        shown = client.top(by="used"), client.list_overrides(), client.why(SECRET)
    store.close()
    assert all(shown)
    assert SECRET not in repr([shown, redis_server.keys(prefix)])


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("X-API-Key", SECRET, SECRET),
        ("X-API-Key", SECRET, f"X-API-Key: {SECRET}"),
        ("X-API-Key", SECRET, f"escaped:x-api-key%1F{SECRET}"),
        ("Authorization", f"Bearer {SECRET}", SECRET),
        ("Authorization", f"Bearer {SECRET}", f"Bearer {SECRET}"),
    ],
)
@pytest.mark.parametrize(
    "key", [by_header, lambda name: combine(by_header(name), by_path)], ids=["alone", "combined"]
)
def test_why_finds_a_key_from_its_value(name, value, text, key):
    client = EmbeddedClient({"limiters": {"api": "1/hour"}})
    for one in (value, value, "another", "another"):
        client.keyed("api").take(key_of(name, one, key))
    assert [(found.key, found.denied) for found in client.why(text)] == [(key_of(name, value, key), 1)]


def test_why_finds_the_key_of_an_unusual_header():
    client = EmbeddedClient({"limiters": {"api": "1/hour"}})
    client.keyed("api").take(key := key_of("X-Shop-Token"))
    assert [found.key for found in client.why(SECRET)] == [key]
