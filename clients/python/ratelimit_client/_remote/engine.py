"""Puts a server's limiter behind the library's shells."""

import copy
import threading
from collections.abc import Awaitable, Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any

from ratelimit import RateLimitError, StoreError, WaitTimeoutError
from ratelimit._base import BadValueError, Duration, microseconds, positive_microseconds
from ratelimit._core import (
    LOOK,
    MAX_KEY_BYTES,
    MAX_USED,
    SHARED_KEY,
    TAKE,
    Mode,
    Result,
    Verdict,
    check_group_size,
    check_key,
    check_n,
    never,
    result_of,
)
from ratelimit._engine import Gate, R
from ratelimit._runtime import Runtime
from ratelimit._stores import Reporter, blind_verdict
from ratelimit._wire import MAX_REQUEST_ID_BYTES, read_result
from ratelimit.v1 import keyed_limiter_service_pb2, limiter_service_pb2, multi_service_pb2
from ratelimit_client._transport import Answer, Coalescer, Connection, Item, Rpc

_MULTI = Rpc.all_of(multi_service_pb2, "Check", "Take")  # Indexed by mode.
_RESET, _BLOCK = Rpc.all_of(limiter_service_pb2, "Reset", "Block")
_KEYED_RESET, _RESET_ALL, _KEYED_BLOCK = Rpc.all_of(keyed_limiter_service_pb2, "Reset", "ResetAll", "Block")


def key_field(key: str) -> dict[str, str]:
    return {} if check_key(key) is SHARED_KEY else {"key": key}


def wire_duration(duration: Duration, what: str) -> timedelta:
    """The server refuses what is too long for it. This only keeps it within what the wire can hold."""
    return timedelta(microseconds=min(positive_microseconds(duration, what), 2**57))


def _check_line(text: str, what: str, most: int = MAX_KEY_BYTES) -> None:
    """Counted in bytes, so that a full batch of the longest items still fits in one message."""
    if not (isinstance(text, str) and text.isprintable() and 0 < len(text.encode()) <= most):
        raise BadValueError(f"a {what} must be one line of text, of 1 to {most} bytes")


def _charge(name: str, key: str, n: int) -> dict[str, Any]:
    charge = {"limiter": name, **key_field(key)}
    return charge if type(n) is int and n == 1 else charge | {"n": max(0, min(check_n(n), MAX_USED))}


class RemoteGate(Gate):
    """One or more of a server's limiters, all or nothing."""

    def __init__(
        self, connection: Connection, coalescer: Coalescer, names: Sequence[str], fail: str, report: Reporter
    ) -> None:
        check_group_size(len(names))
        for name in names:
            _check_line(name, "limiter's name")
        self.names = names
        self._connection = connection
        self._coalescer = coalescer
        self._fail = fail
        self._report = report
        self._terms: tuple[dict[str, str], dict[str, str]] = {}, {}
        """Further fields of a request, indexed by mode."""

    def asking(self, tier: str | None, request_id: str | None = None) -> "RemoteGate":
        """The same limiters, for one call."""
        if tier is None and request_id is None:
            return self
        looking, taking = {}, {}
        if tier is not None:
            _check_line(tier, "tier")
            looking["tier"] = taking["tier"] = tier
        if request_id is not None:
            _check_line(request_id, "request_id", MAX_REQUEST_ID_BYTES)
            taking["request_id"] = request_id
        gate = copy.copy(self)
        gate._terms = looking, taking
        return gate

    @property
    def repeatable(self) -> bool:
        return "request_id" in self._terms[TAKE]

    async def charge(self, runtime: Runtime, costs: Sequence[tuple[str, int]], mode: Mode) -> list[Verdict]:
        if len(costs) == 1:
            return [(await self.decide(runtime, *costs[0], mode))._verdict]
        return (await self.ask(runtime, _MULTI[mode], costs, mode))[0]

    async def decide(self, runtime: Runtime, key: str, n: int, mode: Mode) -> Result:
        if len(self.names) > 1:
            return await super().decide(runtime, key, n, mode)
        item, coalescer = self.item(key, n, mode), self._coalescer
        answer = (
            coalescer.threads.get().ask(item) if runtime.blocking else await coalescer.tasks.get().ask(item)
        )
        if isinstance(result := self.result_of(item, answer), RateLimitError):
            raise result
        return result

    def item(self, key: str, n: int, mode: Mode) -> Item:
        item = _charge(self.names[0], key, n) | self._terms[mode]
        if mode is LOOK:
            item["check"] = True
        return item

    def result_of(self, item: Item, answer: Answer) -> Result | RateLimitError:
        """A failure gets the client's policy, and a mistake stays one."""
        if isinstance(answer, tuple):
            return result_of(answer)
        return result_of(self._fall_back([item], answer)[0]) if isinstance(answer, StoreError) else answer

    async def ask(
        self, runtime: Runtime, rpc: Rpc, costs: Sequence[tuple[str, int]], mode: Mode, **fields: object
    ) -> tuple[list[Verdict], Any]:
        """Send a group. The reply is None if the client's policy answered."""
        charges = [_charge(name, key, n) for name, (key, n) in zip(self.names, costs, strict=True)]
        try:
            reply = await self._connection.call(runtime, rpc, charges=charges, **self._terms[mode], **fields)
        except StoreError as error:
            return self._fall_back(charges, error), None
        return [read_result(result) for result in reply.results], reply

    async def tell(self, runtime: Runtime, rpc: Rpc, **fields: object) -> Any:
        """A call whose failure is only reported. The reply is then None."""
        try:
            return await self._connection.call(runtime, rpc, **fields)
        except StoreError as error:
            return self._report(error)

    def _fall_back(self, charges: Sequence[dict[str, Any]], error: StoreError) -> list[Verdict]:
        self._report(error)
        return [blind_verdict(self._fail, 0, error) if charge.get("n", 1) else never(0) for charge in charges]

    async def reset(self, runtime: Runtime, key: str | None) -> None:
        for name in self.names:
            if key is None or key is SHARED_KEY:
                await self._connection.call(runtime, _RESET_ALL if key is None else _RESET, limiter=name)
            else:
                await self._connection.call(runtime, _KEYED_RESET, limiter=name, key=key)

    async def block(self, runtime: Runtime, key: str, seconds: Duration) -> None:
        named = key_field(key)
        if microseconds(seconds, "a block") == 0:  # As from `Retry-After: 0`.
            return
        duration = wire_duration(seconds, "a block")
        for name in self.names:
            await self._connection.call(
                runtime, _KEYED_BLOCK if named else _BLOCK, limiter=name, duration=duration, **named
            )

    def place(self, keys: Sequence[str]) -> Hashable:
        return (
            self._connection.target,
            self._terms[TAKE].get("tier"),
            frozenset(zip(self.names, keys, strict=True)),
        )

    async def wait_for(
        self,
        runtime: Runtime,
        ask: Callable[[Mode], Awaitable[R]],
        costs: Sequence[tuple[str, int]],
        timeout: Duration | None,
        cancel: threading.Event | None,
    ) -> R:
        try:
            return await super().wait_for(runtime, ask, costs, timeout, cancel)
        except WaitTimeoutError:
            # A repeat needs no room, but may have timed out in the line without having asked.
            if self.repeatable and (answer := await ask(TAKE)):
                return answer
            raise
