"""Takes the decisions of all connections to the store together, with no task for each call or each read."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from ratelimit._core import Group, Outcome
from ratelimit._runtime import ASYNCIO, run_sync
from ratelimit_server._calls import DecisionPlan, Dispatcher, refusal_of, too_late
from ratelimit_server._listeners.fast.call import Answers, Call, Send

Pending = tuple[Call, DecisionPlan, Send]

_MOST_CHARGES: Final = 256
"""In one batch, which has one `store_timeout` for all of them."""
_CROWD: Final = 16
"""With this many waiting, a second batch goes out, so that Redis decides one while we answer the other."""
_PURGE_INTERVAL: Final = 0.05


class Decisions:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._queue: deque[Pending] = deque()
        self._senders = 0
        self._purged_at = -math.inf

    def submit(self, calls: Sequence[Pending]) -> None:
        dispatcher = self._dispatcher
        if dispatcher.batches_in_flight == 0:
            run_sync(_answer(calls, dispatcher.decide_gathered))
            return
        for index, pending in enumerate(calls):
            if dispatcher.is_overloaded and not self._made_room():
                run_sync(_answer(calls[index:], dispatcher.decide))
                break
            self._queue.append(pending)
            dispatcher.waiting += len(pending[1].groups)
        if self._needs_sender(self._senders):
            self._senders += 1
            ASYNCIO.spawn(self._send_all())

    def _made_room(self) -> bool:
        """Nobody is shed for the sake of callers who have left."""
        if (now := time.monotonic()) >= self._purged_at + _PURGE_INTERVAL:
            self._purged_at = now
            self._queue = deque(pending for pending in self._queue if self._is_wanted(pending, now))
        return not self._dispatcher.is_overloaded

    def _is_wanted(self, pending: Pending, now: float) -> bool:
        """A call whose caller has left, or whose deadline has passed, ends here uncharged."""
        call, decision, send = pending
        if call.deadline > now:
            return True
        self._dispatcher.waiting -= len(decision.groups)
        send([(call, too_late())])
        return False

    def _needs_sender(self, others: int) -> bool:
        return others < self._dispatcher.batches_in_flight and len(self._queue) >= (_CROWD if others else 1)

    async def _send_all(self) -> None:
        try:
            while self._needs_sender(self._senders - 1):
                await _answer(self._next_batch(), self._dispatcher.decide_gathered)
        finally:
            self._senders -= 1

    def _next_batch(self) -> list[Pending]:
        """A share of the queue for each sender. It parts the calls of one read only if they are too many."""
        batch: list[Pending] = []
        queue, now, charges, groups = self._queue, time.monotonic(), 0, 0
        share = max(len(queue) // self._dispatcher.batches_in_flight, _CROWD)
        while queue and charges < _MOST_CHARGES:
            if len(batch) >= share and queue[0][0].started != batch[-1][0].started:
                break
            if self._is_wanted(pending := queue.popleft(), now):
                batch.append(pending)
                for group in pending[1].groups:
                    groups, charges = groups + 1, charges + len(group.charges)
        self._dispatcher.waiting -= groups
        return batch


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
