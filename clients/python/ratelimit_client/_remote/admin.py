"""What an operator asks of a server, in Python's own types."""

from dataclasses import dataclass
from typing import Any

from ratelimit._base import SECOND, BadValueError, Duration
from ratelimit._core import MAX_LIMIT, SHARED_KEY, check_n
from ratelimit._runtime import Runtime
from ratelimit._wire import read_time
from ratelimit.v1 import admin_service_pb2
from ratelimit_client._remote.engine import key_field, wire_duration
from ratelimit_client._transport import Connection, Rpc

_SET, _CLEAR, _LIST, _INSPECT = Rpc.all_of(
    admin_service_pb2, "SetOverride", "ClearOverride", "ListOverrides", "Inspect"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Override:
    """A limit for one key."""

    limiter: str
    key: str | None
    """None for the limiter's shared state."""
    rule: str
    """For people to read, such as `1000/minute, burst 2000`."""
    expires_at: float | None
    """In Unix seconds. None if it lasts until it is cleared."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspection:
    """The rule in force for one key, and its usage. Times are Unix seconds."""

    algorithm: str
    rule: str
    source: str
    """One of limiter, tier and override."""
    override_expires_at: float | None
    limit: int
    used: int
    """Above `limit` in debt."""
    remaining: int
    reset_at: float | None
    blocked_for: float
    """In seconds."""


def _seconds(time: Any) -> float:
    return read_time(time) / SECOND


def _override(message: admin_service_pb2.Override) -> Override:
    expires_at = _seconds(message.expires_at) or None
    return Override(
        limiter=message.limiter, key=message.key or None, rule=message.rule.text, expires_at=expires_at
    )


def _subject(limiter: str, key: str | None) -> dict[str, str]:
    return {"limiter": limiter, **key_field(SHARED_KEY if key is None else key)}


class Admin:
    def __init__(self, connection: Connection, runtime: Runtime) -> None:
        self._connection, self._runtime = connection, runtime

    async def _call(self, rpc: Rpc, **fields: object) -> Any:
        return await self._connection.call(self._runtime, rpc, **fields)

    async def set(
        self, limiter: str, key: str | None, limit: str | int, burst: int | None, ttl: Duration | None
    ) -> Override:
        if burst is not None and not 0 < check_n(burst) <= MAX_LIMIT:
            raise BadValueError(f"burst must be positive and at most 10^12, not {burst}")
        wanted = None if ttl is None else wire_duration(ttl, "ttl")
        reply = await self._call(_SET, **_subject(limiter, key), limit=str(limit), burst=burst, ttl=wanted)
        return _override(reply.override)

    async def clear(self, limiter: str, key: str | None) -> bool:
        return bool((await self._call(_CLEAR, **_subject(limiter, key))).cleared)

    async def list(self, limiter: str | None) -> list[Override]:
        overrides: list[Override] = []
        token = None
        while token != "":
            page = await self._call(_LIST, limiter=limiter, page_token=token)
            overrides += map(_override, page.overrides)
            token = page.next_page_token
        return overrides

    async def inspect(self, limiter: str, key: str | None, tier: str | None) -> Inspection:
        reply = await self._call(_INSPECT, **_subject(limiter, key), tier=tier)
        return Inspection(
            algorithm=reply.algorithm,
            rule=reply.rule.text,
            source=admin_service_pb2.RuleSource.Name(reply.source).removeprefix("RULE_SOURCE_").lower(),
            override_expires_at=_seconds(reply.override_expires_at) or None,
            limit=reply.rule.capacity,
            used=reply.used,
            remaining=reply.remaining,
            reset_at=_seconds(reply.reset_at) or None,
            blocked_for=_seconds(reply.blocked_for),
        )
