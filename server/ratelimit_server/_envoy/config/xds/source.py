"""A management server as the source of Envoy's rules. The last good ones stay, whatever it does.

gRPC and protobuf are imported where they are used, so that `validate` does without them.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ratelimit._base import ConfigError, quoted
from ratelimit_server._config.settings import Settings
from ratelimit_server._envoy.config.rules import Level
from ratelimit_server._envoy.config.xds.settings import XdsSettings

if TYPE_CHECKING:
    from ratelimit_server._envoy.config.xds.discovery_pb2 import DiscoveryResponse

_log = logging.getLogger("ratelimit")


class XdsSource:
    """The `Source` for xDS. Each worker has a stream of its own, and logs for itself.

    Workers leave the last good response in the directory `shared`, so that a replacement has rules even
    while the management server is down, or offers only bad ones.
    """

    name = "xds"

    def __init__(self, settings: XdsSettings, shared: Path | None) -> None:
        self._settings = settings
        self._copy = shared / "xds.binpb" if shared else None
        self._domains: dict[str, Level] | None = None
        self._contents: list[tuple[str, bytes]] | None = None
        """These are the contents of the latest response, good or bad."""
        self._problem: str | None = None
        """Why that response was refused."""
        self._outage: str | None = None
        self._pauses = settings.backoff.pauses()
        self._pause = 0.0

    def updated(self, running: Settings) -> Settings:
        """Until there are rules, Envoy's calls fail, and so its failure mode decides."""
        if self._domains is None or running.envoy is None:
            return replace(running, envoy=None)
        return replace(running, envoy=replace(running.envoy, domains=self._domains))

    async def start(self, *, quiet: bool) -> None:
        from ratelimit_server._envoy.config.xds.discovery_pb2 import DiscoveryResponse

        self._changes = self._changes_of_one_stream()
        if self._copy and self._copy.exists():
            await self._consider(DiscoveryResponse.FromString(self._copy.read_bytes()))
        if self._domains is None and self._settings.waits_for_rules:
            _log.warning("xDS: waiting for rules from %s before serving", self._settings.address)
            while self._domains is None:
                if await self._next_change() is None:
                    await asyncio.sleep(self._pause)

    async def follow(self, report: Callable[[bool], None]) -> float:
        while (accepted := await self._next_change()) is not None:
            report(accepted)
        return self._pause

    def request_reload(self) -> None:
        """There is nothing to ask for: the management server sends each change."""

    def poll(self, forced: bool = False) -> None:
        """The supervisor must not use gRPC, because it forks."""

    async def _next_change(self) -> bool | None:
        """Return whether it was accepted, or None if the stream has ended. The next call opens another."""
        if (accepted := await anext(self._changes, None)) is None:
            self._changes = self._changes_of_one_stream()
        return accepted

    async def _changes_of_one_stream(self) -> AsyncIterator[bool]:
        """A change is acknowledged only after it has been yielded, and so is in force."""
        import grpc
        from google.protobuf.message import DecodeError

        from ratelimit_server._envoy.config.xds.stream import open_stream

        answered, unreachable, reason = False, False, "the management server ended it"
        try:
            async with open_stream(self._settings) as stream:
                async for response in stream.responses():
                    if self._outage:
                        _log.warning("xDS: %s answers again", self._settings.address)
                    answered, self._outage, self._pauses = True, None, self._settings.backoff.pauses()
                    if await self._consider(response):
                        self._share(response)
                        yield self._problem is None
                    await (stream.nack(response, self._problem) if self._problem else stream.ack(response))
        except grpc.aio.AioRpcError as error:
            unreachable = error.code() == grpc.StatusCode.UNAVAILABLE and not answered
            reason = f"{error.code().name}: {error.details()!r}"
        except ConfigError as error:
            unreachable, reason = True, str(error)
        except DecodeError as error:
            reason = str(error)
        self._pause = self._settings.connect_interval if unreachable else next(self._pauses)
        _log.log(
            logging.DEBUG if reason == self._outage else logging.WARNING,
            "xDS: no stream from %s, so %s; trying again in %.1fs: %s",
            *(self._settings.address, self._consequence(), self._pause, reason),
        )
        self._outage = reason

    async def _consider(self, response: "DiscoveryResponse") -> bool:
        """Accept or refuse the response. Return False if it only repeats the one before."""
        from ratelimit_server._envoy.config.xds.resources import read_resources

        contents = sorted((resource.type_url, resource.value) for resource in response.resources)
        if contents == self._contents:
            return False
        version = quoted(response.version_info)
        try:
            self._domains, warnings = await asyncio.to_thread(
                read_resources, response.resources, merge=self._settings.merge_domains
            )
        except Exception as error:  # Any fault earns a NACK. A new stream would only meet it again.
            self._problem = str(error) if isinstance(error, ConfigError) else repr(error)
            _log.error("xDS: refused version %s, so %s: %s", version, self._consequence(), self._problem)
        else:
            self._problem = None
            for warning in warnings:
                _log.warning("xDS: %s", warning)
            _log.info("xDS: loaded version %s; domains: %d", version, len(self._domains))
        self._contents = contents
        return True

    def _consequence(self) -> str:
        return "there are no rules yet" if self._domains is None else "the old rules stay"

    def _share(self, response: "DiscoveryResponse") -> None:
        """Share only a response from the stream, because one from the copy could overwrite a newer one."""
        if self._copy and self._problem is None:
            draft = self._copy.with_suffix(f".{os.getpid()}")
            with suppress(OSError):  # A full disk must not keep the rules from this worker.
                draft.write_bytes(response.SerializeToString())
                draft.replace(self._copy)
