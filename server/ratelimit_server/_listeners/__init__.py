"""From bytes on a socket to calls, and back. `fast` and `http` are imported only where they are used."""

from ratelimit_server._listeners.connections import raise_descriptor_limit
from ratelimit_server._listeners.grpc import GrpcListener
from ratelimit_server._listeners.health import Health
from ratelimit_server._listeners.sockets import is_local, reserved

__all__ = ["GrpcListener", "Health", "is_local", "raise_descriptor_limit", "reserved"]
