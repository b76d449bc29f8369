"""How a command ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn

import typer

from ratelimit._base import problem_of


class Status(IntEnum):
    FINE = 0
    DENIED = 1
    MISTAKE = 2
    UNREACHABLE = 3


@contextmanager
def exiting(status: Status, *errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        exit_with(status, error)


def exit_with(status: Status, problem: object) -> NoReturn:
    typer.echo(f"ratelimit: {problem_of(problem)}", err=True)
    raise typer.Exit(status)
