"""What gRPC's health checks answer, on any listener."""

from typing import Any, Final

from grpc import StatusCode
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ratelimit_server._calls import CallError, decoded
from ratelimit_server._services import SERVICES

_ENVOY_NAME: Final = "ratelimit"
"""The name that probes of envoyproxy/ratelimit ask for. Only it can depend on the store or on the rules."""


class Health:
    def __init__(self) -> None:
        self.servicer = health.aio.HealthServicer()
        self.statuses: dict[str, Any] = {}

    @property
    def is_ready(self) -> bool:
        return self.statuses.get(_ENVOY_NAME) == HealthCheckResponse.SERVING

    def check(self, request: bytes) -> HealthCheckResponse:
        """Answer a health check for a listener that cannot use the servicer."""
        if (status := self.statuses.get(decoded(HealthCheckRequest, request).service)) is None:
            raise CallError(StatusCode.NOT_FOUND, "no service has that name")
        return HealthCheckResponse(status=status)

    async def report(self, *, serving: bool, ready: bool) -> None:
        for name, good in {**dict.fromkeys(("", *SERVICES), serving), _ENVOY_NAME: ready}.items():
            status = HealthCheckResponse.SERVING if good else HealthCheckResponse.NOT_SERVING
            if self.statuses.get(name) != status:
                self.statuses[name] = status
                await self.servicer.set(name, status)
