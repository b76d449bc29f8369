"""`Client` and `AsyncClient`: the same surface, for threads and for asyncio."""

import threading
from collections.abc import Iterable, Sequence
from typing import ClassVar, Final, Literal, Self, TypeAlias, TypedDict, TypeVar, Unpack, overload

from ratelimit import MultiResult, RateLimitError, Result
from ratelimit._base import (
    DEFAULT_ADDRESS,
    SECOND,
    BadValueError,
    Duration,
    parse_address,
    positive_microseconds,
)
from ratelimit._core import LOOK, SHARED_KEY, TAKE, read_charge
from ratelimit._engine import GroupCall
from ratelimit._limiters import LimiterMethods
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, run_sync
from ratelimit._stores import ErrorHandler, Reporter
from ratelimit._wire import MAX_BATCH_ITEMS
from ratelimit_client._remote import (
    Admin,
    AsyncRemoteKeyedLimiter,
    AsyncRemoteLimiter,
    AsyncReservation,
    Inspection,
    Override,
    RemoteGate,
    RemoteKeyedLimiter,
    RemoteLimiter,
    Reservation,
)
from ratelimit_client._transport import TLS, Check, Coalescer, Connection, Item, Take, checked_tls, send

Policy: TypeAlias = Literal["open", "closed"]
Charges: TypeAlias = Iterable[tuple[str, str | None] | tuple[str, str | None, int]]
S = TypeVar("S", bound=LimiterMethods)

_RESOLVERS: Final = "dns:/", "ipv4:", "ipv6:", "xds:/", "unix-abstract:"


def _checked_target(target: str) -> str:
    """A mistyped address would otherwise pass for an outage, and fail open for ever."""
    if not isinstance(target, str):
        raise BadValueError(f"the server's address must be text, not {type(target).__name__}")
    try:
        if target.startswith("dns:/"):
            parse_address(target.rpartition("/")[2])
        return target if target.startswith(_RESOLVERS) else parse_address(target.strip())
    except ValueError as error:
        raise BadValueError(f"{error}") from None


def _checked_token(token: str) -> str:
    """gRPC refuses a header that is too large with a status that would pass for an outage."""
    if not (
        isinstance(token, str) and token.isascii() and token.isprintable() and 0 < len(token.strip()) <= 4096
    ):
        raise BadValueError("a token must be one line of ASCII text, of 1 to 4,096 characters")
    return token.strip()


def _checked_policy(fail: str) -> str:
    if fail not in ("open", "closed"):
        raise BadValueError(f"a client's fail must be 'open' or 'closed', not {fail!r}")
    return fail


class Terms(TypedDict, total=False):
    fail: Policy | None
    """What answers this call when the server cannot be asked, in place of the client's policy."""
    tier: str | None
    """Applies to each limiter that has tiers."""
    request_id: str | None
    """A repeat with the same id gets the first answer, and is not charged. A check ignores it."""


class _Client:
    _runtime: ClassVar[Runtime]

    def __init__(
        self,
        target: str = DEFAULT_ADDRESS,
        *,
        timeout: Duration = 1.0,
        fail: Policy = "open",
        on_error: ErrorHandler | None = None,
        token: str | None = None,
        tls: bool | TLS = False,
    ) -> None:
        """Nothing connects until the first call, and each call ends within `timeout`.

        When the server cannot be asked, `on_error` gets the error and `fail` answers. A mistake, such
        as an unknown limiter, is raised instead.
        """
        self._connection = Connection(
            _checked_target(target),
            positive_microseconds(timeout, "timeout") / SECOND,
            None if token is None else _checked_token(token),
            checked_tls(tls),
        )
        self._fail = _checked_policy(fail)
        self._report = Reporter(on_error)
        self._coalescer = Coalescer(self._connection)
        self._admin = Admin(self._connection, self._runtime)

    def _gate(self, names: Sequence[str], fail: Policy | None) -> RemoteGate:
        policy = self._fail if fail is None else _checked_policy(fail)
        return RemoteGate(self._connection, self._coalescer, names, policy, self._report)

    def _handle(self, shell: S, names: Sequence[str], fail: Policy | None) -> S:
        shell._attach(self._gate(names, fail))
        return shell

    def _charges(self, charges: Charges, terms: Terms) -> tuple[RemoteGate, list[tuple[str, int]]]:
        if unknown := terms.keys() - Terms.__optional_keys__:
            raise TypeError(f"ratelimit: unexpected keyword argument {min(unknown)!r}")
        items = list(map(read_charge, charges))
        gate = self._gate([name for name, _, _ in items], terms.get("fail"))
        return gate.asking(terms.get("tier"), terms.get("request_id")), [(key, n) for _, key, n in items]

    async def _batch(
        self, calls: Iterable[Check | Take], fail: Policy | None, return_errors: bool
    ) -> list[Result | RateLimitError]:
        gates: list[RemoteGate] = []
        items: list[Item] = []
        for call in calls:
            if not isinstance(call, Check | Take):
                raise BadValueError(f"a batch holds Check and Take objects, not a {type(call).__name__}")
            if len(items) == MAX_BATCH_ITEMS:
                raise BadValueError(f"a batch takes at most {MAX_BATCH_ITEMS:,} items")
            request_id, mode = (call.request_id, TAKE) if isinstance(call, Take) else (None, LOOK)
            gates.append(gate := self._gate([call.limiter], fail).asking(call.tier, request_id))
            items.append(gate.item(SHARED_KEY if call.key is None else call.key, call.n, mode))
        answers = await send(self._connection, self._runtime, items) if items else []
        results = list(map(RemoteGate.result_of, gates, items, answers))
        for result in () if return_errors else results:
            if isinstance(result, RateLimitError):  # An exception is true, and would pass for an admission.
                raise result
        return results

    def _group(self, charges: Charges, terms: Terms) -> GroupCall:
        return GroupCall(self._runtime, *self._charges(charges, terms))


class Client(_Client):
    """A connection to a server, safe to share between threads and across a fork."""

    _runtime = BLOCKING

    def limiter(self, name: str, *, fail: Policy | None = None) -> RemoteLimiter:
        """The limiter's one shared state, as a `Limiter` and a `ResultLimiter`."""
        return self._handle(RemoteLimiter(), [name], fail)

    def keyed(self, name: str, *more: str, fail: Policy | None = None) -> RemoteKeyedLimiter:
        """A `KeyedLimiter` and `KeyedResultLimiter`. Several limiters are charged all or nothing."""
        return self._handle(RemoteKeyedLimiter(), (name, *more), fail)

    def take_all(self, charges: Charges, **terms: Unpack[Terms]) -> MultiResult:
        """Charge every (limiter, key, n) if all fit, and none otherwise. None names the shared state."""
        return run_sync(self._group(charges, terms).decide(TAKE))

    def check_all(self, charges: Charges, **terms: Unpack[Terms]) -> MultiResult:
        """Say whether `take_all` would succeed, and charge nothing."""
        return run_sync(self._group(charges, terms).decide(LOOK))

    def wait_all(
        self,
        charges: Charges,
        *,
        timeout: Duration | None = None,
        cancel: threading.Event | None = None,
        **terms: Unpack[Terms],
    ) -> MultiResult:
        """`take_all` as soon as it succeeds, or raise as `wait` does, with nothing charged."""
        return run_sync(self._group(charges, terms).wait(timeout, cancel))

    @overload
    def batch(
        self,
        calls: Iterable[Check | Take],
        *,
        fail: Policy | None = None,
        return_errors: Literal[False] = False,
    ) -> list[Result]: ...
    @overload
    def batch(
        self, calls: Iterable[Check | Take], *, fail: Policy | None = None, return_errors: bool
    ) -> Sequence[Result | RateLimitError]: ...
    def batch(
        self, calls: Iterable[Check | Take], *, fail: Policy | None = None, return_errors: bool = False
    ) -> Sequence[Result | RateLimitError]:
        """Independent checks and takes in one round trip, with a result for each, in order.

        An item's error is raised, though the other items have been decided. With `return_errors`,
        each error stands in its item's place instead.
        """
        return run_sync(self._batch(calls, fail, return_errors))

    def reserve(
        self,
        charges: Charges,
        *,
        ttl: Duration = 60,
        wait: Duration | None = None,
        cancel: threading.Event | None = None,
        **terms: Unpack[Terms],
    ) -> Reservation:
        """`take_all`, to be corrected within `ttl`. With `wait`, it waits that long, as `wait_all` does."""
        return run_sync(Reservation._make(*self._charges(charges, terms), ttl, wait, cancel))

    def set_override(
        self,
        limiter: str,
        key: str | None,
        limit: str | int,
        *,
        burst: int | None = None,
        ttl: Duration | None = None,
    ) -> Override:
        """Give one key its own limit, such as "1000/minute", and keep its usage. This needs `admin`."""
        return run_sync(self._admin.set(limiter, key, limit, burst, ttl))

    def clear_override(self, limiter: str, key: str | None) -> bool:
        """End an override, and say whether there was one."""
        return run_sync(self._admin.clear(limiter, key))

    def list_overrides(self, limiter: str | None = None) -> list[Override]:
        """The overrides in force, on one limiter or on all."""
        return run_sync(self._admin.list(limiter))

    def inspect(self, limiter: str, key: str | None = None, *, tier: str | None = None) -> Inspection:
        """The rule in force for a key, where it comes from, and what is used and left."""
        return run_sync(self._admin.inspect(limiter, key, tier))

    def close(self) -> None:
        run_sync(self._connection.close(BLOCKING))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client):
    """`Client` for asyncio."""

    _runtime = ASYNCIO

    def limiter(self, name: str, *, fail: Policy | None = None) -> AsyncRemoteLimiter:
        """The limiter's one shared state, as a `Limiter` and a `ResultLimiter` of `ratelimit.aio`."""
        return self._handle(AsyncRemoteLimiter(), [name], fail)

    def keyed(self, name: str, *more: str, fail: Policy | None = None) -> AsyncRemoteKeyedLimiter:
        """The limiter as a `KeyedLimiter` and a `KeyedResultLimiter` of `ratelimit.aio`."""
        return self._handle(AsyncRemoteKeyedLimiter(), (name, *more), fail)

    async def take_all(self, charges: Charges, **terms: Unpack[Terms]) -> MultiResult:
        return await self._group(charges, terms).decide(TAKE)

    async def check_all(self, charges: Charges, **terms: Unpack[Terms]) -> MultiResult:
        return await self._group(charges, terms).decide(LOOK)

    async def wait_all(
        self, charges: Charges, *, timeout: Duration | None = None, **terms: Unpack[Terms]
    ) -> MultiResult:
        return await self._group(charges, terms).wait(timeout)

    @overload
    async def batch(
        self,
        calls: Iterable[Check | Take],
        *,
        fail: Policy | None = None,
        return_errors: Literal[False] = False,
    ) -> list[Result]: ...
    @overload
    async def batch(
        self, calls: Iterable[Check | Take], *, fail: Policy | None = None, return_errors: bool
    ) -> Sequence[Result | RateLimitError]: ...
    async def batch(
        self, calls: Iterable[Check | Take], *, fail: Policy | None = None, return_errors: bool = False
    ) -> Sequence[Result | RateLimitError]:
        return await self._batch(calls, fail, return_errors)

    async def reserve(
        self, charges: Charges, *, ttl: Duration = 60, wait: Duration | None = None, **terms: Unpack[Terms]
    ) -> AsyncReservation:
        return await AsyncReservation._make(*self._charges(charges, terms), ttl, wait)

    async def set_override(
        self,
        limiter: str,
        key: str | None,
        limit: str | int,
        *,
        burst: int | None = None,
        ttl: Duration | None = None,
    ) -> Override:
        return await self._admin.set(limiter, key, limit, burst, ttl)

    async def clear_override(self, limiter: str, key: str | None) -> bool:
        return await self._admin.clear(limiter, key)

    async def list_overrides(self, limiter: str | None = None) -> list[Override]:
        return await self._admin.list(limiter)

    async def inspect(self, limiter: str, key: str | None = None, *, tier: str | None = None) -> Inspection:
        return await self._admin.inspect(limiter, key, tier)

    async def close(self) -> None:
        await self._connection.close(ASYNCIO)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
