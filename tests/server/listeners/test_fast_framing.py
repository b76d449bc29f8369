"""However messages are cut, padded, compressed or broken, each gets its own answer on a shared connection."""

import gzip
import random
import tracemalloc
import zlib
from collections import Counter

import pytest

from ratelimit import MemoryStore
from tests.support.documented import MAX_MESSAGE_BYTES
from tests.support.fast import fast_server, used
from tests.support.http2 import Peer, framed, take_request
from tests.support.internals import framing

SMALL_LIMIT = 20_000
"""More than one HTTP/2 frame holds."""
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}
TOO_LARGE, BROKEN = "RESOURCE_EXHAUSTED", "INTERNAL"


@pytest.fixture
def peer(clock):
    with fast_server(MemoryStore(clock=clock)) as server, Peer(server.fast) as peer:
        yield peer


def padded(message, size):
    """The same request at that size, through an unknown field whose length takes four bytes."""
    length = size - len(message) - 5
    varint = bytes(length >> shift & 0x7F | (0x80 if shift < 21 else 0) for shift in (0, 7, 14, 21))
    return message + b"\x7a" + varint + bytes(length)


def variants(message, rng):
    """By name: a request's body, its grpc-encoding, and the status that it must get."""
    encoding, compress = rng.choice(list(COMPRESSORS.items()))
    whole, packed = framed(message), compress(message)
    largest, excess = padded(message, SMALL_LIMIT), padded(message, SMALL_LIMIT + rng.choice([1, 30_000]))
    return {
        "plain": (whole, rng.choice([None, "identity", encoding]), "OK"),
        "compressed": (framed(packed, 1), encoding, "OK"),
        "largest": (framed(largest), None, "OK"),
        "largest, compressed": (framed(compress(largest), 1), encoding, "OK"),
        "oversized": (framed(excess), None, TOO_LARGE),
        "claims to be oversized": (
            framed(message, 0, rng.randrange(SMALL_LIMIT + 1, 2**32)),
            None,
            TOO_LARGE,
        ),
        "bomb": (framed(compress(excess), 1), encoding, TOO_LARGE),
        "truncated": (whole[: rng.randrange(len(whole))], None, BROKEN),
        "truncated, then compressed": (framed(packed[: rng.randrange(len(packed))], 1), encoding, BROKEN),
        "bytes after the compressed data": (framed(packed + b"x", 1), encoding, BROKEN),
        "bytes after the message": (whole + whole[: rng.randint(1, len(whole))], None, BROKEN),
        "not really compressed": (framed(message, 1), encoding, BROKEN),
        "no encoding": (framed(packed, 1), rng.choice([None, "identity"]), BROKEN),
        "unknown flag": (framed(packed, rng.randint(2, 255)), encoding, BROKEN),
        "unknown encoding": (framed(packed, 1), "snappy", "UNIMPLEMENTED"),
        "not protobuf": (framed(message + b"\xff"), None, "INVALID_ARGUMENT"),
    }


def pieces_of(body, rng):
    """Some may be empty, and the prefix is cut as often as the message."""
    cuts = sorted(rng.randint(0, rng.choice([6, len(body)])) for _ in range(rng.choice([0, 0, 1, 2, 5])))
    return [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def send_interleaved(peer, unsent, rng):
    """`unsent` is the pieces by stream. The bytes of the connection are cut too, inside frames."""
    while unsent:
        stream = rng.choice(list(unsent))
        piece = unsent[stream].pop(0)
        if peer.replies[stream].ended:
            del unsent[stream]
            continue
        peer.h2.send_data(stream, piece, end_stream=not unsent[stream])
        if not unsent[stream]:
            del unsent[stream]
        if rng.random() < 0.2:
            for part in pieces_of(peer.h2.data_to_send(), rng):
                peer.socket.sendall(part)
            peer.settle()


@pytest.mark.parametrize("seed", range(3))
def test_each_message_gets_its_own_answer_and_only_sound_ones_are_charged(peer, seed, monkeypatch):
    monkeypatch.setattr(framing, "MAX_MESSAGE_BYTES", SMALL_LIMIT)
    rng, charged, keys = random.Random(seed), Counter(), ["ann", "bob", "é" * 100]
    for _ in range(15):
        calls, unsent = {}, {}
        cases = [(key, *case) for key in keys for case in variants(take_request(key), rng).items()]
        for key, name, (body, encoding, status) in rng.sample(cases, 24):
            stream = peer.begin(headers={"grpc-encoding": encoding})
            calls[stream], unsent[stream] = (name, status), pieces_of(body, rng)
            charged[key] += status == "OK"
        peer.flush()
        send_interleaved(peer, unsent, rng)
        for stream, (name, status) in calls.items():
            assert peer.reply(stream).status == status, name
    assert {key: used(peer, key) for key in keys} == charged


def test_the_limit_is_exact_and_larger_than_the_window(peer):
    sizes = MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES + 1
    replies = [peer.reply(peer.send(framed(padded(take_request("ann"), size)))) for size in sizes]
    assert [reply.status for reply in replies] == ["OK", TOO_LARGE]
    assert used(peer, "ann") == 1


def test_a_bomb_is_not_inflated_past_the_limit(peer, monkeypatch):
    monkeypatch.setattr(framing, "MAX_MESSAGE_BYTES", SMALL_LIMIT)
    bomb = framed(gzip.compress(bytes(16 << 20)), 1)
    assert len(bomb) < SMALL_LIMIT
    tracemalloc.start()
    try:
        reply = peer.reply(peer.send(bomb, headers={"grpc-encoding": "gzip"}))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (reply.status, reply.details) == (TOO_LARGE, "the message is over 20,000 bytes")
    assert peak < 4 << 20
