"""Makes redis-py 5.2 to 8 look alike. Nothing else here knows which one is installed."""

import inspect
import re
from collections.abc import Awaitable
from typing import Any, Final

import redis.connection
from redis import exceptions

NO_GREETING: Final[dict[str, Any]] = (
    {"driver_info": None}
    if "driver_info" in inspect.signature(redis.connection.AbstractConnection).parameters
    else {"lib_name": None, "lib_version": None}
)
"""The arguments with which a new connection spends no round trip on naming its library."""

_ERRORS: Final[dict[str, type[redis.ResponseError]]] = {
    "MOVED": exceptions.MovedError,  # This subclass of ASK must come first.
    "ASK": exceptions.AskError,
    "TRYAGAIN": exceptions.TryAgainError,
    "CLUSTERDOWN": exceptions.ClusterDownError,
    "CROSSSLOT": exceptions.ClusterCrossSlotError,
    "NOPERM": exceptions.NoPermissionError,
    "NOSCRIPT": exceptions.NoScriptError,
    "OOM": exceptions.OutOfMemoryError,
    "READONLY": exceptions.ReadOnlyError,
}


def classified(error: redis.ResponseError) -> redis.ResponseError:
    """Give an error its class. redis-py 5 does so only on Cluster, and no version after a proxy's ERR."""
    code, _, message = str(error).partition(" ")
    return _ERRORS[code](message) if type(error) is redis.ResponseError and code in _ERRORS else error


def error_code(error: Exception) -> str | None:
    """The first word of an error reply, such as NOPERM. None if that is ERR, or if it is no reply."""
    if not isinstance(error, redis.ResponseError):
        return None
    word = re.match(r"[A-Z]{3,}\b", str(error))
    return next((code for code, kind in _ERRORS.items() if isinstance(error, kind)), word and word[0])


def has_unread(connection: Any) -> Awaitable[bool]:
    """Whether an async connection has unread data. The method had another name before redis-py 8."""
    ask = connection.can_read if hasattr(connection, "can_read") else connection.can_read_destructive
    return ask()  # type: ignore[no-any-return]


def resends(client: Any) -> bool:
    """Whether a user's client sends a command again when its reply is lost."""
    retry = client.get_retry() if hasattr(client, "connection_pool") else getattr(client, "retry", None)
    # In redis-py 5, a Retry has no `get_retries`, and a Cluster client also has its own count.
    return bool(retry and retry._retries) or bool(getattr(client, "cluster_error_retry_attempts", 0))
