"""A gRPC client made of bare HTTP/2, which can send what a real one never would."""

import socket
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

import grpc
import ngh2

from tests.support.internals import METHODS
from tests.support.listeners import TAKE
from tests.support.polling import PATIENCE

_CODES = {str(code.value[0]): code.name for code in grpc.StatusCode}


def framed(message, flag=0, length=None):
    return struct.pack(">BI", flag, len(message) if length is None else length) + message


def take_request(key, limiter="api"):
    return METHODS[TAKE].request(limiter=limiter, key=key).SerializeToString()


@dataclass
class Reply:
    headers: dict = field(default_factory=dict)
    """With the trailers."""
    body: bytes = b""
    ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return _CODES.get(self.headers.get("grpc-status"))

    @property
    def details(self):
        return unquote(self.headers["grpc-message"], errors="strict")

    @property
    def result(self):
        assert self.status == "OK", self
        assert self.body == framed(self.body[5:])
        return METHODS[TAKE].response.FromString(self.body[5:]).result


class Peer:
    """One connection. What it is told to send goes out, in one write, at `flush` or when it waits."""

    def __init__(self, address, window=None, receive_buffer=None, header_bytes=65_536):
        host, _, port = address.rpartition(":")
        self.socket = socket.socket()
        self.socket.settimeout(PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, receive_buffer // 8)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        try:
            self.socket.connect((host, int(port)))
        except OSError:
            self.socket.close()
            raise
        self.h2 = ngh2.Connection(
            ngh2.Role.CLIENT, ngh2.Configuration(max_send_header_block_length=header_bytes)
        )
        self.h2.initiate_connection({} if window is None else {ngh2.Setting.INITIAL_WINDOW_SIZE: window})
        self.replies, self.goaways, self.closed, self._pongs = {}, [], False, 0

    def begin(self, path=TAKE, headers=None, end=False):
        """Returns the stream. A header that is None is left out."""
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
        fields |= {"te": "trailers", "content-type": "application/grpc", **(headers or {})}
        pairs = [(name.encode(), text.encode()) for name, text in fields.items() if text is not None]
        self.replies[stream := self.h2.send_request(pairs, end_stream=end)] = Reply()
        return stream

    def send(self, body, path=TAKE, headers=None):
        self.h2.send_data(stream := self.begin(path, headers), body, end_stream=True)
        return stream

    def take(self, key, limiter="api", headers=None):
        return self.send(framed(take_request(key, limiter)), headers=headers)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def reply(self, stream):
        reply = self.replies[stream]
        self.until(lambda: reply.ended)
        return reply

    def settle(self):
        """Return once the server has read all that flow control lets through."""
        pongs = self._pongs
        self.flush()
        self.h2.ping()
        self.until(lambda: self._pongs > pongs)

    def until(self, condition):
        while not condition():
            assert not self.closed, f"the server closed the connection: {self.goaways}"
            with suppress(ConnectionError):
                self.flush()
            self.read()

    def await_close(self):
        self.until(lambda: self.closed)
        self.socket.close()

    def read(self):
        try:
            data = self.socket.recv(1 << 20)
        except ConnectionError:
            data = b""
        self.closed = not data
        if self.h2.want_read:
            self.h2.receive_data(data)
        for event in self.h2.events():
            self._note(event)

    def _note(self, event):
        reply = self.replies.get(getattr(event, "stream_id", None))
        match event:
            case ngh2.ResponseReceived() | ngh2.TrailersReceived():
                reply.headers |= {name.decode(): text.decode("ascii") for name, text in event.headers}
                reply.ended = getattr(event, "end_stream", True)
            case ngh2.DataReceived():
                reply.body += event.data
            case ngh2.StreamReset() | ngh2.StreamClosed():
                reply.ended, reply.reset = True, event.error_code
            case ngh2.GoAwayReceived():
                self.goaways.append((event.last_stream_id, event.error_code))
            case ngh2.PingAcknowledged():
                self._pongs += 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
