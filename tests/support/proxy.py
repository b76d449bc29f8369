"""A TCP proxy in front of one Redis, which can hold traffic back or lose a reply."""

import asyncio
from contextlib import suppress

from tests.support.loop import LoopThread


class Proxy:
    """New connections go to `target`, a RedisServer, as they would to a name that can be moved."""

    def __init__(self, target):
        self.target = target
        self.requests = 0
        """How often a client has spoken after a reply, or first: its round trips."""
        self._loss = None
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._relays = set()

    def __enter__(self):
        self._loop = LoopThread()
        self._listener = self._loop.call(asyncio.start_server, self._relay, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    def __exit__(self, *_):
        self._loop.call(self._close)
        self._loop.close()

    def go_silent(self):
        """Accept connections, and hold whatever clients send until `resume`."""
        self._loop.call(self._flowing.clear)

    def resume(self):
        self._loop.call(self._flowing.set)

    def lose_next_reply(self, *, hang_up):
        """Redis runs the next command, but its client hears nothing, or only the connection closing."""
        self._loss = "hang up" if hang_up else "silence"

    async def _close(self):
        self._listener.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, from_client, to_client):
        self._relays.add(asyncio.current_task())
        answered = True

        async def forward_requests():
            nonlocal answered
            while data := await from_client.read(1 << 20):
                self.requests += answered
                answered = False
                await self._flowing.wait()
                to_redis.write(data)

        async def forward_replies():
            nonlocal answered
            while data := await from_redis.read(1 << 20):
                answered = True
                loss, self._loss = self._loss, None
                if loss == "hang up":
                    return
                if loss is None:
                    to_client.write(data)

        with suppress(OSError, asyncio.CancelledError):
            from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self.target.port)
            directions = [asyncio.create_task(forward()) for forward in (forward_requests, forward_replies)]
            try:
                await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for direction in directions:
                    direction.cancel()
                await asyncio.gather(*directions, return_exceptions=True)
                to_redis.close()
        to_client.close()
