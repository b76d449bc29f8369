"""The options by which any command reaches a server, and the client that they make."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ratelimit._base import DEFAULT_ADDRESS, parse_address, problem_of
from ratelimit_server._cli.exit import Status, exit_with

if TYPE_CHECKING:
    from ratelimit_client import Client

_CALL_TIMEOUT = 5.0
_TOKEN_VARIABLE = "RATELIMIT_TOKEN"


@dataclass(frozen=True)
class Remote:
    """Each field is an option. Those of TLS have no variables, because RATELIMIT_TLS_* are the server's."""

    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", envvar="RATELIMIT_SERVER", help="The server.")
    ] = DEFAULT_ADDRESS
    token_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"Holds the token. By default it is ${_TOKEN_VARIABLE}."),
    ] = None
    tls: Annotated[bool, typer.Option("--tls", help="Use TLS. Any other --tls option implies it.")] = False
    tls_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Trust these authorities, not the public ones.")
    ] = None
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="A certificate for mutual TLS.")] = (
        None
    )
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None

    @contextmanager
    def connected(self, *, waiting: bool = False) -> Iterator["Client"]:
        """Yield a client, and end the command if it raises an error."""
        from ratelimit import RateLimitError, StoreError, WaitTimeoutError
        from ratelimit_client import TLS, Client, UnreachableError

        status_of: dict[type[Exception], Status] = {
            UnreachableError: Status.UNREACHABLE,
            # A wait raises this for a limiter that fails closed, which `take` calls a denial too.
            StoreError: Status.DENIED if waiting else Status.UNREACHABLE,
            WaitTimeoutError: Status.DENIED,
            RateLimitError: Status.MISTAKE,
            ValueError: Status.MISTAKE,
        }
        failures: list[StoreError] = []
        try:
            tls = TLS(ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key)
            with Client(
                parse_address(self.server),
                timeout=_CALL_TIMEOUT,
                fail="closed",
                on_error=failures.append,
                token=self._token(),
                tls=self.tls if tls == TLS() else tls,
            ) as client:
                yield client
        except (RateLimitError, ValueError) as error:
            status = next(status_of[kind] for kind in type(error).__mro__ if kind in status_of)
            exit_with(status, self._with_hint(error))
        # A wait outlasts overload, and a reservation that does not wait is denied by it.
        if failures := [failure for failure in failures if failure.is_outage or not waiting]:
            exit_with(Status.UNREACHABLE, self._with_hint(failures[-1]))

    def _with_hint(self, error: Exception) -> str:
        from ratelimit_client import UnreachableError

        # A server that wants a certificate just hangs up, and gRPC's words for that vary.
        if isinstance(error, UnreachableError) and (self.tls or self.tls_ca) and not self.tls_cert:
            return f"{problem_of(error)}; if the server requires mutual TLS, give --tls-cert and --tls-key"
        return problem_of(error)

    def _token(self) -> str | None:
        if self.token_file is None:
            return os.environ.get(_TOKEN_VARIABLE, "").strip() or None
        # No message shows the path, in case someone gave the secret in its place.
        try:
            token = self.token_file.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise ValueError(f"--token-file: cannot read the file: {error.strerror}") from None
        if not token:
            raise ValueError("--token-file: the file is empty; put the secret there")
        return token


def with_remote(command: Callable[..., None]) -> Callable[..., None]:
    """Add the fields of `Remote` to a command as options, and pass them in as its first argument."""
    options = inspect.signature(Remote).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        remote = Remote(**{name: given.pop(name) for name in options})
        command(remote, **given)

    vars(run)["__signature__"] = inspect.Signature([*own, *options.values()])
    return run
