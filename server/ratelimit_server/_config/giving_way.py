"""Lets a thread read a large configuration while the event loop goes on answering calls."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

TURN: Final = 0.0002
"""The seconds for which the reader may keep the interpreter from a thread that wants it."""

_reading: Final = threading.Lock()


@contextmanager
def giving_way() -> Iterator[None]:
    """A call must win the interpreter back after each system call, which by default takes 5 ms each time.

    The collector rests too, because nothing interrupts its walk over all that the reader has built.
    """
    with _reading:
        usual, collecting = sys.getswitchinterval(), gc.isenabled()
        sys.setswitchinterval(TURN)
        gc.disable()
        try:
            yield
        finally:
            sys.setswitchinterval(usual)
            if collecting:
                gc.enable()
