"""Loopback addresses for tests: free ones, and ones that never answer."""

import resource
import socket
from contextlib import contextmanager


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def allow_many_sockets():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (10_240 if most == resource.RLIM_INFINITY else most, most))


@contextmanager
def refusing_address():
    """An address that refuses connections. It stays bound, so nobody else can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def silent_address():
    """An address that accepts connections and never says a word."""
    with socket.create_server(("127.0.0.1", 0), backlog=128) as held:
        yield f"127.0.0.1:{held.getsockname()[1]}"
