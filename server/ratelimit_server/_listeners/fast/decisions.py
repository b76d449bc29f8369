"""Takes the decisions of all connections to the store together, with no task for each call or each read."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

from google.protobuf.message import Message

from ratelimit._core import Group, Outcome
from ratelimit._runtime import Batcher, run_sync
from ratelimit_server._calls import DecisionPlan, Dispatcher, refusal_of, too_late
from ratelimit_server._listeners.fast.call import Answers, Call, Send

Planned: TypeAlias = tuple[Call, DecisionPlan, Message]
"""With the empty response."""

CROWD: Final = 16
"""With this many charges waiting, another batch may leave while the first is still in flight."""
_MOST_CHARGES: Final = 256
"""The charges that fill a batch. All of them share one `store_timeout`."""
_PURGE_INTERVAL: Final = 0.05


@dataclass(slots=True)
class _Read:
    """Calls that came in one read of a connection. They wait together, and are answered in one write."""

    calls: Sequence[Planned]
    groups: list[Group]
    send: Send


def _read_of(calls: Sequence[Planned], send: Send) -> _Read:
    return _Read(calls, [group for _, plan, _ in calls for group in plan.groups], send)


class Decisions:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._batcher = Batcher[_Read](self._send_batch, self._most_senders)
        self._queue = self._batcher.queue
        self._charges = 0
        """In the queue."""
        self._purged_at = -math.inf

    def _most_senders(self) -> int:
        return self._dispatcher.backend.batches_in_flight if self._charges >= CROWD else 1

    def submit(self, calls: Sequence[Planned], send: Send) -> None:
        dispatcher = self._dispatcher
        if dispatcher.backend.batches_in_flight == 0:
            run_sync(_answer((_read_of(calls, send),), dispatcher.decide_gathered))
            return
        while calls and (dispatcher.room > 0 or self._made_room()):
            calls = self._enqueue(calls, send)
        if calls:
            run_sync(_answer((_read_of(calls, send),), dispatcher.decide))
        self._batcher.wake()

    def _enqueue(self, calls: Sequence[Planned], send: Send) -> Sequence[Planned]:
        """Queue calls until they fill a batch or the server. Return the rest."""
        groups, count, charges, room = [], 0, 0, self._dispatcher.room
        for _, plan, _ in calls:
            count += 1
            for group in plan.groups:
                groups.append(group)
                charges += len(group.charges)
            if charges >= _MOST_CHARGES or len(groups) >= room:
                break
        self._queue.append((_Read(calls[:count], groups, send), charges))
        self._charges += charges
        self._dispatcher.waiting += len(groups)
        return calls[count:]

    def _made_room(self) -> bool:
        """Drop the calls of callers who have left, so that no other call is shed because of them."""
        if (now := time.monotonic()) >= self._purged_at + _PURGE_INTERVAL:
            self._purged_at = now
            for read in self._wanted(self._batcher.take(len(self._queue), math.inf)):
                calls = read.calls
                while calls:
                    calls = self._enqueue(calls, read.send)
        return self._dispatcher.room > 0

    def _wanted(self, entries: Iterable[tuple[_Read, int]]) -> list[_Read]:
        """Of entries that have left the queue. A call whose caller has left, or is late, ends uncharged."""
        wanted, now = [], time.monotonic()
        for read, charges in entries:
            self._charges -= charges
            self._dispatcher.waiting -= len(read.groups)
            if late := [call for call, _, _ in read.calls if call.deadline <= now]:
                wanted.append(_read_of([one for one in read.calls if one[0].deadline > now], read.send))
                read.send([(call, too_late()) for call in late])
            else:
                wanted.append(read)
        return wanted

    async def _send_batch(self) -> None:
        """Send one sender's share of the queue."""
        share = max(self._charges // self._dispatcher.backend.batches_in_flight, CROWD)
        entries = self._batcher.take(_MOST_CHARGES, min(share, _MOST_CHARGES))
        await _answer(self._wanted(entries), self._dispatcher.decide_gathered)


async def _answer(reads: Sequence[_Read], decide: Callable[[list[Group]], Awaitable[list[Outcome]]]) -> None:
    groups: list[Group] = []
    for read in reads:
        groups += read.groups
    try:
        outcomes = await decide(groups) if groups else []
    except Exception as error:
        refusal = refusal_of(error)
        for read in reads:
            read.send([(call, refusal) for call, _, _ in read.calls])
        return
    by_connection: dict[Send, Answers] = {}
    end = 0
    for read in reads:
        answers = by_connection.setdefault(read.send, [])
        for call, plan, response in read.calls:
            try:
                plan.respond(response, outcomes[end : (end := end + len(plan.groups))])
                answers.append((call, response))
            except Exception as error:
                answers.append((call, refusal_of(error)))
    for send, answers in by_connection.items():
        send(answers)
