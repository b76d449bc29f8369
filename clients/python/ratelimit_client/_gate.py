"""Puts a server's limiter behind the library's shells."""

from collections.abc import Hashable
from typing import Any

from ratelimit import Result, StoreError
from ratelimit._algorithms.step import MAX_USED, TAKE, Mode
from ratelimit._gate import Gate
from ratelimit._keys import WHOLE, check_key, check_n
from ratelimit._policy import Reporter, blind_verdict
from ratelimit._result import never, result_of
from ratelimit._runtime import Runtime
from ratelimit._wire import read_result
from ratelimit.v1 import (
    keyed_limiter_service_pb2,
    keyed_result_limiter_service_pb2,
    limiter_service_pb2,
    result_limiter_service_pb2,
)
from ratelimit_client._connection import Connection, Rpc

_CHECK, _TAKE = Rpc.all_of(result_limiter_service_pb2, "Check", "Take")
_KEYED_CHECK, _KEYED_TAKE = Rpc.all_of(keyed_result_limiter_service_pb2, "Check", "Take")
(_RESET,) = Rpc.all_of(limiter_service_pb2, "Reset")
_KEYED_RESET, _RESET_ALL = Rpc.all_of(keyed_limiter_service_pb2, "Reset", "ResetAll")


class RemoteGate(Gate):
    def __init__(self, connection: Connection, name: str, fail: str, report: Reporter) -> None:
        self._connection = connection
        self._name = name
        self._fail = fail
        self._report = report

    async def decide(self, runtime: Runtime, key: str, n: int, mode: Mode) -> Result:
        n = max(0, min(check_n(n), MAX_USED))
        fields: dict[str, Any] = {"limiter": self._name, "n": n}
        if check_key(key) is WHOLE:
            rpc = _TAKE if mode is TAKE else _CHECK
        else:
            rpc, fields["key"] = _KEYED_TAKE if mode is TAKE else _KEYED_CHECK, key
        try:
            return result_of(read_result((await self._connection.call(runtime, rpc, **fields)).result))
        except StoreError as error:
            self._report(error)
            return result_of(blind_verdict(self._fail, 0, error) if n else never(0))

    async def reset(self, runtime: Runtime, key: str | None) -> None:
        if key is None or key is WHOLE:
            await self._connection.call(runtime, _RESET_ALL if key is None else _RESET, limiter=self._name)
        else:
            await self._connection.call(runtime, _KEYED_RESET, limiter=self._name, key=key)

    def place(self, key: str) -> Hashable:
        return self._connection.target, self._name, key
