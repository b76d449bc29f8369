"""All that a server's client can do, in this process."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal

from ratelimit._base import BadValueError, ManualClock
from ratelimit._engine import StoreEngine
from ratelimit._limiters.client import ClientMethods, RateLimitClient
from ratelimit._stores import ErrorHandler, Store, backend_of


class Embedded(ClientMethods):
    _engine: StoreEngine

    def __init__(
        self,
        config: str | PathLike[str] | Mapping[str, Any],
        *,
        store: str | Store | None = None,
        snapshot: str | PathLike[str] | Literal[False] | None = None,
        clock: ManualClock | None = None,
        on_error: ErrorHandler | None = None,
    ) -> None:
        """`config` is a server's file, or a mapping with the same keys. A mistake in it raises ConfigError.

        `store` is "memory", a URL or a store, in place of the one that `config` names. When the store
        fails, `on_error` gets the error and each limiter's own `fail` answers.

        `snapshot` is a file that keeps the memory store across restarts, or False for none, in place of the
        one that `config` names. A file that is damaged or in use raises StoreError, and a failed write goes
        to `on_error`.
        """
        from ratelimit._config import read_engine_settings  # It loads PyYAML.

        if not isinstance(config, str | PathLike | Mapping):
            raise BadValueError(f"config must be a file's path or a mapping, not a {type(config).__name__}")
        if not isinstance(store, str | Store | None):
            raise BadValueError(f"store must be 'memory', a URL or a store, not a {type(store).__name__}")
        if isinstance(store, Store) and (clock, on_error) != (None, None):
            raise BadValueError("a store that you made has its own clock and on_error; give them to it")
        if not (snapshot is False or isinstance(snapshot, str | PathLike | None)):
            raise BadValueError(f"snapshot must be a file's path or False, not a {type(snapshot).__name__}")
        settings = read_engine_settings(config, "memory" if isinstance(store, Store) else store, snapshot)
        if isinstance(store, Store) and settings.snapshot:
            raise BadValueError("a store that you made has no snapshot; drop `store`, or pass snapshot=False")
        self._owns_store = not isinstance(store, Store)
        self._store = store if isinstance(store, Store) else settings.open_store(clock, on_error)
        if settings.snapshot:
            from ratelimit._stores.memory.snapshot import save_on_termination

            save_on_termination()
        for limit in settings.limiters.values():
            backend_of(self._store).check(limit, self._runtime)
        self._engine = StoreEngine(self._store, settings.limiters, top_keys=settings.top_keys)

    async def _close(self) -> None:
        if self._engine.history:
            await self._engine.history.share(self._runtime)
        if self._owns_store:
            await backend_of(self._store).close(self._runtime)


class EmbeddedClient(Embedded, RateLimitClient):
    """`ratelimit_client.Client` with no server. Safe to share between threads and across a fork.

    On a shared store it shares counts, overrides, blocks and reservations with servers and other processes.
    """
