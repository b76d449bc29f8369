"""Remembers the plans of requests that keep coming, so that a repeat is neither decoded nor matched again.

A plan follows from its request, its scope and the overrides. It holds no answer: the store decides each call.
"""

from collections import OrderedDict
from typing import Final

from ratelimit._stores import Overrides
from ratelimit_server._calls.method import DecisionPlan, Method, Scope, StoreTask, decoded

_LONGEST_REQUEST: Final = 1024
_OVERHEAD: Final = 64
_MOST_BYTES: Final = 512 * 1024
"""Of the requests whose plans are kept, each counted with _OVERHEAD. That is about 4,000 usual ones."""
_MOST_SEEN: Final = 8192


class PlanCache:
    def __init__(self, overrides: Overrides) -> None:
        self._overrides, self._version = overrides, overrides.version
        self._plans: OrderedDict[tuple[Scope, Method, bytes], DecisionPlan] = OrderedDict()
        self._bytes = 0
        self._seen: set[int] = set()
        """The hashes of recent requests. One that comes only once is not worth another's place."""

    def plan_for(self, scope: Scope, method: Method, payload: bytes) -> DecisionPlan | StoreTask:
        if self._version != self._overrides.version:
            self._plans.clear()
            self._version, self._bytes = self._overrides.version, 0
        if kept := self._plans.get((scope, method, payload)):
            return kept
        plan = method.plan(scope, decoded(method.request, payload))
        if (digest := hash(payload)) not in self._seen:
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(digest)
        elif len(payload) <= _LONGEST_REQUEST and isinstance(plan, DecisionPlan) and self._may_keep(plan):
            self._plans[scope, method, payload] = plan
            self._bytes += len(payload) + _OVERHEAD
            while self._bytes > _MOST_BYTES:
                (_, _, oldest), _ = self._plans.popitem(last=False)
                self._bytes -= len(oldest) + _OVERHEAD
        return plan

    def _may_keep(self, plan: DecisionPlan) -> bool:
        """Each record needs a new secret, and an override can run out with no change of version."""
        for group in plan.groups:
            if group.record:
                return False
            for charge in group.charges:
                if self._overrides.has_expiry(charge.limit.name, charge.key):
                    return False
        return plan.worth_keeping
