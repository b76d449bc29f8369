"""`Client` and `AsyncClient`: the same surface, for threads and for asyncio."""

import threading
from collections.abc import Iterable, Sequence
from typing import Final, Literal, Self, TypeAlias, TypeVar

from ratelimit import MultiResult
from ratelimit._address import DEFAULT_ADDRESS, parse_address
from ratelimit._algorithms.step import LOOK, TAKE
from ratelimit._gate import GroupCall
from ratelimit._keys import read_charge
from ratelimit._policy import ErrorHandler, Reporter
from ratelimit._runtime import ASYNCIO, BLOCKING, Runtime, finish
from ratelimit._shells import Shell
from ratelimit._time import SECOND, Duration, positive_microseconds
from ratelimit_client._connection import Connection
from ratelimit_client._gate import RemoteGate
from ratelimit_client._limiters import (
    AsyncRemoteKeyedLimiter,
    AsyncRemoteLimiter,
    RemoteKeyedLimiter,
    RemoteLimiter,
)
from ratelimit_client._tls import TLS, checked_tls

Policy: TypeAlias = Literal["open", "closed"]
Charges: TypeAlias = Iterable[tuple[str, str | None] | tuple[str, str | None, int]]
S = TypeVar("S", bound=Shell)

_RESOLVERS: Final = "dns:/", "ipv4:", "ipv6:", "xds:/", "unix-abstract:"


def _checked_target(target: str) -> str:
    """A mistyped address would otherwise pass for an outage, and fail open for ever."""
    if not isinstance(target, str):
        raise ValueError(f"ratelimit: the server's address must be text, not {type(target).__name__}")
    try:
        return target if target.startswith(_RESOLVERS) else parse_address(target.strip())
    except ValueError as error:
        raise ValueError(f"ratelimit: {error}") from None


def _checked_policy(fail: str) -> str:
    if fail not in ("open", "closed"):
        raise ValueError(f"ratelimit: a client's fail must be 'open' or 'closed', not {fail!r}")
    return fail


class _Client:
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
        if token is not None and not (isinstance(token, str) and token.isascii() and token.isprintable()):
            raise ValueError("ratelimit: a token must be one line of ASCII text")
        self._connection = Connection(
            _checked_target(target),
            positive_microseconds(timeout, "timeout") / SECOND,
            token,
            checked_tls(tls),
        )
        self._fail = _checked_policy(fail)
        self._report = Reporter(on_error)

    def _gate(self, names: Sequence[str], fail: Policy | None) -> RemoteGate:
        policy = self._fail if fail is None else _checked_policy(fail)
        return RemoteGate(self._connection, names, policy, self._report)

    def _handle(self, shell: S, names: Sequence[str], fail: Policy | None) -> S:
        shell._attach(self._gate(names, fail))
        return shell

    def _group(self, runtime: Runtime, charges: Charges, fail: Policy | None) -> GroupCall:
        items = list(map(read_charge, charges))
        gate = self._gate([name for name, _, _ in items], fail)
        return GroupCall(runtime, gate, [(key, n) for _, key, n in items])


class Client(_Client):
    """A connection to a server, safe to share between threads and across a fork."""

    def limiter(self, name: str, *, fail: Policy | None = None) -> RemoteLimiter:
        """The limiter's one shared state, as a `Limiter` and a `ResultLimiter`."""
        return self._handle(RemoteLimiter(), [name], fail)

    def keyed(self, name: str, *more: str, fail: Policy | None = None) -> RemoteKeyedLimiter:
        """A `KeyedLimiter` and `KeyedResultLimiter`. Several limiters are charged all or nothing."""
        return self._handle(RemoteKeyedLimiter(), (name, *more), fail)

    def take_all(self, charges: Charges, *, fail: Policy | None = None) -> MultiResult:
        """Charge every (limiter, key, n) if all fit, and none otherwise. None names the shared state."""
        return finish(self._group(BLOCKING, charges, fail).decide(TAKE))

    def check_all(self, charges: Charges, *, fail: Policy | None = None) -> MultiResult:
        """Say whether `take_all` would succeed, and charge nothing."""
        return finish(self._group(BLOCKING, charges, fail).decide(LOOK))

    def wait_all(
        self,
        charges: Charges,
        *,
        timeout: Duration | None = None,
        cancel: threading.Event | None = None,
        fail: Policy | None = None,
    ) -> MultiResult:
        """`take_all` as soon as it succeeds, or raise as `wait` does, with nothing charged."""
        return finish(self._group(BLOCKING, charges, fail).wait(timeout, cancel))

    def close(self) -> None:
        finish(self._connection.close(BLOCKING))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client):
    """`Client` for asyncio."""

    def limiter(self, name: str, *, fail: Policy | None = None) -> AsyncRemoteLimiter:
        """The limiter's one shared state, as a `Limiter` and a `ResultLimiter` of `ratelimit.aio`."""
        return self._handle(AsyncRemoteLimiter(), [name], fail)

    def keyed(self, name: str, *more: str, fail: Policy | None = None) -> AsyncRemoteKeyedLimiter:
        """The limiter as a `KeyedLimiter` and a `KeyedResultLimiter` of `ratelimit.aio`."""
        return self._handle(AsyncRemoteKeyedLimiter(), (name, *more), fail)

    async def take_all(self, charges: Charges, *, fail: Policy | None = None) -> MultiResult:
        return await self._group(ASYNCIO, charges, fail).decide(TAKE)

    async def check_all(self, charges: Charges, *, fail: Policy | None = None) -> MultiResult:
        return await self._group(ASYNCIO, charges, fail).decide(LOOK)

    async def wait_all(
        self, charges: Charges, *, timeout: Duration | None = None, fail: Policy | None = None
    ) -> MultiResult:
        return await self._group(ASYNCIO, charges, fail).wait(timeout)

    async def close(self) -> None:
        await self._connection.close(ASYNCIO)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
