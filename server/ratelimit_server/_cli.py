"""The `ratelimit` command. Each subcommand imports what it needs, so that the others start quickly."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ratelimit._address import DEFAULT_ADDRESS, parse_address
from ratelimit_server._errors import ConfigError, StartError

if TYPE_CHECKING:
    from ratelimit import Result
    from ratelimit_client import Client

_CALL_TIMEOUT = 5.0
_RESULT_FIELDS = ("allowed", "limit", "remaining", "retry_after", "reset_at", "degraded")


class _Status(IntEnum):
    FINE = 0
    DENIED = 1
    MISTAKE = 2
    UNREACHABLE = 3


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # Typer's own tracebacks can print local variables, a store's password among them.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 allowed or fine, 1 denied, 2 bad usage or configuration, 3 server unreachable.",
)

_Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A YAML file of limiters and settings.")]
_EnvoyConfig = Annotated[
    str | None, typer.Option(metavar="PATH", help="Rules for Envoy: a file, or a directory of them.")
]
_EnvoyEnv = Annotated[
    bool,
    typer.Option(
        "--envoy-env",
        envvar="RATELIMIT_ENVOY_ENV",
        help="Read the variables of envoyproxy/ratelimit, and serve its HTTP endpoints.",
    ),
]
_Limiter = Annotated[str, typer.Argument(metavar="LIMITER", help="The limiter's name on the server.")]
_Key = Annotated[
    str | None, typer.Argument(metavar="KEY", help="Whose units; without it, the limiter's shared state.")
]
_Cost = Annotated[int, typer.Option("-n", metavar="N", help="The cost in units.")]
_Server = Annotated[str, typer.Option(metavar="HOST:PORT", envvar="RATELIMIT_SERVER", help="The server.")]
_Json = Annotated[bool, typer.Option("--json", help="Print one line of JSON.")]


def main() -> None:
    app(prog_name="ratelimit")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"ratelimit {version('ratelimit-grpc')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run a rate-limit server, or ask one for a decision."""


@app.command()
def serve(
    config: _Config = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LIMIT", help="A token bucket, such as api=100/minute. May be repeated."),
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="memory (the default), or redis://HOST:PORT/DB.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help=f"Or unix:PATH. By default {DEFAULT_ADDRESS}.")
    ] = None,
    http_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve JSON, probes and metrics here too.")
    ] = None,
    workers: Annotated[
        str | None, typer.Option(metavar="N", help="Processes on the one port; more than 1 needs Redis.")
    ] = None,
    envoy_config: _EnvoyConfig = None,
    envoy_env: _EnvoyEnv = False,
) -> None:
    """Serve limiters over gRPC until interrupted."""
    from ratelimit_server._config import load_settings

    with _exiting(_Status.MISTAKE, ConfigError, StartError):
        flags = {
            "store": store,
            "listen": listen,
            "http_listen": http_listen,
            "workers": workers,
            "envoy_config": envoy_config,
        }
        settings = load_settings(config, limit or (), flags, envoy_env=envoy_env)
        from ratelimit_server import _serve

        _serve.serve(settings)


@app.command()
def validate(config: _Config = None, envoy_config: _EnvoyConfig = None, envoy_env: _EnvoyEnv = False) -> None:
    """Check the configuration, and list its limiters and Envoy domains."""
    from ratelimit_server._config import load_settings

    with _exiting(_Status.MISTAKE, ConfigError):
        settings = load_settings(config, flags={"envoy_config": envoy_config}, envoy_env=envoy_env)
    for warning in settings.warnings:
        typer.echo(f"ratelimit: warning: {warning}", err=True)
    limiters, domains = settings.limiters, settings.envoy.domains if settings.envoy else {}
    envoy = f", {_counted(len(domains), 'Envoy domain')}" if settings.envoy else ""
    typer.echo(f"valid: {_counted(len(limiters), 'limiter')}{envoy}")
    width = max(map(len, limiters), default=0)
    for name, limiter in limiters.items():
        limit = limiter.limit
        share = f" (share {limit.local_share:g})" if limit.fail == "local" else ""
        typer.echo(f"  {name:<{width}}  {limit.rule.name}, {limiter.text}, fail {limit.fail}{share}")
    for domain in domains:
        typer.echo(f"  Envoy domain {domain!r}")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@app.command()
def take(
    limiter: _Limiter,
    key: _Key = None,
    n: _Cost = 1,
    server: _Server = DEFAULT_ADDRESS,
    as_json: _Json = False,
) -> None:
    """Take units, if they all fit."""
    with _connected(server) as client:
        result = client.limiter(limiter).take(n) if key is None else client.keyed(limiter).take(key, n)
    _report(result, n, as_json)


@app.command()
def check(
    limiter: _Limiter,
    key: _Key = None,
    n: _Cost = 1,
    server: _Server = DEFAULT_ADDRESS,
    as_json: _Json = False,
) -> None:
    """Say whether units would fit, and take none."""
    with _connected(server) as client:
        result = client.limiter(limiter).check(n) if key is None else client.keyed(limiter).check(key, n)
    _report(result, n, as_json)


@app.command()
def wait(
    limiter: _Limiter,
    key: _Key = None,
    n: _Cost = 1,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Give up if it would take longer: seconds, or 500ms or 2m."),
    ] = None,
    server: _Server = DEFAULT_ADDRESS,
    as_json: _Json = False,
) -> None:
    """Wait until units fit, then take them."""
    from ratelimit import StoreError, WaitTimeoutError

    # A StoreError from a server that answered is a limiter failing closed, which `take` calls a denial too.
    with _connected(server, {WaitTimeoutError: _Status.DENIED, StoreError: _Status.DENIED}) as client:
        seconds = None if timeout is None else _seconds(timeout)
        if key is None:
            result = client.limiter(limiter).wait(n, timeout=seconds)
        else:
            result = client.keyed(limiter).wait(key, n, timeout=seconds)
    _report(result, n, as_json)


@app.command()
def reset(
    limiter: _Limiter,
    key: _Key = None,
    every_key: Annotated[bool, typer.Option("--all", help="Reset every key, and the shared state.")] = False,
    server: _Server = DEFAULT_ADDRESS,
    as_json: _Json = False,
) -> None:
    """Give a key, or a whole limiter, its full allowance back."""
    if every_key and key is not None:
        _exit(_Status.MISTAKE, "give a KEY or --all, not both")
    with _connected(server) as client:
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


@contextmanager
def _connected(server: str, statuses: dict[type[Exception], _Status] | None = None) -> Iterator["Client"]:
    """A client whose errors end the command. `statuses` overrides the status for some of them."""
    from ratelimit import RateLimitError, StoreError
    from ratelimit_client import Client, UnreachableError

    status_by_error: dict[type[Exception], _Status] = {
        UnreachableError: _Status.UNREACHABLE,
        StoreError: _Status.UNREACHABLE,
        RateLimitError: _Status.MISTAKE,
        ValueError: _Status.MISTAKE,
        **(statuses or {}),
    }
    failures: list[Exception] = []
    try:
        address = parse_address(server)
        with Client(address, timeout=_CALL_TIMEOUT, fail="closed", on_error=failures.append) as client:
            yield client
    except (RateLimitError, ValueError) as error:
        _exit(next(status_by_error[kind] for kind in type(error).__mro__ if kind in status_by_error), error)
    if failures:
        _exit(_Status.UNREACHABLE, failures[-1])


@contextmanager
def _exiting(status: _Status, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        _exit(status, error)


def _exit(status: _Status, problem: object) -> NoReturn:
    typer.echo(f"ratelimit: {str(problem).removeprefix('ratelimit: ')}", err=True)
    raise typer.Exit(status)


def _seconds(text: str) -> float:
    from ratelimit_server._limit_text import parse_duration

    try:
        return float(text)
    except ValueError:
        return parse_duration(text).seconds


def _report(result: "Result", n: int, as_json: bool) -> NoReturn:
    fields = {name: getattr(result, name) for name in _RESULT_FIELDS}
    typer.echo(json.dumps(fields) if as_json else _describe(result, n))
    raise typer.Exit(_Status.FINE if result.allowed else _Status.DENIED)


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
