"""Everything that decides, in plain Python values, with or without a server."""

from ratelimit._engine.engine import Gate, GroupCall, Member, StoreGate, check_counters
from ratelimit._engine.waiting import R, wait

__all__ = ["Gate", "GroupCall", "Member", "R", "StoreGate", "check_counters", "wait"]
