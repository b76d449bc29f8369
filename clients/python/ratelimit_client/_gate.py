"""Puts a server's limiter behind the library's shells."""

from collections.abc import Hashable, Sequence
from typing import Any

from ratelimit import StoreError
from ratelimit._algorithms.step import MAX_USED, Mode
from ratelimit._charges import check_group_size
from ratelimit._gate import Gate
from ratelimit._keys import MAX_KEY_BYTES, WHOLE, check_key, check_n
from ratelimit._policy import Reporter, blind_verdict
from ratelimit._result import Verdict, never
from ratelimit._runtime import Runtime
from ratelimit._wire import read_result
from ratelimit.v1 import (
    keyed_limiter_service_pb2,
    keyed_result_limiter_service_pb2,
    limiter_service_pb2,
    multi_service_pb2,
    result_limiter_service_pb2,
)
from ratelimit_client._connection import Connection, Rpc

# Indexed by mode: a look is a Check, and a take a Take.
_SINGLE = Rpc.all_of(result_limiter_service_pb2, "Check", "Take")
_KEYED = Rpc.all_of(keyed_result_limiter_service_pb2, "Check", "Take")
_MULTI = Rpc.all_of(multi_service_pb2, "Check", "Take")
(_RESET,) = Rpc.all_of(limiter_service_pb2, "Reset")
_KEYED_RESET, _RESET_ALL = Rpc.all_of(keyed_limiter_service_pb2, "Reset", "ResetAll")


class RemoteGate(Gate):
    """One or more of a server's limiters, all or nothing."""

    def __init__(self, connection: Connection, names: Sequence[str], fail: str, report: Reporter) -> None:
        check_group_size(len(names))
        for name in names:
            if not (isinstance(name, str) and 0 < len(name) <= MAX_KEY_BYTES and name.isprintable()):
                raise ValueError(
                    f"ratelimit: a limiter's name must be 1 to {MAX_KEY_BYTES} printable characters"
                )
        self.names = names
        self._connection = connection
        self._fail = fail
        self._report = report

    async def charge(self, runtime: Runtime, costs: Sequence[tuple[str, int]], mode: Mode) -> list[Verdict]:
        charges: list[dict[str, Any]] = [
            {"limiter": name, "n": max(0, min(check_n(n), MAX_USED))}
            | ({} if check_key(key) is WHOLE else {"key": key})
            for name, (key, n) in zip(self.names, costs, strict=True)
        ]
        try:
            if len(charges) > 1:
                reply = await self._connection.call(runtime, _MULTI[mode], charges=charges)
                return [read_result(result) for result in reply.results]
            rpc = (_KEYED if "key" in charges[0] else _SINGLE)[mode]
            return [read_result((await self._connection.call(runtime, rpc, **charges[0])).result)]
        except StoreError as error:
            self._report(error)
            return [blind_verdict(self._fail, 0, error) if charge["n"] else never(0) for charge in charges]

    async def reset(self, runtime: Runtime, key: str | None) -> None:
        for name in self.names:
            if key is None or key is WHOLE:
                await self._connection.call(runtime, _RESET_ALL if key is None else _RESET, limiter=name)
            else:
                await self._connection.call(runtime, _KEYED_RESET, limiter=name, key=key)

    def place(self, keys: Sequence[str]) -> Hashable:
        return self._connection.target, frozenset(zip(self.names, keys, strict=True))
