"""`Client` and `AsyncClient`: the same surface, for threads and for asyncio."""

from typing import Literal, Self, TypeAlias, TypeVar

from ratelimit._keys import MAX_KEY_BYTES
from ratelimit._policy import ErrorHandler, Reporter
from ratelimit._runtime import ASYNCIO, BLOCKING, finish
from ratelimit._shells import AsyncKeyed, AsyncSingle, Keyed, Shell, Single
from ratelimit._time import SECOND, Duration, positive_microseconds
from ratelimit_client._connection import Connection
from ratelimit_client._gate import RemoteGate

Policy: TypeAlias = Literal["open", "closed"]
S = TypeVar("S", bound=Shell)


def _checked_policy(fail: str) -> str:
    if fail not in ("open", "closed"):
        raise ValueError(f"ratelimit: a client's fail must be 'open' or 'closed', not {fail!r}")
    return fail


def _checked_name(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_KEY_BYTES and name.isprintable()):
        raise ValueError(f"ratelimit: a limiter's name must be 1 to {MAX_KEY_BYTES} printable characters")
    return name


class _Client:
    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        timeout: Duration = 1.0,
        fail: Policy = "open",
        on_error: ErrorHandler | None = None,
        token: str | None = None,
    ) -> None:
        """Nothing connects until the first call, and each call ends within `timeout`.

        When the server cannot be asked, `on_error` gets the error and `fail` answers. A mistake, such
        as an unknown limiter, is raised instead.
        """
        if not (isinstance(target, str) and target):
            raise ValueError(f"ratelimit: the server's address must be text like HOST:PORT, not {target!r}")
        if token is not None and not (isinstance(token, str) and token.isascii() and token.isprintable()):
            raise ValueError("ratelimit: a token must be one line of ASCII text")
        self._connection = Connection(target, positive_microseconds(timeout, "timeout") / SECOND, token)
        self._fail = _checked_policy(fail)
        self._report = Reporter(on_error)

    def _handle(self, shell: S, name: str, fail: Policy | None) -> S:
        policy = self._fail if fail is None else _checked_policy(fail)
        shell._attach(RemoteGate(self._connection, _checked_name(name), policy, self._report))
        return shell


class Client(_Client):
    """A connection to a server, safe to share between threads and across a fork."""

    def limiter(self, name: str, *, fail: Policy | None = None) -> Single:
        """The limiter's one shared state, as a `Limiter` and a `ResultLimiter`."""
        return self._handle(Single(), name, fail)

    def keyed(self, name: str, *, fail: Policy | None = None) -> Keyed:
        """The limiter as a `KeyedLimiter` and a `KeyedResultLimiter`."""
        return self._handle(Keyed(), name, fail)

    def close(self) -> None:
        finish(self._connection.close(BLOCKING))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client):
    """`Client` for asyncio."""

    def limiter(self, name: str, *, fail: Policy | None = None) -> AsyncSingle:
        """The limiter's one shared state, as a `Limiter` and a `ResultLimiter` of `ratelimit.aio`."""
        return self._handle(AsyncSingle(), name, fail)

    def keyed(self, name: str, *, fail: Policy | None = None) -> AsyncKeyed:
        """The limiter as a `KeyedLimiter` and a `KeyedResultLimiter` of `ratelimit.aio`."""
        return self._handle(AsyncKeyed(), name, fail)

    async def close(self) -> None:
        await self._connection.close(ASYNCIO)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
