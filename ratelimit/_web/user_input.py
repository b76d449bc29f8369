"""Checks on what users hand to a wrapper: limiters, functions, and the keys that those return."""

import inspect
from typing import Any, TypeAlias
from uuid import UUID

from ratelimit._base import BadValueError
from ratelimit._core import build_key, check_key
from ratelimit._limiters import LimiterMethods, LocalLimiter, is_keyed

Key: TypeAlias = str | bytes | int | UUID | None


def is_async(function: object) -> bool:
    return callable(function) and any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def own_limiter(limiter: Any) -> LimiterMethods | None:
    """This package's limiter, also inside wrappers such as `instrument`, or None for one of a user's own."""
    return inner if isinstance(inner := inspect.unwrap(limiter), LimiterMethods) else None


def takes_tiers(limiter: Any) -> bool:
    if own := own_limiter(limiter):
        return not isinstance(own, LocalLimiter)
    parameters = inspect.signature(limiter.take).parameters.values()
    return any(one.name == "tier" or one.kind is one.VAR_KEYWORD for one in parameters)


def check_limiter(limiter: object, method: str, user: str, *, blocking: bool, keyed: bool) -> None:
    """`isinstance` on a Protocol sees only names, and cannot tell sync from async or single from keyed."""
    call = getattr(limiter, method, None)
    if isinstance(limiter, type) or not callable(call):
        raise BadValueError(f"{user} needs a limiter with `{method}`, not {type(limiter).__name__}")
    if is_async(call) == blocking:
        kind = "a sync limiter, from ratelimit or Client"
        if not blocking:
            kind = "an async limiter, from ratelimit.aio or AsyncClient, so that the loop never blocks"
        raise BadValueError(f"{user} needs {kind}")
    if (own := own_limiter(limiter)) and is_keyed(own) != keyed:
        raise BadValueError(f"{user} needs a {'keyed' if keyed else 'single'} limiter")


def check_function(function: object, what: str, *, blocking: bool) -> None:
    if not callable(function):
        raise BadValueError(f"{what} must be a function, not {type(function).__name__}")
    if blocking and is_async(function):
        raise BadValueError(f"{what} must not be async here, because nothing would await it")


def fit_key(key: Key) -> str:
    """A valid key stays as it is, so that its owner can reset or override it by that name."""
    if not isinstance(key, Key):
        # The text of an arbitrary object may differ at every call, and each would get a fresh budget.
        raise TypeError(f"ratelimit: a key function must return text, not {type(key).__name__}")
    if isinstance(key, bytes):
        return build_key(key)
    text = "" if key is None else str(key)
    try:
        return check_key(text)
    except ValueError:
        return build_key(text)
