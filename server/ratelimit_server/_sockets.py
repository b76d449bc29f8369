"""Finds out, in words, why an address cannot be listened on."""

import errno
import socket

from ratelimit_server._errors import StartError


def check_free(address: str) -> None:
    """gRPC alone would settle for some of a name's addresses, and would take over a live Unix socket."""
    try:
        if address.startswith("unix:"):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(address.removeprefix("unix:")) == 0:
                    raise OSError(errno.EADDRINUSE, "Address already in use")
            return
        host, _, port = address.rpartition(":")
        for family, kind, _, _, place in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM):
            _try_bind(family, kind, place, named=not host[-1].isdigit() and host[-1] != "]")
    except OSError as error:
        hint = "; stop what holds it, or choose another address" if error.errno == errno.EADDRINUSE else ""
        raise StartError(f"cannot listen on {address}: {error.strerror}{hint}") from None


def _try_bind(family: int, kind: int, place: tuple[object, ...], *, named: bool) -> None:
    try:
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError as error:
        # A name such as localhost may also stand for ::1 on a machine without IPv6.
        if not (named and family == socket.AF_INET6 and error.errno != errno.EADDRINUSE):
            raise
