"""Where a running server's configuration comes from."""

from collections.abc import Callable
from typing import Protocol

from ratelimit_server._config.settings import Settings


class Source(Protocol):
    """Supplies a part of the settings, and says when that part changes.

    A source is built before the workers are forked, and each of them gets a copy. So it must not open a
    connection or start a thread before `start`. It decides for itself which changes are valid.
    """

    name: str
    """Names its background task in logs and metrics."""

    def updated(self, running: Settings) -> Settings:
        """Return `running` with this source's part replaced by the last valid version."""

    async def start(self, *, quiet: bool) -> None:
        """Prepare to follow changes. The server does not listen until this returns, and a stop cancels it.

        A worker passes `quiet`, because its supervisor logs whatever `poll` finds.
        """

    async def follow(self, report: Callable[[bool], None]) -> float:
        """Watch for a while, and return the seconds to pause before the next call.

        Call `report(True)` after accepting a change, which puts it in force, and `report(False)` after
        refusing one. Each serving process runs this, and cancels it when it stops.
        """

    def request_reload(self) -> None:
        """Make `follow` look for changes at once. This is called on SIGHUP, from the event loop."""

    def poll(self, forced: bool = False) -> object:
        """Catch up without an event loop, if that is possible. `forced` is true on SIGHUP.

        The supervisor calls this, so that a replacement worker inherits the last valid version.
        """
