"""Pure decisions and their types. Nothing here does I/O, takes a lock or reads a clock."""

from ratelimit._core.algorithms.bucket import BUCKET
from ratelimit._core.algorithms.sliding_log import SLIDING_LOG
from ratelimit._core.algorithms.step import (
    BLOCK,
    FORCE,
    LATEST,
    LOOK,
    MAX_USED,
    REFUND,
    TAKE,
    UNBLOCK,
    UNDO,
    Mode,
    Rule,
    State,
)
from ratelimit._core.calendar import USUAL_DAYS, zone_named
from ratelimit._core.charges import (
    MAX_CHARGES,
    REQUIRED,
    Charge,
    Group,
    Limit,
    Outcome,
    Policy,
    Vote,
    admits,
    check_group_size,
)
from ratelimit._core.keys import (
    MAX_KEY_BYTES,
    SHARED_KEY,
    build_key,
    check_key,
    check_n,
    cost_of,
    read_charge,
)
from ratelimit._core.records import RecordOp, RecordReply, RecordRequest, RecordStatus
from ratelimit._core.result import Failure, MultiResult, Result, Verdict, exceeded, never, result_of, tightest
from ratelimit._core.rules import (
    ALGORITHM_NAMES,
    MAX_LIMIT,
    MAX_RECOVERY,
    UNLIMITED,
    assemble,
    build_rule,
    calendar_rule,
    concurrency_rule,
    whole,
    with_no_capacity,
    with_no_limit,
)

__all__ = [
    "ALGORITHM_NAMES", "BLOCK", "BUCKET", "FORCE", "LATEST", "LOOK", "MAX_CHARGES", "MAX_KEY_BYTES",
    "MAX_LIMIT", "MAX_RECOVERY", "MAX_USED", "REFUND", "REQUIRED", "SHARED_KEY", "SLIDING_LOG", "TAKE",
    "UNBLOCK", "UNDO", "UNLIMITED", "USUAL_DAYS", "Charge", "Failure", "Group", "Limit", "Mode",
    "MultiResult", "Outcome", "Policy", "RecordOp", "RecordReply", "RecordRequest", "RecordStatus", "Result",
    "Rule", "State", "Verdict", "Vote", "admits", "assemble", "build_key", "build_rule", "calendar_rule",
    "check_group_size", "check_key", "check_n", "concurrency_rule", "cost_of", "exceeded", "never",
    "read_charge", "result_of", "tightest", "whole", "with_no_capacity", "with_no_limit", "zone_named",
]  # fmt: skip
