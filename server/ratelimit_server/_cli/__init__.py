"""The `ratelimit` command."""

from ratelimit_server._cli.app import main

__all__ = ["main"]
