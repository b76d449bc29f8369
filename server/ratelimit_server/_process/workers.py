"""Keeps a number of worker processes running, and stops them when it ends.

Workers are forked, so the supervising process must never hold a thread, an event loop or a gRPC object.
"""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Final

from ratelimit_server._config import StartError

STOP_SIGNALS: Final = frozenset({signal.SIGINT, signal.SIGTERM})
RELOAD_SIGNALS: Final = frozenset(() if sys.platform == "win32" else {signal.SIGHUP})
_SIGNALS: Final = STOP_SIGNALS | RELOAD_SIGNALS

_FIRST_PAUSE: Final = 0.1
_LONGEST_PAUSE: Final = 5.0
_STEADY_AFTER: Final = 10.0
"""Seconds of life after which a worker's death no longer counts as one of a series."""

_log = logging.getLogger("ratelimit")


@dataclass(frozen=True)
class Worker:
    """What a worker knows of itself."""

    index: int
    """From 0. A replacement has the index of the worker that it replaces."""
    lifeline: Connection
    """Turns readable when the worker must stop: the supervisor has closed its end, or has been killed."""

    def report(self, failure: str | None = None) -> None:
        """Say, once, that this worker is listening, or why it cannot."""
        with suppress(ConnectionError):
            self.lifeline.send(failure)


@dataclass
class _Child:
    index: int
    process: BaseProcess
    lifeline: Connection
    born: float
    reported: bool = False
    listening: bool = False
    failure: str | None = None

    def read_report(self) -> None:
        self.reported = True
        with suppress(EOFError):
            self.failure = self.lifeline.recv()
            self.listening = self.failure is None

    def cause_of_death(self) -> str:
        code = self.process.exitcode or 0
        return self.failure or (f"signal {-code}" if code < 0 else f"exit status {code}")


class Supervisor:
    def __init__(self, count: int, work: Callable[[Worker], None], *, stop_timeout: float) -> None:
        self._count = count
        self._work = work
        self._stop_timeout = stop_timeout
        self._children: dict[int, _Child] = {}
        self._due = dict.fromkeys(range(count), 0.0)
        self._pauses = [0.0] * count
        self._started = False

    def run(
        self,
        on_started: Callable[[], None],
        poll: Callable[[bool], object] = lambda _: None,
        interval: float = 1.0,
    ) -> None:
        """Return after a stop signal, or raise StartError. Either way, no worker is left.

        Calls `poll(False)` every `interval` seconds, and `poll(True)` on SIGHUP, which the workers get too.
        """
        next_poll = time.monotonic() + interval
        with _signal_numbers() as signals:
            try:
                while True:
                    self._start_due()
                    events = self._wait(signals, next_poll)
                    number = signals.recv(1)[0] if signals in events else None
                    # Signals come first: Ctrl-C reaches the workers too, and their end is then no fault.
                    if number in STOP_SIGNALS:
                        return
                    if number:
                        self._forward(number)
                    if number or time.monotonic() >= next_poll:
                        poll(bool(number))
                        next_poll = time.monotonic() + interval
                    self._attend(events)
                    listening = sum(child.listening for child in self._children.values())
                    if not self._started and listening == self._count:
                        self._started = True
                        on_started()
            finally:
                self._stop_all()

    def _forward(self, number: int) -> None:
        for child in self._children.values():
            if child.process.is_alive() and child.process.pid:
                os.kill(child.process.pid, number)

    def _wait(self, signals: socket.socket, until: float) -> Sequence[object]:
        awaited = [
            child.process.sentinel if child.reported else child.lifeline for child in self._children.values()
        ]
        timeout = max(0, min([until, *self._due.values()]) - time.monotonic())
        return wait([signals, *awaited], timeout)

    def _attend(self, events: Sequence[object]) -> None:
        for child in list(self._children.values()):
            if child.lifeline in events:
                child.read_report()
            elif child.process.sentinel in events:
                self._bury(child)

    def _bury(self, child: _Child) -> None:
        index = child.index
        del self._children[index]
        child.process.join()
        child.lifeline.close()
        if not self._started:
            raise StartError(f"worker {index} could not start: {child.cause_of_death()}")
        now = time.monotonic()
        doubled = 2 * self._pauses[index] if now - child.born < _STEADY_AFTER else 0
        pause = self._pauses[index] = min(max(doubled, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._due[index] = now + pause
        _log.warning("worker %d ended (%s); replacing it in %gs", index, child.cause_of_death(), pause)

    def _start_due(self) -> None:
        for index in [index for index, due in self._due.items() if due <= time.monotonic()]:
            del self._due[index]
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(
                target=self._become, args=(Worker(index, theirs), ours)
            )
            # Until the child resets the handlers, a signal to it would look like one to the supervisor.
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            try:
                process.start()
            except OSError as error:
                raise StartError(f"worker {index} could not start: {error.strerror}") from None
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
                theirs.close()
            self._children[index] = _Child(index, process, ours, time.monotonic())

    def _become(self, worker: Worker, supervisors_end: Connection) -> None:
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        ignore(RELOAD_SIGNALS)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        # An inherited copy would keep a lifeline open after the supervisor's death.
        for end in (supervisors_end, *(child.lifeline for child in self._children.values())):
            end.close()
        try:
            self._work(worker)
        except StartError as error:
            worker.report(str(error))
            sys.exit(1)

    def _stop_all(self) -> None:
        for child in self._children.values():
            child.lifeline.close()
        deadline = time.monotonic() + self._stop_timeout
        for child in self._children.values():
            child.process.join(max(0, deadline - time.monotonic()))
            if child.process.is_alive():
                _log.warning("worker %d did not stop in %gs; killing it", child.index, self._stop_timeout)
                child.process.kill()
                child.process.join()


def ignore(numbers: Iterable[int]) -> None:
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _signal_numbers() -> Iterator[socket.socket]:
    """A socket that yields the number of each stop or reload signal as one byte."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)
