"""Waiting for a real process or thread, without guessing how long it needs."""

import time

PATIENCE = 20.0
"""Seconds after which something that should have happened is taken never to happen."""


def eventually(probe, what="the condition", pause=0.001):
    """Return the first true value of `probe()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return value
