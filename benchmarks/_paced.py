"""Calls that arrive at random, at a given mean rate, whether or not earlier ones have been answered.

h2load cannot do this: its --rps sends a burst every 10 ms, in which the server is saturated.
"""

import gc
import random
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Final

import ngh2

from benchmarks._measure import BenchmarkError
from ratelimit_server._listeners.fast.framing import OK_TRAILERS, framed

IN_FLIGHT: Final = 64
AT_ONCE: Final = 1e9
"""A rate at which only the calls in flight hold the next ones back."""
_CONNECTIONS: Final = 4
_PATIENCE: Final = 5.0
_REST: Final = 0.0001
"""Between turns, which leaves Redis some of the core. The wait counts in the delays."""


class _Caller:
    def __init__(self, link: socket.socket, path: str, token: str) -> None:
        self._link = link
        self._link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        fields = {":method": "POST", ":scheme": "http", ":authority": "localhost", ":path": path}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        fields |= {"authorization": f"Bearer {token}"} if token else {}
        self._headers = [(name.encode(), value.encode()) for name, value in fields.items()]
        self._h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self._h2.initiate_connection()
        self._due: dict[int, float] = {}

    def fileno(self) -> int:
        return self._link.fileno()

    def call(self, body: bytes, timeout: bytes, due: float) -> None:
        self._due[stream := self._h2.send_request([*self._headers, (b"grpc-timeout", timeout)])] = due
        self._h2.send_data(stream, body, end_stream=True)

    def flush(self) -> None:
        if data := self._h2.data_to_send():
            self._link.sendall(data)

    def read(self, delays: list[float]) -> None:
        if not (data := self._link.recv(65_536)):
            raise BenchmarkError("the server closed a connection")
        self._h2.receive_data(data)
        now = time.perf_counter()
        delays += [
            now - self._due.pop(event.stream_id)
            for event in self._h2.events()
            if type(event) is ngh2.TrailersReceived and OK_TRAILERS[0] in event.headers
        ]


def delays_of(
    address: str,
    path: str,
    requests: Sequence[bytes],
    rate: float,
    most_in_flight: float,
    token: str = "",
    timeouts: Sequence[bytes] = (b"5S",),
) -> list[float]:
    """Send each request once. A delay runs from when a call was due, so a late sender hides nothing."""
    host, _, port = address.rpartition(":")
    bodies, chance, sent = list(map(framed, requests)), random.Random(0), 0
    delays: list[float] = []
    with ExitStack() as stack:
        links = [
            stack.enter_context(socket.create_connection((host, int(port)))) for _ in range(_CONNECTIONS)
        ]
        callers = [_Caller(link, path, token) for link in links]
        gc.disable()  # A pause of ours would count against the server.
        stack.callback(gc.enable)
        times = list(
            accumulate((chance.expovariate(rate) for _ in bodies), initial=time.perf_counter() + 0.1)
        )
        while len(delays) < len(bodies):
            time.sleep(_REST)
            now = time.perf_counter()
            most = min(len(bodies), len(delays) + most_in_flight)
            while sent < most and times[sent] <= now:
                callers[sent % _CONNECTIONS].call(bodies[sent], timeouts[sent % len(timeouts)], times[sent])
                sent += 1
            for caller in callers:
                caller.flush()
            wait = max(times[sent] - time.perf_counter(), 0) if sent < most else _PATIENCE
            readable, _, _ = select.select(callers, [], [], wait)
            if wait == _PATIENCE and not readable:
                raise BenchmarkError(f"{len(bodies) - len(delays):,} calls failed or got no answer")
            for caller in readable:
                caller.read(delays)
    return sorted(delays)
