"""How callers reach a database: off the event loop, and behind a circuit breaker."""

from collections.abc import Callable
from typing import Any, TypeVar

from ratelimit._base import StoreError
from ratelimit._runtime import BLOCKING, Breaker, PerProcess, Runtime
from ratelimit._stores.sql.database import Database

T = TypeVar("T")


class Access:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.breaker = PerProcess(lambda: Breaker(BLOCKING, database.timeout, self._probe))

    async def call(self, runtime: Runtime, work: Callable[..., T], *arguments: Any) -> T:
        """`work` uses the database, and may block."""
        breaker = self.breaker.get()
        if breaker.is_open and (refusal := await breaker.refusal(runtime)):
            raise refusal
        try:
            return await runtime.offload(work, *arguments)
        except StoreError as error:
            breaker.trip(type(error)(*error.args), grace=min(self.database.timeout, 0.25) / 5)
            raise

    async def _probe(self) -> None:
        self.database.transact((), lambda _: None)
