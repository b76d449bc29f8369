"""A real Redis Cluster on loopback."""

import itertools
import random
import socket
from contextlib import ExitStack, contextmanager, suppress

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.polling import eventually
from tests.support.redis import RedisServer
from tests.support.rules import unique_name

_BUS_OFFSET = 10_000
_PRIMARIES = 3


def _port_with_a_free_bus():
    """Both ports lie below those that the system hands out, so no connection takes them meanwhile."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with suppress(OSError), socket.socket() as data, socket.socket() as bus:
            data.bind(("127.0.0.1", port))
            bus.bind(("127.0.0.1", port + _BUS_OFFSET))
            return port


def slot_of(key):
    """The slot of every counter of a limiter's `key`."""
    return key_slot(key.encode())


def _cluster(node, *arguments):
    return node.client.execute_command("CLUSTER", *arguments)


def _id(node):
    return _cluster(node, "MYID")


class Cluster:
    """Three primaries, and `spares` nodes without slots. `options` go to each RedisServer.

    No node is ever voted dead, so a busy machine causes no failover: a test orders its own.
    """

    def __init__(self, spares=0, **options):
        arguments = ("--cluster-enabled", "yes", "--cluster-node-timeout", "600000")
        self.nodes = [
            RedisServer(*arguments, port=_port_with_a_free_bus(), **options)
            for _ in range(_PRIMARIES + spares)
        ]
        self.primaries, self.spares = self.nodes[:_PRIMARIES], self.nodes[_PRIMARIES:]
        self.addresses = ",".join(node.address for node in self.primaries)
        self.url = f"redis+cluster://{self.addresses}"
        slots = REDIS_CLUSTER_HASH_SLOTS
        self._owners = [self.primaries[slot * _PRIMARIES // slots] for slot in range(slots)]

    def __enter__(self):
        with ExitStack() as stack:
            for epoch, node in enumerate(self.nodes, 1):
                stack.enter_context(node)
                _cluster(node, "SET-CONFIG-EPOCH", epoch)
            for node in self.primaries:
                _cluster(node, "ADDSLOTS", *(slot for slot, by in enumerate(self._owners) if by is node))
            for node, other in itertools.permutations(self.nodes, 2):
                _cluster(node, "MEET", "127.0.0.1", other.port)
            eventually(lambda: all(map(self._has_joined, self.nodes)), "the cluster to form", pause=0.05)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def _has_joined(self, node):
        peers = _cluster(node, "NODES")
        met = len(peers.splitlines()) == len(self.nodes) and b"handshake" not in peers
        return met and b"cluster_state:ok" in _cluster(node, "INFO")

    def owner(self, key):
        return self._owners[slot_of(key)]

    def key_on(self, node):
        """A new limiter key whose counters live on `node`."""
        return next(key for key in iter(unique_name, None) if self.owner(key) is node)

    def key_on_each_primary(self):
        return [self.key_on(node) for node in self.primaries]

    def keys(self, prefix):
        return sorted(key for node in self.primaries for key in node.keys(prefix))

    @contextmanager
    def migrating(self, key, target):
        """Move the slot of `key`. Yields `move(count)`, which sends counters ahead; the rest follow."""
        slot, source = slot_of(key), self.owner(key)

        def move(count=1000):
            if names := _cluster(source, "GETKEYSINSLOT", slot, count):
                source.client.migrate("127.0.0.1", target.port, names, 0, 20_000)

        _cluster(target, "SETSLOT", slot, "IMPORTING", _id(source))
        _cluster(source, "SETSLOT", slot, "MIGRATING", _id(target))
        try:
            yield move
        finally:
            move()
            for node in target, *(node for node in self.primaries if node is not target):
                _cluster(node, "SETSLOT", slot, "NODE", _id(target))
            self._owners[slot] = target

    def add_replica(self, primary):
        replica = self.spares.pop()
        _cluster(replica, "REPLICATE", _id(primary))
        replica.await_copy_of(primary)
        return replica

    def promote(self, replica, primary, *how):
        """Put `replica` in the place of `primary`. `how` is an option of CLUSTER FAILOVER."""
        _cluster(replica, "FAILOVER", *how)
        eventually(replica.is_primary, "the replica to take over")
        self.primaries[self.primaries.index(primary)] = replica
        self._owners = [replica if owner is primary else owner for owner in self._owners]
