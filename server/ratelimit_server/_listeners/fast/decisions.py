"""Takes the decisions of all connections to the store together, with no task for each call or each read."""

import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Final

from ratelimit._core import Group, Outcome
from ratelimit._runtime import CROWD, Batcher, run_sync
from ratelimit_server._calls import DecisionPlan, Dispatcher, refusal_of, too_late
from ratelimit_server._listeners.fast.call import Answers, Call, Send

Pending = tuple[Call, DecisionPlan, Send]

_MOST_CHARGES: Final = 256
"""The charges that fill a batch. All of them share one `store_timeout`."""
_PURGE_INTERVAL: Final = 0.05


class Decisions:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._batcher = Batcher[Pending](self._send_batch, lambda: dispatcher.backend.batches_in_flight)
        self._queue = self._batcher.queue
        self._purged_at = -math.inf

    def submit(self, calls: Sequence[Pending]) -> None:
        dispatcher = self._dispatcher
        if dispatcher.backend.batches_in_flight == 0:
            run_sync(_answer(calls, dispatcher.decide_gathered))
            return
        for index, pending in enumerate(calls):
            if dispatcher.is_overloaded and not self._made_room():
                run_sync(_answer(calls[index:], dispatcher.decide))
                break
            charges = 0
            for group in (groups := pending[1].groups):
                charges += len(group.charges)
            self._queue.append((pending, charges))
            dispatcher.waiting += len(groups)
        self._batcher.wake()

    def _made_room(self) -> bool:
        """Drop the calls of callers who have left, so that no other call is shed because of them."""
        if (now := time.monotonic()) >= self._purged_at + _PURGE_INTERVAL:
            self._purged_at, wanted = now, self._wanted(self._queue)
            self._queue.clear()
            self._queue.extend(wanted)
        return not self._dispatcher.is_overloaded

    def _wanted(self, entries: Iterable[tuple[Pending, int]]) -> list[tuple[Pending, int]]:
        """End, uncharged, each call whose caller has left or whose deadline has passed. Return the rest."""
        wanted, now = [], time.monotonic()
        for entry in entries:
            call, plan, send = entry[0]
            if call.deadline > now:
                wanted.append(entry)
            else:
                self._dispatcher.waiting -= len(plan.groups)
                send([(call, too_late())])
        return wanted

    async def _send_batch(self) -> None:
        """Send one sender's share of the queue. The calls of one read stay together if they fit a batch."""
        queue, most = self._queue, min(len(self._queue), _MOST_CHARGES)
        count = max(len(queue) // self._dispatcher.backend.batches_in_flight, CROWD)
        while count < most and queue[count][0][0].started == queue[count - 1][0][0].started:
            count += 1
        calls = [pending for pending, _ in self._wanted(self._batcher.take(count, _MOST_CHARGES))]
        self._dispatcher.waiting -= sum([len(plan.groups) for _, plan, _ in calls])
        await _answer(calls, self._dispatcher.decide_gathered)


async def _answer(
    calls: Sequence[Pending], decide: Callable[[list[Group]], Awaitable[list[Outcome]]]
) -> None:
    groups = [group for _, decision, _ in calls for group in decision.groups]
    answers: defaultdict[Send, Answers] = defaultdict(list)
    try:
        outcomes = await decide(groups) if groups else []
    except Exception as error:
        refusal = refusal_of(error)
        for call, _, send in calls:
            answers[send].append((call, refusal))
    else:
        end = 0
        for call, decision, send in calls:
            own = outcomes[end : (end := end + len(decision.groups))]
            try:
                answers[send].append((call, decision.respond(own)))
            except Exception as error:
                answers[send].append((call, refusal_of(error)))
    for send, own_answers in answers.items():
        send(own_answers)
