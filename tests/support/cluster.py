"""A real Redis Cluster on loopback."""

import itertools
import random
import re
import socket
from contextlib import ExitStack, contextmanager, suppress

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.polling import eventually
from tests.support.redis import RedisServer
from tests.support.rules import unique_name

_BUS_OFFSET = 10_000
_PRIMARIES = 3


def port_with_a_free_bus():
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
    """Three primaries, the first `replicas` of them with a replica. `options` go to each RedisServer.

    A short node timeout speeds up the gossip while it forms. After that no node is ever voted dead, so
    a busy machine causes no failover: a test orders its own.
    """

    def __init__(self, replicas=0, **options):
        arguments = [
            *("--cluster-enabled", "yes", "--cluster-node-timeout", "1000"),
            *("--cluster-replica-no-failover", "yes"),
        ]
        self.nodes = [
            RedisServer(*arguments, port=port_with_a_free_bus(), **options)
            for _ in range(_PRIMARIES + replicas)
        ]
        self.primaries = self.nodes[:_PRIMARIES]
        self.replica_of = dict(zip(self.primaries, self.nodes[_PRIMARIES:], strict=False))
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
            for node, other in itertools.combinations(self.nodes, 2):
                _cluster(node, "MEET", "127.0.0.1", other.port)
            self._await_each_node(self._knows_all)
            for primary, replica in self.replica_of.items():
                _cluster(replica, "REPLICATE", _id(primary))
                replica.await_copy_of(primary)
            self._await_each_node(self._is_ready)
            for node in self.nodes:
                node.client.config_set("cluster-node-timeout", 600_000)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def _await_each_node(self, condition):
        eventually(lambda: all(map(condition, self.nodes)), "the cluster to form", pause=0.05)

    def _knows_all(self, node):
        peers = _cluster(node, "NODES")
        return peers.count(b" connected") == len(self.nodes) and not re.search(rb"handshake|\bfail", peers)

    def _is_ready(self, node):
        knows_roles = _cluster(node, "NODES").count(b"slave") == len(self.replica_of)
        return knows_roles and self._knows_all(node) and b"cluster_state:ok" in _cluster(node, "INFO")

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

    def fail_over(self, primary, *how):
        """Put its replica in the place of `primary`. `how` is an option of CLUSTER FAILOVER."""
        replica = self.replica_of.pop(primary)
        _cluster(replica, "FAILOVER", *how)
        eventually(replica.is_primary, "the replica to take over")
        self.primaries[self.primaries.index(primary)] = replica
        self._owners = [replica if owner is primary else owner for owner in self._owners]
