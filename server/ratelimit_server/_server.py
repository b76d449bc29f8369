"""One server: its listeners, over one dispatcher and one store."""

import asyncio
from typing import Final

from ratelimit._memory import MemoryStore
from ratelimit._store import Store
from ratelimit_server._config import Settings
from ratelimit_server._dispatcher import Dispatcher
from ratelimit_server._grpc_listener import GrpcListener

STOP_GRACE: Final = 5.0
_SWEEP_INTERVAL: Final = 0.05


class Server:
    address: str

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._dispatcher = Dispatcher(settings, store)

    async def start(self) -> None:
        self._grpc = GrpcListener(self._dispatcher, self._settings)
        self.address = await self._grpc.start(self._settings.listen)
        self._sweeper = asyncio.create_task(self._sweep())

    def apply(self, settings: Settings) -> None:
        """Serve other limiters from the next call on. Usage is the store's, so it stays."""
        self._dispatcher.apply(settings)

    async def stop(self) -> None:
        await self._grpc.stop(STOP_GRACE)
        self._sweeper.cancel()

    async def _sweep(self) -> None:
        while isinstance(self._store, MemoryStore):
            await asyncio.sleep(_SWEEP_INTERVAL)
            self._store._sweep()
