"""Tells an outage of Redis from its refusal to serve us."""

import re
from typing import Final

from redis import exceptions

from ratelimit._base import OverloadedError, StoreError, StoreRefusedError

# A proxy reports its shards' outages in words of its own, so any error that is not known is an outage.
_REFUSAL: Final = re.compile(
    r"\b(?:NOPERM|NOAUTH|WRONGPASS|WRONGTYPE|DENIED|READONLY|CERTIFICATE_VERIFY_FAILED)\b"
    r"|[Ii]nvalid [Dd]atabase|read only replica"
    r"|DB index is out of range|SELECT is not allowed|unknown command|cluster support disabled"
    r"|knows no master|can't (?:run this command|access at least one)|no permissions"
    r"|unauthenticated|AUTH <password>|'auth' command"
)
# These pass by themselves, so they stop no server from starting.
_FULL: Final = re.compile(r"\b(?:OOM|MISCONF)\b|max number of clients")


def error_for(message: str, cause: BaseException | None = None) -> StoreError:
    """redis-py and scripts pass many of Redis's errors on as text alone."""
    reason = cause.__cause__ if cause else None
    if _REFUSAL.search(message) or any(
        isinstance(one, exceptions.AuthenticationError) for one in (cause, reason)
    ):
        error: StoreError = StoreRefusedError(message)
    else:
        error = (OverloadedError if _FULL.search(message) else StoreError)(message)
    error.__cause__ = cause
    return error
