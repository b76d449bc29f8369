"""Runs the `ratelimit` command in this process."""

from typer.testing import CliRunner

from tests.support.internals import app


def run(*arguments, env=None):
    return CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)


def said(outcome):
    return outcome.exit_code, outcome.stdout.strip()


def assert_fails(outcome, status, cause):
    assert said(outcome) == (status, "")
    assert cause in outcome.stderr
    assert "ratelimit: ratelimit:" not in outcome.stderr
