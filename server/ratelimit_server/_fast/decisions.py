"""Takes the decisions of all connections to the store together, with no task for each call or each read."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Final

from ratelimit._charges import Outcome
from ratelimit._runtime import ASYNCIO, finish
from ratelimit_server._dispatcher import Dispatcher
from ratelimit_server._fast.call import Answers, Call, Send, refusal_of
from ratelimit_server._method import Decision, too_late

Pending = tuple[Call, Decision, Send]

_MOST_GROUPS: Final = 256
_CROWD: Final = 16
"""With this many waiting, a second batch goes out, so that Redis decides one while we answer the other."""


class Decisions:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._reads: deque[Sequence[Pending]] = deque()
        self._queued = 0
        """In groups."""
        self._senders = 0

    def submit(self, calls: Sequence[Pending]) -> None:
        dispatcher = self._dispatcher
        if dispatcher.decides_at_once:
            finish(self._decide(calls))
            return
        self._reads.append(calls)
        self._count(calls, +1)
        if self._needs_sender(self._senders):
            self._senders += 1
            ASYNCIO.spawn(self._send_all())

    def _count(self, calls: Sequence[Pending], sign: int) -> None:
        change = sign * sum([len(decision.groups) for _, decision, _ in calls])
        self._queued += change
        self._dispatcher.waiting += change

    def _needs_sender(self, others: int) -> bool:
        return self._queued >= _CROWD if others == 1 else bool(self._reads) and not others

    async def _send_all(self) -> None:
        try:
            while self._needs_sender(self._senders - 1):
                await self._decide(self._next_batch())
        finally:
            self._senders -= 1

    def _next_batch(self) -> list[Pending]:
        """Whole reads. A call whose caller has left, or whose deadline has passed, is not charged."""
        batch, now, queued = [], time.monotonic(), self._queued
        enough = min(max(queued // 2, _CROWD), _MOST_GROUPS)
        while self._reads and queued - self._queued < enough:
            self._count(calls := self._reads.popleft(), -1)
            for pending in calls:
                if pending[0].deadline > now:
                    batch.append(pending)
                else:
                    pending[2]([(pending[0], too_late())])
        return batch

    async def _decide(self, calls: Sequence[Pending]) -> None:
        groups = [group for _, decision, _ in calls for group in decision.groups]
        answers: defaultdict[Send, Answers] = defaultdict(list)
        try:
            outcomes: Sequence[Outcome] = (
                await self._dispatcher.decide(groups, gathered=True) if groups else ()
            )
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
