"""One Redis process behind a circuit breaker."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from redis.exceptions import AskError

from ratelimit._runtime import Breaker, PerProcess, Runtime
from ratelimit.redis._transport.link import LINK_ERRORS, Command, Link


class Node:
    def __init__(
        self,
        link: Link,
        probe_for: Callable[["Node"], Command],
        look_around: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`look_around` runs before each probe, in case another node has taken over from this one."""
        self.link = link
        self._probe_for = probe_for
        self.breaker = PerProcess(lambda: Breaker(link.background, link.timeout, self._probe))
        self._look_around = look_around

    async def exchange(self, runtime: Runtime, commands: Sequence[Command]) -> list[Any]:
        """Return a reply, an error reply or a StoreError for each command."""
        breaker = self.breaker.get()
        if turns := runtime.blocking and self.link.turns.get():
            turns.acquire()
        try:
            if not breaker.is_open or (error := await breaker.refusal(runtime)) is None:
                return await self.link.exchange(runtime, commands)
        except LINK_ERRORS as cause:
            error = self.link.failure(cause)
            breaker.trip(type(error)(*error.args), grace=self.link.timeout / 5)
        finally:
            if turns:
                turns.release()
        return [error] * len(commands)

    async def is_healthy(self, runtime: Runtime) -> bool:
        (reply,) = await self.exchange(runtime, [self._probe_for(self)])
        # The probe's slot may be on the move.
        return not isinstance(reply, Exception) or isinstance(reply, AskError)

    async def _probe(self) -> None:
        """Any reply passes, an error too: a Redis that answers quickly needs no breaker."""
        if self._look_around:
            await self._look_around()
        self.link.retire_connections()  # The other connections are probably dead too.
        try:
            await self.link.exchange(self.link.background, [self._probe_for(self)])
        except LINK_ERRORS as cause:  # An outage can turn into a refusal, and back.
            raise self.link.failure(cause) from cause

    async def close(self, runtime: Runtime) -> None:
        if breaker := self.breaker.pop():
            breaker.give_up()
        await self.link.disconnect(runtime)
