"""Calls that reach each worker of a server."""

import grpc

from tests.support.internals import METHODS
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import connections_of, workers_of

TAKE = METHODS["/ratelimit.v1.KeyedResultLimiterService/Take"]


def connect(address):
    """A connection of its own, on which a failed call raises."""
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])


def take(channel):
    request = TAKE.request(limiter="api", key="k").SerializeToString()
    return TAKE.response.FromString(channel.unary_unary(TAKE.path)(request, timeout=PATIENCE)).result


def reach_every_worker(server):
    """Open connections until each worker holds one, and return them."""
    channels = []

    def reached():
        channels.append(connect(server.address))
        grpc.channel_ready_future(channels[-1]).result(PATIENCE)
        return all(connections_of(pid, server.address) for pid in workers_of(server))

    eventually(reached, "a connection to every worker")
    return channels
