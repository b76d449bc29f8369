"""The library's engine, over gRPC."""

from ratelimit_client._remote.admin import Admin, Inspection, Override
from ratelimit_client._remote.engine import RemoteGate, wire_duration
from ratelimit_client._remote.limiters import (
    AsyncRemoteKeyedLimiter,
    AsyncRemoteLimiter,
    RemoteKeyedLimiter,
    RemoteLimiter,
)
from ratelimit_client._remote.reservation import AsyncReservation, Reservation, indexed_costs

__all__ = [
    "Admin", "AsyncRemoteKeyedLimiter", "AsyncRemoteLimiter", "AsyncReservation", "Inspection", "Override",
    "RemoteGate", "RemoteKeyedLimiter", "RemoteLimiter", "Reservation", "indexed_costs", "wire_duration",
]  # fmt: skip
