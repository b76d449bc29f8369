"""What gRPC's reflection answers, on any listener."""

from typing import Final

from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from ratelimit_server._services import SERVICES

REFLECTION: Final = reflection.aio.ReflectionServicer(
    [*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
)
