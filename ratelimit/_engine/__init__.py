"""Everything that decides, in plain Python values, with or without a server."""

from ratelimit._engine.admin import (
    OverrideReport,
    StoreAdmin,
    UsageReport,
    clear_override,
    list_overrides,
    plan_inspect,
    set_override,
)
from ratelimit._engine.calls import (
    MAX_BATCH_ITEMS,
    NO_OPTIONS,
    BatchItem,
    CallOptions,
    Check,
    Cost,
    Explanation,
    Grant,
    Inspection,
    LimiterInfo,
    Override,
    Take,
    TopKey,
    charge_fields,
    check_client_policy,
    check_line,
    cost_in,
    key_in,
)
from ratelimit._engine.engine import Admin, Engine
from ratelimit._engine.group_call import GroupCall, Receipt
from ratelimit._engine.limiter_config import LimiterConfig, in_place_of, rule_from_text, with_former
from ratelimit._engine.observers import Observers
from ratelimit._engine.plans import Plan, Planner, plan_batch, verdicts_of
from ratelimit._engine.reservation_id import ReservationId
from ratelimit._engine.reservations import DEFAULT_TTL, plan_renew, plan_reserve, plan_settle
from ratelimit._engine.search import typed_key
from ratelimit._engine.store_engine import SpanningEngine, StoreEngine
from ratelimit._engine.top import (
    DEFAULT_SINCE,
    DEFAULT_SIZE,
    Order,
    TopQuery,
    check_query,
    rates_of,
    read_traffic,
    top_keys,
)
from ratelimit._engine.waiting import check_priority, wait
from ratelimit._engine.why import explain

__all__ = [
    "DEFAULT_SINCE", "DEFAULT_SIZE", "DEFAULT_TTL", "MAX_BATCH_ITEMS", "NO_OPTIONS", "Admin", "BatchItem",
    "CallOptions", "Check", "Cost", "Engine", "Explanation", "Grant", "GroupCall", "Inspection",
    "LimiterConfig", "LimiterInfo", "Observers", "Order", "Override", "OverrideReport", "Plan", "Planner",
    "Receipt", "ReservationId", "SpanningEngine", "StoreAdmin", "StoreEngine", "Take", "TopKey", "TopQuery",
    "UsageReport", "charge_fields", "check_client_policy", "check_line", "check_priority", "check_query",
    "clear_override", "cost_in", "explain", "in_place_of", "key_in", "list_overrides", "plan_batch",
    "plan_inspect", "plan_renew", "plan_reserve", "plan_settle", "rates_of", "read_traffic", "rule_from_text",
    "set_override", "top_keys", "typed_key", "verdicts_of", "wait", "with_former",
]  # fmt: skip
