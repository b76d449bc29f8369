"""The commands that ask a server."""

import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ratelimit_server._cli_connection import Remote, with_remote
from ratelimit_server._cli_exit import Status, exit_with

if TYPE_CHECKING:
    from ratelimit import Result

_RESULT_FIELDS = ("allowed", "limit", "remaining", "retry_after", "reset_at", "degraded")

commands = typer.Typer()

_Limiter = Annotated[str, typer.Argument(metavar="LIMITER", help="The limiter's name on the server.")]
_Key = Annotated[
    str | None, typer.Argument(metavar="KEY", help="Whose units; without it, the limiter's shared state.")
]
_Cost = Annotated[int, typer.Option("-n", metavar="N", help="The cost in units.")]
_Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON.")]


@commands.command()
@with_remote
def take(remote: Remote, limiter: _Limiter, key: _Key = None, n: _Cost = 1, as_json: _Json = False) -> None:
    """Take units, if they all fit."""
    with remote.connected() as client:
        result = client.limiter(limiter).take(n) if key is None else client.keyed(limiter).take(key, n)
    _report(result, n, as_json)


@commands.command()
@with_remote
def check(remote: Remote, limiter: _Limiter, key: _Key = None, n: _Cost = 1, as_json: _Json = False) -> None:
    """Say whether units would fit, and take none."""
    with remote.connected() as client:
        result = client.limiter(limiter).check(n) if key is None else client.keyed(limiter).check(key, n)
    _report(result, n, as_json)


@commands.command()
@with_remote
def wait(
    remote: Remote,
    limiter: _Limiter,
    key: _Key = None,
    n: _Cost = 1,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Give up if it would take longer: seconds, or 500ms or 2m."),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Wait until units fit, then take them."""
    from ratelimit import StoreError, WaitTimeoutError

    # A StoreError from a server that answered is a limiter failing closed, which `take` calls a denial too.
    with remote.connected({WaitTimeoutError: Status.DENIED, StoreError: Status.DENIED}) as client:
        seconds = None if timeout is None else _seconds(timeout)
        if key is None:
            result = client.limiter(limiter).wait(n, timeout=seconds)
        else:
            result = client.keyed(limiter).wait(key, n, timeout=seconds)
    _report(result, n, as_json)


@commands.command()
@with_remote
def reset(
    remote: Remote,
    limiter: _Limiter,
    key: _Key = None,
    every_key: Annotated[bool, typer.Option("--all", help="Reset every key, and the shared state.")] = False,
    as_json: _Json = False,
) -> None:
    """Give a key, or a whole limiter, its full allowance back."""
    if every_key and key is not None:
        exit_with(Status.MISTAKE, "give a KEY or --all, not both")
    with remote.connected() as client:
        if every_key:
            client.keyed(limiter).reset_all()
            what = "every key"
        elif key is None:
            client.limiter(limiter).reset()
            what = "the shared state (keys keep their usage; --all resets them too)"
        else:
            client.keyed(limiter).reset(key)
            what = f"key {key!r}"
    typer.echo(json.dumps({"reset": True}) if as_json else f"reset {limiter}: {what}")


@commands.command("list")
@with_remote
def list_limiters(remote: Remote, as_json: _Json = False) -> None:
    """Show the limiters that a server has in force."""
    listed = [
        {
            "name": limiter.name,
            "algorithm": limiter.algorithm,
            "limit": limiter.rule.text,
            "fail": limiter.fail,
            "shadow": limiter.shadow,
        }
        for limiter in _ask_admin(remote, "ListLimiters").limiters
    ]
    rows = [list({**limiter, "shadow": "yes" if limiter["shadow"] else "no"}.values()) for limiter in listed]
    heading = ["NAME", "ALGORITHM", "LIMIT", "FAIL", "SHADOW"]
    typer.echo(json.dumps({"limiters": listed}) if as_json else _table([heading, *rows]))


def _ask_admin(remote: Remote, method: str, **fields: object) -> Any:
    from ratelimit._runtime import BLOCKING, finish
    from ratelimit.v1 import admin_service_pb2
    from ratelimit_client._connection import Rpc

    (rpc,) = Rpc.all_of(admin_service_pb2, method)
    with remote.connected() as client:
        return finish(client._connection.call(BLOCKING, rpc, **fields))


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _seconds(text: str) -> float:
    from ratelimit_server._limit_text import parse_duration

    try:
        return float(text)
    except ValueError:
        return parse_duration(text).seconds


def _report(result: "Result", n: int, as_json: bool) -> NoReturn:
    fields = {name: getattr(result, name) for name in _RESULT_FIELDS}
    typer.echo(json.dumps(fields) if as_json else _describe(result, n))
    raise typer.Exit(Status.FINE if result.allowed else Status.DENIED)


def _describe(result: "Result", n: int) -> str:
    if n <= 0:
        return "denied: the cost must be at least 1"
    if n > result.limit:
        return f"denied: a cost of {n} can never fit the limit of {result.limit}"
    parts = [f"{result.remaining} of {result.limit} left"]
    if result.degraded:
        parts = ["degraded, the server could not ask its store"]
    if result.retry_after:
        # Rounded up, so that the time shown is enough.
        parts.append(f"retry in {math.ceil(result.retry_after * 1000) / 1000:.3f}s")
    if result.reset_at is not None:
        parts.append(
            f"resets at {datetime.fromtimestamp(math.ceil(result.reset_at), UTC):%Y-%m-%dT%H:%M:%SZ}"
        )
    return f"{'allowed' if result.allowed else 'denied'}: {', '.join(parts)}"
