"""Gets commands to the right Redis process and replies back. It knows nothing of limits."""

from ratelimit.redis._transport.client_link import Client, GivenClient
from ratelimit.redis._transport.compat import error_code
from ratelimit.redis._transport.errors import error_for
from ratelimit.redis._transport.link import Command, SocketLink
from ratelimit.redis._transport.node import Node
from ratelimit.redis._transport.router import Router
from ratelimit.redis._transport.scripts import register, with_source
from ratelimit.redis._transport.slots import escaped, hash_tag, slot_of
from ratelimit.redis._transport.topology import Cluster, Sentinel, Standalone, Topology
from ratelimit.redis._transport.url import parse_location

__all__ = [
    "Client", "Cluster", "Command", "GivenClient", "Node", "Router", "Sentinel", "SocketLink", "Standalone",
    "Topology", "error_code", "error_for", "escaped", "hash_tag", "parse_location", "register", "slot_of",
    "with_source",
]  # fmt: skip
