"""What a command adds to its answer, in case the operator meant something else."""

from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from ratelimit._base import RateLimitError, key_text
from ratelimit_server._cli.output import whose

if TYPE_CHECKING:
    from ratelimit_client import Client

_HOUR = 3600
_MOST_MENTIONED = 3


def mention_near_keys(client: "Client", limiter: str, key: str | None) -> None:
    """A middleware or a gateway builds its key around the name that an operator knows."""
    with suppress(RateLimitError):  # Top keys may be off.
        if key is None or client.inspect(limiter, key).used:
            return
        near = client.top(limiter, since=_HOUR, containing=key_text(key), size=100)
        if all(one.key != key for one in near):
            for one in near[:_MOST_MENTIONED]:
                typer.echo(
                    f"ratelimit: {whose(key)} has no usage; did you mean {whose(one.key)}? "
                    f"In the last hour it used {one.used:,}, and had {one.denied:,} denied.",
                    err=True,
                )


def tiers_of(client: "Client", limiter: str) -> dict[str, str]:
    return next((one.tiers for one in client.list_limiters() if one.name == limiter), {})
