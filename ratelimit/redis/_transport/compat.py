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
    "MOVED": exceptions.MovedError,  # Before ASK, of which it is a kind.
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
    """In 5, only a Cluster client knows Cluster's errors. None knows one that a proxy has put ERR before."""
    code, _, message = str(error).partition(" ")
    return _ERRORS[code](message) if type(error) is redis.ResponseError and code in _ERRORS else error


def error_code(error: Exception) -> str | None:
    """The first word of an error reply, such as NOPERM. None if that is ERR, or if it is no reply."""
    if not isinstance(error, redis.ResponseError):
        return None
    word = re.match(r"[A-Z]{3,}\b", str(error))
    return next((code for code, kind in _ERRORS.items() if isinstance(error, kind)), word and word[0])


def has_unread(connection: Any) -> Awaitable[bool]:
    """For an async connection. Before 8, the method's name says that it may consume what it finds."""
    ask = connection.can_read if hasattr(connection, "can_read") else connection.can_read_destructive
    return ask()  # type: ignore[no-any-return]


def resends(client: Any) -> bool:
    """Whether a user's client sends a command again when its reply is lost."""
    retry = client.get_retry() if hasattr(client, "connection_pool") else getattr(client, "retry", None)
    # In 5, a Retry has no `get_retries`, and a Cluster client has a count of its own besides.
    return bool(retry and retry._retries) or bool(getattr(client, "cluster_error_retry_attempts", 0))
