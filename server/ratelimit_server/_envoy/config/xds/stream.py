"""One state-of-the-world stream to the management server: its connection, and its ACKs and NACKs."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Final

import grpc
from google.rpc.code_pb2 import INVALID_ARGUMENT

from ratelimit_server._envoy.config.xds.credentials import read_credentials
from ratelimit_server._envoy.config.xds.discovery_pb2 import DiscoveryRequest, DiscoveryResponse
from ratelimit_server._envoy.config.xds.resources import TYPE_URL
from ratelimit_server._envoy.config.xds.settings import XdsSettings

_METHOD: Final = "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
_NACK_INTERVAL: Final = 1.0
"""go-control-plane answers a NACK with the same response at once, so the two sides would spin."""

_CHANNEL_OPTIONS: Final = (
    # Pings find a peer that has vanished. By default, a Go server hangs up on two within five minutes.
    ("grpc.keepalive_time_ms", 310_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 20_000),  # gRPC would wait a minute for the answer.
    # A shared connection would bring along gRPC's own back-off.
    ("grpc.use_local_subchannel_pool", 1),
)


class Stream:
    """It starts without a version, and so gets all rules again.

    Envoy Gateway's versions restart with it, so one from an earlier stream may stand for other rules.
    """

    def __init__(self, settings: XdsSettings, channel: grpc.aio.Channel) -> None:
        method: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_METHOD)
        headers = [
            (name, text.encode() if name.endswith("-bin") else text)
            for name, text in settings.headers.items()
        ]
        self._call = method(metadata=tuple(headers))
        self._node = DiscoveryRequest.Node(id=settings.node_id, user_agent_name="ratelimit-grpc")
        self._node.metadata.update(settings.node_metadata)
        self._version = ""
        self._next_nack = 0.0

    async def responses(self) -> AsyncIterator[DiscoveryResponse]:
        """Each needs an `ack` or a `nack`. Raises AioRpcError if the stream breaks."""
        await self._send()
        while isinstance(wire := await self._call.read(), bytes):
            if (response := DiscoveryResponse.FromString(wire)).type_url in (TYPE_URL, ""):
                yield response

    async def ack(self, response: DiscoveryResponse) -> None:
        self._version = response.version_info
        await self._send(response.nonce)

    async def nack(self, response: DiscoveryResponse, problem: str) -> None:
        await asyncio.sleep(max(0, self._next_nack - time.monotonic()))
        self._next_nack = time.monotonic() + _NACK_INTERVAL
        await self._send(response.nonce, DiscoveryRequest.Status(code=INVALID_ARGUMENT, message=problem))

    async def _send(self, nonce: str = "", error: DiscoveryRequest.Status | None = None) -> None:
        request = DiscoveryRequest(
            version_info=self._version,
            node=self._node,
            type_url=TYPE_URL,
            response_nonce=nonce,
            error_detail=error,
        )
        with suppress(asyncio.InvalidStateError):  # The call has ended, and the next read says why.
            await self._call.write(request.SerializeToString())


@asynccontextmanager
async def open_stream(settings: XdsSettings) -> AsyncIterator[Stream]:
    """Raises ConfigError for a faulty TLS file."""
    options: list[tuple[str, int | str]] = [
        *_CHANNEL_OPTIONS,
        ("grpc.max_receive_message_length", settings.max_message_bytes),
    ]
    if tls := settings.tls:
        if tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        credentials = grpc.ssl_channel_credentials(*read_credentials(tls))
        channel = grpc.aio.secure_channel(settings.address, credentials, options)
    else:
        channel = grpc.aio.insecure_channel(settings.address, options)
    async with channel:
        yield Stream(settings, channel)
