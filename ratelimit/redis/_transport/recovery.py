"""Says in the log when Redis is back."""

import logging

from ratelimit._runtime import Runtime
from ratelimit.redis._transport.node import Node
from ratelimit.redis._transport.topology import Topology

_log = logging.getLogger("ratelimit")


class Recovery:
    """An outage ends when its node answers a call, or another does that has taken over its keys."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.outages: dict[Node | None, int] = {}
        """A slot of each node that could not be reached. None stands for a time when no node was known."""

    async def note_answer(self, runtime: Runtime, node: Node) -> None:
        if node.breaker.get().is_open:  # This reply was under way when another failed.
            return
        ended = [
            self.outages.pop(lost, None)
            for lost, slot in self.outages.copy().items()
            if lost in (None, node) or await self._topology.node_for(runtime, slot) is node
        ]
        if any(slot is not None for slot in ended):  # Of several threads, only one has popped it.
            _log.info("Redis is back, at %s", node.link.name)
