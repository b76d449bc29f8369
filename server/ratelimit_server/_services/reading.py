"""What several services read from their requests."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from typing import Any, Final

from google.protobuf.duration_pb2 import Duration
from grpc import StatusCode

from ratelimit._base import SECOND, quoted
from ratelimit._core import (
    MAX_KEY_BYTES,
    REQUIRED,
    SHARED_KEY,
    TAKE,
    Charge,
    Group,
    Limit,
    Mode,
    Outcome,
    RecordOp,
    RecordRequest,
    RecordStatus,
    Vote,
    check_group_size,
    check_key,
    cost_of,
)
from ratelimit._wire import MAX_REQUEST_ID_BYTES, read_time
from ratelimit.v1 import charge_pb2
from ratelimit_server._calls import CallError, Scope, checked, invalid, unavailable

DAY: Final = 86_400 * SECOND
REPEAT_MEMORY: Final = 600 * SECOND


def valid_key(key: str) -> str:
    return key if key.isascii() and 0 < len(key) <= MAX_KEY_BYTES else checked(check_key, key)


def optional_key(request: Any) -> str:
    return valid_key(key) if (key := request.key) or request.HasField("key") else SHARED_KEY


def valid_duration(duration: Duration, what: str, most_days: int) -> int:
    if not 0 < (length := read_time(duration)) <= most_days * DAY:
        raise invalid(
            f"{what} must be above 0 and at most {f'{most_days:,} days' if most_days > 1 else '24 hours'}"
        )
    return length


def charge_on(limit: Limit, key: str, request: Any, mode: Mode) -> Charge:
    """From any message with an optional `n`."""
    n = cost_of(request.n) if request.HasField("n") else 1
    return Charge(limit, key, n, mode, Vote.ADVISORY if limit.shadow else REQUIRED)


def read_charges(scope: Scope, wanted: Sequence[charge_pb2.Charge], tier: str, mode: Mode) -> list[Charge]:
    checked(check_group_size, len(wanted))
    limiters = [scope.limiter(one.limiter) for one in wanted]
    tiered = tier and any(limiter.tiers for limiter in limiters)
    charges = []
    for one, limiter in zip(wanted, limiters, strict=True):
        key = optional_key(one)
        in_force = scope.in_force(limiter, key, "" if tiered and not limiter.tiers else tier)
        charges.append(charge_on(in_force.limit, key, one, mode))
    return charges


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()[:16]


def proof_of(charges: Sequence[Charge], tier: str, *, reserves: bool) -> bytes:
    return _digest(reserves, tier, [(charge.limit.name, charge.key, charge.n) for charge in charges])


def new_receipt(scope: Scope, request: Any, charges: Sequence[Charge], ttl: int = 0) -> RecordRequest:
    """From any message with a `tier` and a `request_id`. Only a reservation has a `ttl`."""
    proof, secret = proof_of(charges, request.tier, reserves=ttl > 0), secrets.token_bytes(16)
    if not (request_id := request.request_id):
        return RecordRequest(RecordOp.ISSUE, secrets.token_hex(16), proof, secret, ttl)
    if len(request_id.encode()) > MAX_REQUEST_ID_BYTES:
        raise invalid(f"a request_id must be at most {MAX_REQUEST_ID_BYTES} bytes of UTF-8")
    name = _digest(scope.token.digest.hex(), request_id).hex()
    return RecordRequest(RecordOp.ISSUE, name, proof, secret, ttl, REPEAT_MEMORY)


def plain_group(scope: Scope, request: Any, charges: Sequence[Charge], mode: Mode) -> Group:
    """A check or a take, which holds nothing."""
    if mode is not TAKE:
        return Group(charges)
    for charge in charges:
        if charge.limit.is_concurrency:
            raise CallError(
                StatusCode.FAILED_PRECONDITION,
                f"{quoted(charge.limit.name)} limits concurrency, and a take would never give its units "
                "back; use `reserve`",
            )
    return Group(charges, new_receipt(scope, request, charges) if request.request_id else None)


def lone_group(scope: Scope, request: Any, key: str, mode: Mode) -> Group:
    """A check or a take on one limiter, from any message with the fields of a `BatchItem` that say so."""
    limit = scope.limit(request.limiter, key, request.tier)
    charges = (charge_on(limit, key, request, mode),)
    if mode is TAKE and (limit.is_concurrency or request.request_id):
        return plain_group(scope, request, charges, mode)
    return Group(charges)


def answered(outcome: Outcome) -> Outcome:
    """Raises if the request_id was another call's."""
    if outcome.record and outcome.record.status is RecordStatus.CONFLICT:
        raise invalid("this request_id was used for other charges; give each request its own")
    return outcome


def carried_out(outcome: Outcome) -> Outcome:
    """For a call to which a failure policy's answer would be untrue."""
    if outcome.error:
        raise unavailable(outcome.error)
    return outcome
