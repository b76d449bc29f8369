"""`Client` and `AsyncClient`: the same surface, for threads and for asyncio."""

from typing import Final

from ratelimit._base import (
    DEFAULT_ADDRESS,
    SECOND,
    BadValueError,
    Duration,
    parse_address,
    positive_microseconds,
)
from ratelimit._engine import check_client_policy
from ratelimit._limiters import AsyncRateLimitClient, ClientMethods, ClientPolicy, RateLimitClient
from ratelimit._stores import ErrorHandler, Reporter
from ratelimit_client._remote import RemoteEngine
from ratelimit_client._transport import TLS, Connection, checked_tls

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


class _Remote(ClientMethods):
    def __init__(
        self,
        target: str = DEFAULT_ADDRESS,
        *,
        timeout: Duration = 1.0,
        fail: ClientPolicy | None = None,
        on_error: ErrorHandler | None = None,
        token: str | None = None,
        tls: bool | TLS = False,
    ) -> None:
        """Nothing connects until the first call, and each call ends within `timeout` of being sent.

        When the server cannot be asked, `on_error` gets the error and `fail` answers. Without `fail`, each
        limiter's own policy does, as last heard, or else "open". A mistake, such as an unknown limiter, is
        raised instead.
        """
        self._connection = Connection(
            _checked_target(target),
            positive_microseconds(timeout, "timeout") / SECOND,
            None if token is None else _checked_token(token),
            checked_tls(tls),
        )
        chosen = "" if fail is None else check_client_policy(fail)
        self._engine = RemoteEngine(self._connection, chosen, Reporter(on_error))

    async def _close(self) -> None:
        await self._connection.close(self._runtime)


class Client(_Remote, RateLimitClient):
    """A connection to a server, safe to share between threads and across a fork."""


class AsyncClient(_Remote, AsyncRateLimitClient):
    """`Client` for asyncio."""
