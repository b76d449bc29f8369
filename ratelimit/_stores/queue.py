"""The one queue from an event loop to a store. Calls wait their turn, and those that wait leave together.

Each entry is answered once: by the store, or by the answer to overload shortly before its deadline. A
caller who got no answer would take the silence for an outage, and fail open.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from time import monotonic
from typing import Any, Final, Protocol, TypeAlias

from ratelimit._base import OverloadedError, StoreError
from ratelimit._core import Group, Outcome
from ratelimit._runtime import ASYNCIO, Runtime

MAX_BATCH: Final = 256
"""The charges that fill a batch, which holds Redis for a millisecond or two."""
CROWD: Final = 16
"""With this many charges waiting, another batch may leave while the first is still in flight."""

_MARGIN: Final = 0.2
"""The share of its time that an entry keeps for its answer to reach the caller."""
_LONGEST_MARGIN: Final = 5.0
_TICK: Final = 0.001
"""A timer may ring this much early."""

Answer: TypeAlias = list[Outcome] | BaseException
"""An outcome for each group, a fault, or a CancelledError for a call that was dropped."""


class Decider(Protocol):
    """What a queue needs of its store."""

    batches_in_flight: int

    def decide_together(self, runtime: Runtime, groups: Sequence[Group]) -> Awaitable[list[Outcome]]: ...
    def fall_back(self, group: Group, error: StoreError) -> Outcome: ...


@dataclass(slots=True, eq=False)
class Entry:
    groups: Sequence[Group]
    deadline: float
    """This time is by `time.monotonic`."""
    on_answers: Callable[[list[tuple[Any, Answer]]], None]
    """Gets entries with their answers. Entries that share it and end together are handed over together."""

    def has_left(self) -> bool:
        """A caller who leaves before its turn is not charged."""
        return False


@dataclass(slots=True, eq=False)
class _Awaited(Entry):
    future: asyncio.Future[list[Outcome]]

    def has_left(self) -> bool:
        return self.future.done()


def _resolve(answers: list[tuple[_Awaited, Answer]]) -> None:
    for entry, answer in answers:
        if entry.has_left():
            continue
        if isinstance(answer, list):
            entry.future.set_result(answer)
        elif isinstance(answer, Exception):
            entry.future.set_exception(answer)
        else:
            entry.future.cancel()


def shared_out(entries: Sequence[Entry], outcomes: list[Outcome]) -> list[tuple[Entry, Answer]]:
    """Pair each entry with its own part of the outcomes of all their groups."""
    end = 0
    return [(entry, outcomes[end : (end := end + len(entry.groups))]) for entry in entries]


class Queue:
    def __init__(self, store: Decider) -> None:
        self._store, self._loop = store, asyncio.get_running_loop()
        self._waiting: OrderedDict[Entry, int] = OrderedDict()
        """The entries that have not left for the store, each with the number of its charges."""
        self.charges = 0
        """How many charges those entries have."""
        self.unanswered: set[Entry] = set()
        self.is_full: Callable[[], bool] = bool
        """A server bounds its queue, to protect its memory. By default a queue is never full."""
        self._senders: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._due: list[tuple[float, int, Entry]] = []
        """A heap of the times at which entries stop waiting. Answered entries are cleared from it in bulk."""
        self._order = count()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def decide(self, groups: Sequence[Group], deadline: float = math.inf) -> Awaitable[list[Outcome]]:
        """`submit`, for a caller that has a task. It leaves by being cancelled."""
        entry = _Awaited(groups, deadline, _resolve, self._loop.create_future())
        self.submit((entry,))
        return entry.future

    def submit(self, entries: Sequence[Entry]) -> None:
        """The entries share one callback."""
        if self.is_full():
            entries[0].on_answers([(entry, self._overload_answer(entry)) for entry in entries])
            return
        now = monotonic()
        for entry in entries:
            charges = 0
            for group in entry.groups:
                charges += len(group.charges)
            self._waiting[entry] = charges
            self.charges += charges
            self.unanswered.add(entry)
            if (deadline := entry.deadline) < math.inf:
                margin = (deadline - now) * _MARGIN
                due = deadline - (margin if margin < _LONGEST_MARGIN else _LONGEST_MARGIN)
                heappush(self._due, (due, next(self._order), entry))
        self._set_alarm()
        self._wake()

    def _wake(self) -> None:
        """A sender has a task of its own, so that no caller's cancellation can stop a batch midway."""
        if len(self._senders) == self._in_flight and self._may_send():
            self._senders.add(sender := self._loop.create_task(self._send_all()))
            sender.add_done_callback(self._on_sender_done)

    def _on_sender_done(self, sender: asyncio.Task[None]) -> None:
        self._senders.remove(sender)
        if error := asyncio.CancelledError() if sender.cancelled() else sender.exception():
            self._answer([(entry, error) for entry in self.unanswered])
        self._wake()

    def _may_send(self) -> bool:
        most = self._store.batches_in_flight if self.charges >= CROWD else 1
        return bool(self._waiting) and self._in_flight < most

    async def _send_all(self) -> None:
        while self._may_send():
            batch = self._take_batch()
            self._in_flight += 1
            try:
                self._wake()
                answers = await self._ask(batch)
            finally:
                self._in_flight -= 1
            self._answer(answers)

    def _take_batch(self) -> list[Entry]:
        # A crowd is shared among the batches that may leave, so that this process and the store both work.
        shares, room = min(self._store.batches_in_flight, len(self._waiting) // CROWD), MAX_BATCH
        if shares > 1:
            room = min(self.charges // shares, MAX_BATCH)
        batch: list[Entry] = []
        gone: list[tuple[Entry, Answer]] = []
        while self._waiting and room > 0:
            entry, charges = self._waiting.popitem(last=False)
            self.charges -= charges
            if entry.has_left():
                gone.append((entry, asyncio.CancelledError()))
            else:
                batch.append(entry)
                room -= charges
        if gone:
            self._answer(gone)
        return batch

    async def _ask(self, batch: Sequence[Entry]) -> list[tuple[Entry, Answer]]:
        groups = [group for entry in batch for group in entry.groups]
        try:
            outcomes = await self._store.decide_together(ASYNCIO, groups) if groups else []
        except Exception as error:
            return [(entry, error) for entry in batch]
        return shared_out(batch, outcomes)

    def _set_alarm(self) -> None:
        if self._due and (due := self._due[0][0]) < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm, self._alarm_at = self._loop.call_later(due - monotonic(), self._answer_overdue), due

    def _answer_overdue(self) -> None:
        """An entry that is at the store is answered too, although the store may yet charge it."""
        self._alarm, self._alarm_at = None, math.inf
        answers: list[tuple[Entry, Answer]] = []
        now, size = monotonic() + _TICK, 0
        while self._due and self._due[0][0] <= now and size < MAX_BATCH:
            if (entry := heappop(self._due)[2]) in self.unanswered:
                size += len(entry.groups)
                if entry.has_left():
                    answers.append((entry, asyncio.CancelledError()))
                else:
                    answers.append((entry, self._overload_answer(entry)))
        self._set_alarm()
        self._answer(answers)

    def _overload_answer(self, entry: Entry) -> list[Outcome]:
        error = OverloadedError("more calls are waiting for the store than it can decide in time")
        return [self._store.fall_back(group, error) for group in entry.groups]

    def _answer(self, answers: Iterable[tuple[Entry, Answer]]) -> None:
        """Hand over the answers of those entries that have had none."""
        unanswered = self.unanswered
        by_callback: dict[Callable[[Any], None], list[tuple[Entry, Answer]]] = {}
        for answer in answers:
            if (entry := answer[0]) in unanswered:
                unanswered.remove(entry)
                self.charges -= self._waiting.pop(entry, 0)
                by_callback.setdefault(entry.on_answers, []).append(answer)
        if len(self._due) > 2 * len(unanswered):
            self._due = [item for item in self._due if item[2] in unanswered]
            heapify(self._due)
        for on_answers, own in by_callback.items():
            on_answers(own)
