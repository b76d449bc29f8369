"""Where counts are kept: what every store can do, failure policies, overrides, and the memory store."""

from ratelimit._stores.fail_policy import ErrorHandler, Reporter, blind_verdict
from ratelimit._stores.memory.store import MemoryStore, decide_across
from ratelimit._stores.overrides import Override, Overrides
from ratelimit._stores.store import Store

__all__ = [
    "ErrorHandler", "MemoryStore", "Override", "Overrides", "Reporter", "Store", "blind_verdict",
    "decide_across",
]  # fmt: skip
