"""Tells whether a request that failed or was cancelled had been sent. In doubt, it had.

The standard transports report each step to the request's `trace` extension, but nothing while it waits for
the pool. So silence means "not sent" only from a transport that is known to report.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Final

from ratelimit._runtime import Runtime, run_sync
from ratelimit._web import outcome

# On HTTP/2, another request can flush the headers of one that was cancelled while it wrote them.
_SENT_EVENTS: Final = "http11.send_request_headers.complete", "http2.send_request_headers.started"
_ERRORS_BEFORE_SENDING: Final = (
    "ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol",
)  # fmt: skip


class Progress:
    """The `trace` extension of one request. Stacked transports share it."""

    def __init__(self, runtime: Runtime, users_trace: Callable[[str, Any], Any] | None) -> None:
        self._runtime, self._users_trace = runtime, users_trace
        self.sent = self._for_tunnel = False
        self.innermost: Tracer | None = None
        """That of the last of our transports which the request has entered."""

    def __call__(self, event: str, details: Any) -> Any:
        if self.innermost:
            self.innermost.hears_events = True
        if event.endswith(".send_request_headers.started"):
            self._for_tunnel = details["request"].method == b"CONNECT"
        self.sent |= event in _SENT_EVENTS and not self._for_tunnel
        passing_on = self._pass_on(event, details)
        return run_sync(passing_on) if self._runtime.blocking else passing_on

    async def _pass_on(self, event: str, details: Any) -> None:
        if self._users_trace:
            await outcome(self._runtime, self._users_trace(event, details))


class Tracer:
    """Follows the requests of one transport."""

    def __init__(self, runtime: Runtime, *, hears_events: bool) -> None:
        self._runtime, self.hears_events = runtime, hears_events

    @contextmanager
    def following(self, request: Any) -> Iterator[Progress]:
        extensions = request.extensions
        if not isinstance(progress := extensions.get("trace"), Progress):
            progress = Progress(self._runtime, progress)
        progress.innermost = self
        request.extensions = {**extensions, "trace": progress}
        try:
            yield progress
        finally:
            request.extensions = extensions  # A redirect or a retry is a request of its own.

    @contextmanager
    def sending(self, progress: Progress, package: ModuleType) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # If it went on to another of our transports, that one has judged.
            known = self.hears_events or progress.innermost is not self
            unsent = tuple(getattr(package, name) for name in _ERRORS_BEFORE_SENDING)
            progress.sent |= not (known or isinstance(error, unsent))
            raise
        else:
            progress.sent = True
