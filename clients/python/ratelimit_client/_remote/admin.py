"""What an operator asks of a server, in Python's own types."""

from datetime import timedelta
from typing import Any

from ratelimit._base import SECOND
from ratelimit._engine import (
    Engine,
    Explanation,
    Inspection,
    LimiterInfo,
    Override,
    TopKey,
    TopQuery,
    charge_fields,
)
from ratelimit._runtime import Runtime
from ratelimit._wire import read_time
from ratelimit.v1 import admin_service_pb2
from ratelimit_client._transport import Connection, Rpc

_LIMITERS, _SET, _CLEAR, _LIST, _INSPECT, _TOP, _WHY = Rpc.all_of(
    admin_service_pb2,
    "ListLimiters",
    "SetOverride",
    "ClearOverride",
    "ListOverrides",
    "Inspect",
    "Top",
    "Why",
)


def wire_duration(length: int) -> timedelta:
    """The server refuses what is too long for it. This only keeps it within what the wire can hold."""
    return timedelta(microseconds=min(length, 2**57))


def _seconds(time: Any) -> float:
    return read_time(time) / SECOND


def _override(message: admin_service_pb2.Override) -> Override:
    expires_at = _seconds(message.expires_at) or None
    return Override(
        limiter=message.limiter, key=message.key or None, rule=message.rule.text, expires_at=expires_at
    )


class RemoteAdmin(Engine):
    """The part of a server's engine that serves operators."""

    _connection: Connection

    async def _about(self, runtime: Runtime, rpc: Rpc, name: str, key: str, **fields: object) -> Any:
        return await self._connection.call(runtime, rpc, **charge_fields(name, key, 1), **fields)

    async def list_limiters(self, runtime: Runtime) -> list[LimiterInfo]:
        return [
            LimiterInfo(
                name=info.name,
                algorithm=info.algorithm,
                limit=info.rule.text,
                fail=info.fail,
                shadow=info.shadow,
                tiers={tier: info.tiers[tier].text for tier in sorted(info.tiers)},
            )
            for info in (await self._connection.call(runtime, _LIMITERS)).limiters
        ]

    async def set_override(
        self, runtime: Runtime, name: str, key: str, limit: str, burst: int | None, ttl: int | None
    ) -> Override:
        length = None if ttl is None else wire_duration(ttl)
        return _override(
            (await self._about(runtime, _SET, name, key, limit=limit, burst=burst, ttl=length)).override
        )

    async def clear_override(self, runtime: Runtime, name: str, key: str) -> bool:
        return bool((await self._about(runtime, _CLEAR, name, key)).cleared)

    async def list_overrides(self, runtime: Runtime, name: str | None) -> list[Override]:
        overrides: list[Override] = []
        token = None
        while token != "":
            page = await self._connection.call(runtime, _LIST, limiter=name, page_token=token)
            overrides += map(_override, page.overrides)
            token = page.next_page_token
        return overrides

    async def inspect(self, runtime: Runtime, name: str, key: str, tier: str) -> Inspection:
        reply = await self._about(runtime, _INSPECT, name, key, tier=tier)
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

    async def top(self, runtime: Runtime, query: TopQuery) -> list[TopKey]:
        fields = query._replace(by=f"TOP_ORDER_{query.by.upper()}")._asdict() | {
            "since": wire_duration(query.since)
        }
        return [
            TopKey(
                limiter=one.limiter,
                key=one.key or None,
                denied=one.denied,
                used=one.used,
                reasons=dict(one.reasons),
                denied_error=one.denied_error,
                used_error=one.used_error,
            )
            for one in (await self._connection.call(runtime, _TOP, **fields)).keys
        ]

    async def why(self, runtime: Runtime, text: str) -> list[Explanation]:
        return [
            Explanation(
                limiter=one.limiter,
                key=one.key or None,
                denied=one.denied,
                denied_now=one.denied_now,
                sentences=list(one.sentences),
                commands=list(one.commands),
            )
            for one in (await self._connection.call(runtime, _WHY, text=text)).explanations
        ]
