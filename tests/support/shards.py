"""Sharded Redis behind one address: a Cluster node that holds every slot, and Envoy's Redis proxy."""

import json
from contextlib import contextmanager

from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from tests.support.cluster import port_with_a_free_bus
from tests.support.envoy import Envoy
from tests.support.network import free_port
from tests.support.polling import eventually
from tests.support.redis import RedisServer


@contextmanager
def node_with_every_slot():
    with RedisServer("--cluster-enabled", "yes", port=port_with_a_free_bus()) as node:
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(REDIS_CLUSTER_HASH_SLOTS))
        eventually(lambda: b"state:ok" in node.client.execute_command("CLUSTER", "INFO"), "the node to serve")
        yield node


def _address(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


class RedisProxy(Envoy):
    """A real Envoy that spreads keys over `shards`."""

    def __init__(self, shards, directory, hash_tags=True):
        self.shards = shards
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._config, self._log = directory / "envoy.json", directory / "envoy.log"
        proxy = {
            "@type": "type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProxy",
            "stat_prefix": "redis",
            "settings": {"op_timeout": "20s", "enable_hashtagging": hash_tags},
            "prefix_routes": {"catch_all_route": {"cluster": "shards"}},
        }
        chain = {"filters": [{"name": "envoy.filters.network.redis_proxy", "typed_config": proxy}]}
        endpoints = [{"endpoint": {"address": _address(shard.port)}} for shard in shards]
        cluster = {
            "name": "shards",
            "lb_policy": "MAGLEV",
            "load_assignment": {"cluster_name": "shards", "endpoints": [{"lb_endpoints": endpoints}]},
        }
        listener = {"address": _address(self.port), "filter_chains": [chain]}
        self._config.write_text(
            json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}})
        )
