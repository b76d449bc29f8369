"""Limits the calls of a function."""

import functools
import inspect
import math
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from ratelimit._base import SECOND, BadValueError, Duration, microseconds
from ratelimit._core import SHARED_KEY, check_n, exceeded
from ratelimit._limiters import protocols as sync
from ratelimit._runtime import ASYNCIO, BLOCKING, run_sync
from ratelimit._web.admission import Admission
from ratelimit._web.user_input import (
    Key,
    KeyGuard,
    check_function,
    check_limiter,
    fit_key,
    is_async,
    stand_in,
)

if TYPE_CHECKING:  # `ratelimit.aio` exports this module's function too.
    from ratelimit._limiters import aio_protocols as aio

F = TypeVar("F", bound=Callable[..., Any])

_Sync: TypeAlias = sync.Limiter | sync.ResultLimiter | sync.KeyedLimiter | sync.KeyedResultLimiter
_Async: TypeAlias = "aio.Limiter | aio.ResultLimiter | aio.KeyedLimiter | aio.KeyedResultLimiter"


def _holding(body: Generator[Any, Any, Any], ending: ExitStack) -> Generator[Any, Any, Any]:
    with ending:
        yield
        return (yield from body)


def limited(
    limiter: "_Sync | _Async",
    *,
    key: str | Callable[..., Key] | None = None,
    cost: int | Callable[..., int] = 1,
    wait: bool = True,
    timeout: Duration | None = None,
) -> Callable[[F], F]:
    """Make each call wait for room, or with `wait=False` raise `RateLimitExceededError` when there is none.

    `key`, which a keyed limiter needs, and `cost` are values, or functions of the call's arguments.
    An async function needs an async limiter, and a plain one a sync limiter.
    A slot of a limit on concurrency is held until the function returns, or until its generator ends.
    """
    if not isinstance(wait, bool):
        raise BadValueError(f"wait must be True or False, not {wait!r}; seconds go in timeout")
    patience = math.inf if timeout is None else microseconds(timeout, "timeout") / SECOND
    if timeout is not None and not wait:
        raise BadValueError("a timeout has no meaning with wait=False")
    if not callable(cost) and check_n(cost) < 0:
        raise BadValueError(f"cost must not be negative, but is {cost}")
    for what, option in (("key", key), ("cost", cost)):
        if callable(option):
            check_function(option, what, blocking=True)
    method, keyed, guard = "wait" if wait else "take", key is not None, KeyGuard()
    fixed_key = SHARED_KEY if key is None else stand_in("") if callable(key) else fit_key(key)
    user = f"@limited {'with' if keyed else 'without'} a key"
    # Checked here too, so that a bare `@limited` fails where it stands.
    ask: Any = getattr(limiter, method, None)
    check_limiter(limiter, method, user, blocking=not is_async(ask), keyed=keyed)

    def decorate(function: F) -> F:
        if inspect.isasyncgenfunction(function):
            raise BadValueError("@limited cannot wrap an async generator; call the limiter inside it")
        runtime, kind = (ASYNCIO, "an async") if is_async(function) else (BLOCKING, "a plain")
        check_limiter(limiter, method, f"{kind} function", blocking=runtime.blocking, keyed=keyed)

        async def admit(*args: Any, **kwargs: Any) -> Admission:
            admission = Admission(runtime, patience=patience if wait else 0)
            if n := check_n(cost(*args, **kwargs) if callable(cost) else cost):
                found = await guard.key(runtime, key, key, *args, **kwargs) if callable(key) else None
                admission.add(limiter, found or fixed_key, n)
                await admission.decide(raises=wait)
            if not admission.allowed:
                raise exceeded(admission.plain_result())
            return admission

        def call(*args: Any, **kwargs: Any) -> Any:
            admission = run_sync(admit(*args, **kwargs))
            if not admission.is_open:
                return function(*args, **kwargs)
            with ExitStack() as ending:
                ending.callback(lambda: run_sync(admission.settle()))
                if inspect.isgenerator(result := function(*args, **kwargs)):
                    # It is started here, because a generator that is closed unstarted runs no cleanup.
                    next(result := _holding(result, ending.pop_all()))
                return result

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            admission = await admit(*args, **kwargs)
            try:
                return await function(*args, **kwargs)
            finally:
                await admission.settle()

        return cast("F", functools.wraps(function)(call if runtime.blocking else call_async))

    return decorate
