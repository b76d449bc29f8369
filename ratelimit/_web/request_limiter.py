"""Decides on a request, once for ASGI, WSGI and both kinds of gRPC server."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Any, Generic, TypeAlias, TypeVar

from ratelimit._base import (
    SECOND,
    BadValueError,
    Duration,
    ExceedsLimitError,
    StoreError,
    WaitTimeoutError,
    microseconds,
)
from ratelimit._core import LOOK, TAKE, Mode, Result, Ticket, build_key, check_n, verdict_of
from ratelimit._engine import Receipt, wait
from ratelimit._limiters import call_on, policies_of
from ratelimit._runtime import Runtime
from ratelimit._web.headers import Quota
from ratelimit._web.key_functions import check_key_function
from ratelimit._web.paths import PathTable
from ratelimit._web.request import Request
from ratelimit._web.user_input import Key, check_function, check_limiter, fit_key, own_limiter, takes_tiers

R = TypeVar("R", bound=Request)
T = TypeVar("T")

Hook: TypeAlias = Callable[[R], T | Awaitable[T]]
"""A user's function of a request. It may be async where the server is."""


async def outcome(runtime: Runtime, value: T | Awaitable[T]) -> T:
    if not inspect.isawaitable(value):
        return value
    if runtime.blocking:
        raise TypeError("ratelimit: a function returned an awaitable, but this server is not async")
    return await value


class _LimiterCaller:
    """Needs only `check` and `take` of its limiter, so any `KeyedResultLimiter` can be waited for."""

    def __init__(self, runtime: Runtime, limiter: Any, user: str) -> None:
        check_limiter(limiter, "take", user, blocking=runtime.blocking, keyed=True)
        self._runtime = runtime
        self._limiter = limiter
        self.has_tiers = takes_tiers(limiter)
        self._own = own = own_limiter(limiter)
        policies = policies_of(own) if own else []
        self.policy = policies[0] if len(policies) == 1 else ("", 0)

    async def take(self, key: str, n: int, tier: str | None, deadline: float) -> Result:
        options = {"tier": tier} if tier and self.has_tiers else {}
        denial, asked_at = None, 0.0

        async def ask(mode: Mode, ticket: Ticket | None = None) -> Result:
            nonlocal denial, asked_at
            if ticket and mode is LOOK and denial is not None:  # It hands in a ticket that was never sent.
                return denial
            method = self._limiter.check if mode is LOOK else self._limiter.take
            answer: Result = await outcome(self._runtime, method(key, n, **options))
            denial, asked_at = None if answer else answer, time.monotonic()
            return answer

        if n < 0 or (patience := deadline - time.monotonic()) <= 0:
            return await ask(TAKE)
        call = call_on(self._own, key, n, tier) if self._own else None

        def unit_times() -> list[float]:
            """A limiter of the user's own does not say how fast it refills, but its denial gives a hint."""
            return [max(call.unit_times()) if call else 0.0 if denial is None else denial.retry_after]

        with Receipt() if call and call.interruptible else nullcontext():
            try:
                return await wait(self._runtime, [((self, key, tier), n)], ask, unit_times, patience)
            except (ExceedsLimitError, StoreError):
                if denial is None:
                    raise
                return denial
            except WaitTimeoutError:
                if denial is not None and asked_at + denial.retry_after > deadline:
                    return denial
                # Its time ran out behind other waiters, so it has no answer of its own, or only a stale one.
                if (answer := await ask(TAKE)) and answer.degraded:  # This would outrun the line's pace.
                    return Result(False, answer.limit, retry_after=1, degraded=True, reason="outage")
                return answer


class RequestLimiter(Generic[R]):
    def __init__(
        self,
        runtime: Runtime,
        user: str,
        limiter: object,
        paths: Mapping[str, object],
        *,
        key: Hook[R, Key],
        cost: Hook[R, int] | None,
        tier: Hook[R, str | None] | None,
        skip: Hook[R, bool] | None,
        wait: Duration = 0,
    ) -> None:
        check_key_function(key, "key", blocking=runtime.blocking)
        for what, function in {"cost": cost, "tier": tier, "skip": skip}.items():
            if function is not None:
                check_function(function, what, blocking=runtime.blocking)
        self._runtime, self._key, self._cost, self._tier, self._skip = runtime, key, cost, tier, skip
        self.patience = microseconds(wait, "wait") / SECOND
        if self.patience < 0:
            raise BadValueError(f"wait must not be negative, but is {wait!r}")

        # One caller per limiter, so a limiter on several paths is charged once and has one waiting line.
        callers = {
            id(one): _LimiterCaller(runtime, one, user)
            for one in (limiter, *paths.values())
            if one is not None
        }
        if not callers:
            raise BadValueError(f"{user} needs a limiter, as its default or in `paths`")
        if tier is not None and not any(caller.has_tiers for caller in callers.values()):
            raise BadValueError("tier needs a client's limiter, because those built in code have no tiers")
        by_prefix = {prefix: callers.get(id(one)) for prefix, one in paths.items()}
        self._paths = PathTable(callers.get(id(limiter)), by_prefix)

    def covers(self, path: str) -> bool:
        return bool(self._paths.find(path))

    async def decide(self, request: R, budget: str | None = None) -> tuple[Result, list[Quota]] | None:
        """Return the tightest result, and each limit's quota.

        Return None if the request is not limited. A named `budget` is counted apart from the key's own.
        """
        runtime, callers = self._runtime, self._paths.find(request.path)
        if not callers or (self._skip and await outcome(runtime, self._skip(request))):
            return None
        n = check_n(await outcome(runtime, self._cost(request))) if self._cost else 1
        if n == 0:
            return None
        key = fit_key(await outcome(runtime, self._key(request)))
        if budget:
            key = build_key(budget, key)
        tier = await outcome(runtime, self._tier(request)) if self._tier else None
        deadline, results, quotas = time.monotonic() + self.patience, [], []
        for caller in callers:
            results.append(result := await caller.take(key, n, tier, deadline))
            quotas.append(Quota(verdict_of(result), *caller.policy))
            if not result:
                return result, quotas
        return min(results, key=lambda result: result.remaining), quotas
