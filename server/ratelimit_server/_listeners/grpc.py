"""The transport `grpcio`: grpc.aio, with standard health checking and reflection."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, Final

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2_grpc

from ratelimit_server._calls import MAX_MESSAGE_BYTES, MAX_STREAMS, MAX_WAITING, CallError, Dispatcher, Method
from ratelimit_server._config import Caller, Certificates, Settings, StartError, certificates_of
from ratelimit_server._listeners.connections import CONNECTIONS, GREETING_TIMEOUT
from ratelimit_server._listeners.health import Health
from ratelimit_server._listeners.reflection import REFLECTION
from ratelimit_server._listeners.sockets import check_free, is_local, with_port
from ratelimit_server._services import METHODS, SERVICES

MAX_PENDING: Final = 4 * MAX_WAITING
"""Calls that gRPC has read and not yet handed over. This only protects memory."""
SCARCE_IDLE_TIMEOUT: Final = 2.0
_AMPLE_DESCRIPTORS: Final = 8192


def _claim_descriptors(settings: Settings) -> list[tuple[str, int]]:
    """gRPC cannot be asked to shed a connection. So its share is fixed, and in a small one none may idle."""
    connections = CONNECTIONS.get()
    share = connections.descriptors if len(settings.addresses) == 1 else connections.descriptors * 3 // 4
    connections.descriptors -= share
    scarce = share < _AMPLE_DESCRIPTORS
    options = [
        ("grpc.max_allowed_incoming_connections", share),
        (
            "grpc.server_handshake_timeout_ms",
            round(1000 * (SCARCE_IDLE_TIMEOUT if scarce else GREETING_TIMEOUT)),
        ),
    ]
    return (
        [*options, ("grpc.max_connection_idle_ms", round(1000 * SCARCE_IDLE_TIMEOUT))] if scarce else options
    )


def _options(settings: Settings) -> list[tuple[str, int]]:
    return [
        # By default any second server would share the port, and silently split the counts.
        ("grpc.so_reuseport", int(settings.shares_ports)),
        # A connection stays with one process, so only a new one can reach a new worker or replica.
        ("grpc.max_connection_age_ms", round(settings.max_connection_age * 1000)),
        (
            "grpc.max_connection_age_grace_ms",
            round((settings.store_timeout + settings.connection_age_grace) * 1000),
        ),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        # A client queues any further calls itself.
        ("grpc.max_concurrent_streams", MAX_STREAMS),
        # gRPC ends a call with an error if its own queue is long, if the call has waited there for 30 s, or
        # if cancelled calls pile up on its connection. The caller would take each of those for an outage.
        ("grpc.server.max_pending_requests", MAX_PENDING),
        ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING),
        ("grpc.server_max_unrequested_time_in_server", 86_400),
        ("grpc.http.overload_protection", 0),
        # By default a client that pings more than once in five minutes is dropped.
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        ("grpc.keepalive_permit_without_calls", 1),
    ]


def _credentials(certificates: Certificates) -> grpc.ServerCredentials:
    def current() -> grpc.ServerCertificateConfiguration:
        cert, key, client_ca = certificates.pems
        return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)

    def before_handshake() -> Any:
        return current() if certificates.refresh() else None

    mutual = certificates.pems.client_ca is not None
    return grpc.dynamic_ssl_server_credentials(current(), before_handshake, mutual)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a caller leaves just as its reply is sent, which is nobody's fault."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


class GrpcListener:
    def __init__(self, dispatcher: Dispatcher, settings: Settings, states: Health) -> None:
        self._dispatcher = dispatcher
        self._shares_port = settings.shares_ports
        self._certificates = certificates_of(settings)
        self._mutual_tls = settings.tls_client_ca is not None
        self._on_loopback = is_local(settings.listen)
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._server = grpc.aio.server(options=_options(settings) + _claim_descriptors(settings))
        for service in SERVICES:
            handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
                method.name: grpc.unary_unary_rpc_method_handler(self._handler(method))
                for method in METHODS.values()
                if method.service == service
            }
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(states.servicer, self._server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(REFLECTION, self._server)  # type: ignore[no-untyped-call]

    def _identify(self, context: Any) -> Caller:
        authorization = certificate = None
        if self._dispatcher.settings.tokens:
            metadata = context.invocation_metadata()
            authorization = next((text for name, text in metadata if name == "authorization"), None)
        if self._mutual_tls:
            names = context.auth_context().get("x509_subject_alternative_name", ())
            certificate = [name.decode(errors="replace") for name in names]
        return Caller(authorization, self._on_loopback, certificate)

    def _handler(self, method: Method) -> Callable[[bytes, Any], Awaitable[bytes]]:
        dispatcher, identify = self._dispatcher, self._identify

        async def handle(payload: bytes, context: Any) -> bytes:
            headers = dict(context.invocation_metadata()) if dispatcher.tracing else {}
            timeout = math.inf if (left := context.time_remaining()) is None else left
            reply = await dispatcher.serve(method, identify, context, payload, headers, timeout)
            if not isinstance(reply, CallError):
                return reply.SerializeToString()
            # `abort` would raise an exception that ties each refused call into a reference cycle.
            context.set_code(reply.code)
            context.set_details(str(reply))
            context.set_trailing_metadata(reply.trailers)
            return b""

        return handle

    async def start(self, address: str) -> str:
        """Listen, and return the address with its real port."""
        if not self._shares_port:
            check_free(address)
        try:
            if self._certificates:
                port = self._server.add_secure_port(address, _credentials(self._certificates))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise StartError(f"cannot listen on {address}") from None
        await self._server.start()
        return with_port(address, port)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
