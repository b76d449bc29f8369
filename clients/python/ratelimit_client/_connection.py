"""Unary calls to one server, each with a deadline, from threads or from asyncio."""

from types import ModuleType
from typing import Any, Final, NamedTuple

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ratelimit._local import PerLoop, PerProcess
from ratelimit._runtime import Runtime
from ratelimit._wire import CAUSE_TRAILER
from ratelimit_client._errors import error_for

_OPTIONS: Final = [
    # gRPC would back off for up to two minutes, in which a client that fails open limits nothing.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 800),
    # In spite of its name, this bounds one attempt to connect.
    ("grpc.min_reconnect_backoff_ms", 3_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Notices a server that vanished without closing its sockets.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    # The process-wide pool would hand a forked child its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
]


class Rpc(NamedTuple):
    path: str
    request: type[Message]
    response: type[Message]

    @classmethod
    def all_of(cls, stubs: ModuleType, *names: str) -> list["Rpc"]:
        """The named methods of the one service in a generated module."""
        (service,) = stubs.DESCRIPTOR.services_by_name.values()
        return [
            cls(
                f"/{service.full_name}/{name}", *map(GetMessageClass, (method.input_type, method.output_type))
            )
            for name in names
            for method in [service.methods_by_name[name]]
        ]


class _Channel:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self._methods: dict[str, Any] = {}

    def method(self, rpc: Rpc) -> Any:
        if (method := self._methods.get(rpc.path)) is None:
            codec = rpc.request.SerializeToString, rpc.response.FromString
            method = self._methods[rpc.path] = self.channel.unary_unary(rpc.path, *codec)
        return method


class Connection:
    """Opens its channel on first use: in each process, and for asyncio on each event loop."""

    def __init__(self, target: str, timeout: float, token: str | None) -> None:
        self.target = target
        self._timeout = timeout
        self._metadata = None if token is None else (("authorization", f"Bearer {token}"),)
        self._blocking = PerProcess(lambda: _Channel(grpc.insecure_channel(target, _OPTIONS)))
        self._async = PerLoop(lambda: _Channel(grpc.aio.insecure_channel(target, _OPTIONS)))

    async def call(self, runtime: Runtime, rpc: Rpc, **fields: object) -> Any:
        """Raises a StoreError for a failure, and another RateLimitError for a mistake."""
        method = (self._blocking if runtime.blocking else self._async).get().method(rpc)
        try:
            reply = method(rpc.request(**fields), timeout=self._timeout, metadata=self._metadata)
            return reply if runtime.blocking else await reply
        except grpc.RpcError as error:
            trailers: Any = error.trailing_metadata() or ()
            cause = next((value for name, value in trailers if name == CAUSE_TRAILER), None)
            raise error_for(self.target, error.code(), error.details() or "", cause) from None

    async def close(self, runtime: Runtime) -> None:
        if runtime.blocking:
            if opened := self._blocking.pop():
                opened.channel.close()
        elif opened := self._async.pop():
            await opened.channel.close()
