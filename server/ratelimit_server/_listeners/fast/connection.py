"""One HTTP/2 connection: its streams, its bounds, and its end."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, cast

import ngh2
from grpc import StatusCode
from ngh2 import DataReceived, NGH2Error, RequestReceived, StreamClosed

from ratelimit_server._calls import MAX_MESSAGE_BYTES, MAX_STREAMS, CallError, Dispatcher, refusal_of
from ratelimit_server._config import Caller, client_names
from ratelimit_server._listeners.connections import CONNECTIONS, GREETING_TIMEOUT, Client
from ratelimit_server._listeners.fast.call import LEFT, Answers, Call, Send
from ratelimit_server._listeners.fast.calls import Calls
from ratelimit_server._listeners.fast.framing import (
    FIELD_OVERHEAD,
    MAX_HEADER_BYTES,
    OK_TRAILERS,
    REPLY_HEADERS,
    check_beginning,
    framed,
    refusal,
)
from ratelimit_server._listeners.fast.streams import SERVICERS, Streams
from ratelimit_server._listeners.health import Health

MAX_DECODED_HEADER_BYTES: Final = 128 * 1024
"""Headers are decoded up to here, so that one call can be refused. Past it the connection ends."""
MAX_BUFFERED_BYTES: Final = 2 * MAX_MESSAGE_BYTES
"""The limit on unfinished requests, and separately on replies that flow control holds back."""
_NOTICE_TIMEOUT: Final = 1.0
_CLOSE_TIMEOUT: Final = 2.0

_WINDOW: Final = 1024 * 1024
_SETTINGS: Final = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: _WINDOW,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}
# Envoy resets each call that times out, which the library's guard would take for an attack. Such a call
# costs no more than an answered one, and the dispatcher bounds those that wait.
_CONFIGURATION: Final = ngh2.Configuration(
    stream_reset_rate_limit=(2**32, 2**32),
    glitch_rate_limit=(2**32, 2**32),
    max_inbound_header_list_size=MAX_DECODED_HEADER_BYTES,
    max_inbound_header_count=MAX_DECODED_HEADER_BYTES // FIELD_OVERHEAD,
)
_DRAIN_PING: Final = b"draining"


def _size_of(call: Call) -> int:
    return call.overhead + len(call.body)


class Connection(Client):
    def __init__(
        self,
        dispatcher: Dispatcher,
        calls: Callable[[Caller, Send], Calls],
        health: Health,
        enlist: Callable[["Connection"], None],
        *,
        on_loopback: bool,
    ) -> None:
        """`enlist` is called once the connection is open."""
        self._dispatcher, self._open_calls = dispatcher, calls
        self._on_loopback, self._enlist = on_loopback, enlist
        self._health = health
        self._h2 = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._receiving: dict[int, Call] = {}
        self._unanswered: dict[int, Call] = {}
        self._buffered = 0
        self._draining = self._said_goodbye = self._ended = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._loop, self._connections = asyncio.get_running_loop(), CONNECTIONS.get()
        self.closed = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        caller = Caller(None, self._on_loopback, client_names(transport))
        self._calls = self._open_calls(caller, self._send)
        self._streams = Streams(self._h2, self._transport, self._flush, self._health, MAX_BUFFERED_BYTES)
        self._enlist(self)
        self._h2.initiate_connection(_SETTINGS)
        self._h2.set_local_window_size(_WINDOW)
        self._flush()
        self._after(GREETING_TIMEOUT, "greeting", self.abort)
        # Connections that began together must not all end together.
        self._after(
            self._dispatcher.settings.max_connection_age * random.uniform(0.9, 1.1), "age", self._retire
        )

    def connection_lost(self, _: Exception | None) -> None:
        for timer in self._timers.values():
            timer.cancel()
        self._connections.leave(self)
        self._end()
        del self._calls, self._streams  # They refer back to this connection.
        self.closed.set_result(None)

    def is_busy(self) -> bool:
        return bool(self._unanswered) and len(self._unanswered) > len(self._receiving) + len(self._streams)

    def held_bytes(self) -> int:
        held = (
            self._h2.queued_body_size() + self._transport.get_write_buffer_size() + self._streams.held_bytes
        )
        return held + sum(map(_size_of, self._receiving.values())) if self._receiving else held

    def give_up_bytes(self) -> bool:
        """If unfinished requests hold most bytes, refuse the largest, and spare a proxy's other calls."""
        sizes = list(map(_size_of, calls := list(self._receiving.values())))
        if 2 * sum(sizes) <= self.held_bytes():
            return False
        error = CallError(StatusCode.RESOURCE_EXHAUSTED, "the server holds too many unfinished requests")
        refused: Answers = [(self._stop_receiving(calls[sizes.index(max(sizes))]), error)]
        self._calls.answer((), refused)
        self._stop_uploads(refused)
        return True

    def hang_up(self) -> None:
        self._say_goodbye()
        self._flush()
        self.abort()

    def eof_received(self) -> None:
        self.abort()  # The default is to close, which waits for ever on a peer that does not read.

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        if self._ended:
            return
        started, now = time.perf_counter(), time.monotonic()
        try:
            self._h2.receive_data(data)
        except NGH2Error:
            self._flush()
            self._close()
            return
        receiving, unanswered = self._receiving, self._unanswered
        backed_up = self._h2.queued_body_size() > MAX_BUFFERED_BYTES
        ended: list[Call] = []
        refused: Answers = []
        event: Any
        for event in self._h2.events():
            try:
                if (kind := type(event)) is RequestReceived:
                    stream, sent = event.stream_id, event.headers
                    call = unanswered[stream] = receiving[stream] = Call(stream, started, dict(sent))
                    self._calls.admit(call, sent, now)
                    if call.method is None and call.headers[b":path"] in SERVICERS:
                        self._streams.start(receiving.pop(stream), event.end_stream)
                        continue
                    if backed_up:
                        raise CallError(StatusCode.RESOURCE_EXHAUSTED, "read the earlier replies first")
                    if event.end_stream:
                        ended.append(receiving.pop(stream))
                elif kind is DataReceived or kind is ngh2.TrailersReceived:
                    if (call := receiving.get(event.stream_id)) is None:  # type: ignore[assignment]
                        self._streams.receive(event)
                        continue
                    if kind is DataReceived and event.end_stream and not call.body:
                        call.body = event.data
                        ended.append(receiving.pop(call.stream))
                    elif self._append(call, event):
                        ended.append(self._stop_receiving(call))
                else:
                    self._handle(event)
            except CallError as error:
                refused.append((self._stop_receiving(call), refusal_of(error)))
        self._calls.answer(ended, refused.copy())
        if refused:
            self._stop_uploads(refused)
        else:
            self._flush()

    def _stop_uploads(self, refused: Answers) -> None:
        """Free the streams of calls that were answered before they ended. The answers must have left."""
        for call, _ in refused:
            with suppress(NGH2Error):
                self._h2.reset_stream(call.stream, ngh2.ErrorCode.NO_ERROR)
        self._flush()

    def _append(self, call: Call, event: DataReceived | ngh2.TrailersReceived) -> bool:
        """Returns whether the request has ended."""
        if isinstance(event, ngh2.TrailersReceived):
            return True
        call.body = call.body or bytearray()
        call.body += event.data
        self._buffered += len(event.data)
        check_beginning(call.body)
        if self._buffered > MAX_BUFFERED_BYTES:
            raise CallError(
                StatusCode.RESOURCE_EXHAUSTED, "too many bytes of unfinished requests on this connection"
            )
        return event.end_stream

    def _stop_receiving(self, call: Call) -> Call:
        if self._receiving.pop(call.stream, None):
            self._buffered -= len(call.body)
        return call

    def _handle(self, event: ngh2.Event) -> None:
        if type(event) is StreamClosed:
            if call := self._unanswered.pop(event.stream_id, None):
                self._stop_receiving(call).deadline = LEFT
                self._streams.drop(call.stream)
        elif type(event) is ngh2.SettingsReceived:
            self._timers["greeting"].cancel()
        elif type(event) is ngh2.PingAcknowledged and self._draining:
            self._say_goodbye()
        elif type(event) is ngh2.ConnectionClosed:
            self._loop.call_soon(self._close)

    def _send(self, answers: Answers) -> None:
        h2, unanswered = self._h2, self._unanswered
        for call, reply in answers:
            if unanswered.pop(stream := call.stream, None) is None:
                continue
            try:
                if isinstance(reply, CallError):
                    h2.send_response(stream, refusal(reply), end_stream=True)
                else:
                    h2.send_response(stream, REPLY_HEADERS)
                    h2.send_data(stream, framed(reply.SerializeToString()))
                    h2.send_trailers(stream, OK_TRAILERS)
            except NGH2Error:  # The stream was reset, which spares the others.
                continue
        self._connections.note_use(self)
        self._flush()

    def _flush(self) -> None:
        if self._ended or self._transport.is_closing():
            return
        try:
            if data := self._h2.data_to_send():
                self._transport.write(data)
        except NGH2Error:
            self.abort()
            return
        # Sending can close streams or the connection, but it never starts a call.
        for event in self._h2.events():
            if type(event) is not StreamClosed or event.stream_id in self._unanswered:
                self._handle(event)
        if not (self._h2.want_read or self._h2.want_write):
            self._close()
        self._connections.weigh(self)

    def drain(self) -> None:
        """Ask the peer to start no more calls. Those that it sent before it heard are still answered."""
        if not self._draining:
            self._draining = True
            with suppress(NGH2Error):
                self._h2.send_shutdown_notice()
                self._flush()  # A ping would overtake the notice, and its answer would prove nothing.
                self._h2.ping(_DRAIN_PING)
            self._flush()
            self._after(_NOTICE_TIMEOUT, "notice", self._end_notice)

    def _end_notice(self) -> None:
        self._say_goodbye()
        self._flush()

    def _say_goodbye(self) -> None:
        if not self._said_goodbye:
            self._said_goodbye = True
            with suppress(NGH2Error):
                self._h2.send_goaway()

    def _retire(self) -> None:
        settings = self._dispatcher.settings
        self.drain()
        self._after(settings.store_timeout + settings.connection_age_grace, "grace", self.abort)

    def _close(self) -> None:
        """Leave the peer time to read the last replies and to close first.

        A closed socket answers a late ping with a reset, which destroys them. And uvloop cannot abort a
        transport that is closing, so a peer that does not read would keep it for ever.
        """
        if not (self._ended or self._transport.is_closing()):
            self._end()
            if self._transport.can_write_eof():
                with suppress(OSError):  # The peer has gone already.
                    self._transport.write_eof()
            self._after(_CLOSE_TIMEOUT, "close", self.abort)

    def _end(self) -> None:
        self._ended = True
        for call in self._unanswered.values():
            call.deadline = LEFT
            self._streams.drop(call.stream)
        self._receiving.clear()
        self._unanswered.clear()

    def abort(self) -> None:
        self._transport.abort()

    def _after(self, seconds: float, name: str, action: Callable[[], object]) -> None:
        if not self.closed.done():
            self._timers[name] = self._loop.call_later(seconds, action)
