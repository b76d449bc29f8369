"""The streaming calls of one connection. grpcio's own servicers answer them, each in a task."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, TypeVar

import ngh2
from google.protobuf.message import Message
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from ratelimit_server._calls import CallError, decoded, refusal_of
from ratelimit_server._listeners.fast.call import Call
from ratelimit_server._listeners.fast.framing import (
    OK_TRAILERS,
    REPLY_HEADERS,
    first_frame_size,
    framed,
    refusal,
    status_fields,
    unframed,
)
from ratelimit_server._listeners.health import Health
from ratelimit_server._listeners.reflection import REFLECTION

M = TypeVar("M", bound=Message)

WATCH_PATH: Final = b"/grpc.health.v1.Health/Watch"
REFLECTION_PATH: Final = b"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


class Stream:
    """One streaming call. It is also the context that its servicer writes to."""

    task: asyncio.Task[None]

    def __init__(self, call: Call, streams: "Streams") -> None:
        self.call, self._streams = call, streams
        self.unread = bytearray()
        self.kept = 0
        """The bytes of the call itself, and of the request that its servicer has."""
        self.arrived = asyncio.Event()
        self.request_ended = self.has_replied = False

    async def requests(self, kind: type[M]) -> AsyncIterator[M]:
        while self.unread or not self.request_ended:
            size = first_frame_size(self.unread)
            if len(self.unread) < size and not self.request_ended:
                self.arrived.clear()
                await self.arrived.wait()
                continue
            yield decoded(kind, self._streams.take(self, size))
            await asyncio.sleep(0)  # A long run of requests must not hold up decisions.

    async def write(self, reply: Message) -> None:
        """It never waits, because the health servicer writes under a lock that all watchers share."""
        self._streams.write(self, reply)


async def _watch(stream: Stream, health: Health) -> None:
    async for request in stream.requests(HealthCheckRequest):
        await health.servicer.Watch(request, stream)  # type: ignore[arg-type]
    raise CallError(StatusCode.INTERNAL, "the request ended before its message did")


async def _reflect(stream: Stream, _: Health) -> None:
    replies: Any = REFLECTION.ServerReflectionInfo(stream.requests(ServerReflectionRequest), stream)
    async for reply in replies:
        await stream.write(reply)


SERVICERS: Final[dict[bytes, Callable[[Stream, Health], Awaitable[None]]]] = {
    WATCH_PATH: _watch,
    REFLECTION_PATH: _reflect,
}


class Streams:
    def __init__(
        self,
        h2: ngh2.Connection,
        transport: asyncio.Transport,
        flush: Callable[[], None],
        health: Health,
        most_bytes: int,
    ) -> None:
        """`most_bytes` bounds the unread requests, and separately the unsent replies."""
        self._h2, self._transport, self._flush = h2, transport, flush
        self._health, self._most_bytes = health, most_bytes
        self._open: dict[int, Stream] = {}
        self._unread = self._kept = 0

    def __len__(self) -> int:
        return len(self._open)

    @property
    def held_bytes(self) -> int:
        return self._unread + self._kept

    def start(self, call: Call, request_ended: bool) -> None:
        stream = self._open[call.stream] = Stream(call, self)
        stream.request_ended = request_ended
        self._keep(stream, call.overhead)
        stream.task = asyncio.create_task(self._serve(stream))

    def receive(self, event: ngh2.DataReceived | ngh2.TrailersReceived) -> None:
        if (stream := self._open.get(event.stream_id)) is None:
            return
        if isinstance(event, ngh2.DataReceived):
            stream.unread += event.data
            self._unread += len(event.data)
        stream.request_ended = isinstance(event, ngh2.TrailersReceived) or event.end_stream
        stream.arrived.set()
        if self._unread > self._most_bytes:
            problem = "too many bytes of unread requests on this connection"
            self._finish(stream, CallError(StatusCode.RESOURCE_EXHAUSTED, problem))

    def take(self, stream: Stream, size: int) -> bytes:
        """The stream's next message."""
        taken = bytes(stream.unread[:size])
        del stream.unread[:size]
        self._unread -= len(taken)
        message = unframed(taken, stream.call.headers)
        self._keep(stream, stream.call.overhead + len(message))
        self._flush()  # This weighs the connection, since a small request can inflate to a large one.
        return message

    def _keep(self, stream: Stream, size: int) -> None:
        self._kept += size - stream.kept
        stream.kept = size

    def write(self, stream: Stream, reply: Message) -> None:
        if self._h2.queued_body_size() + self._transport.get_write_buffer_size() > self._most_bytes:
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, "read the earlier replies first")
        with suppress(ngh2.NGH2Error):  # The stream was reset.
            if not stream.has_replied:
                stream.has_replied = True
                self._h2.send_response(stream.call.stream, REPLY_HEADERS)
            self._h2.send_data(stream.call.stream, framed(reply.SerializeToString()))
        self._flush()

    def drop(self, number: int) -> None:
        if stream := self._open.pop(number, None):
            self._unread -= len(stream.unread)
            stream.unread.clear()
            self._keep(stream, 0)
            stream.task.cancel()
            del stream.task  # Its traceback refers back to the stream.

    async def _serve(self, stream: Stream) -> None:
        call, failure = stream.call, None
        left = call.deadline - time.monotonic()
        try:
            async with asyncio.timeout(None if left == float("inf") else left):
                await SERVICERS[call.headers[b":path"]](stream, self._health)
        except TimeoutError:
            failure = CallError(StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
        except Exception as error:
            failure = refusal_of(error)
        self._finish(stream, failure)
        self._flush()

    def _finish(self, stream: Stream, failure: CallError | None) -> None:
        number = stream.call.stream
        self.drop(number)
        with suppress(ngh2.NGH2Error):
            if stream.has_replied:
                self._h2.send_trailers(number, status_fields(failure) if failure else OK_TRAILERS)
            else:
                response = refusal(failure) if failure else REPLY_HEADERS + OK_TRAILERS
                self._h2.send_response(number, response, end_stream=True)
