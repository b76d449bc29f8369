"""Pure decisions and their types. Nothing here does I/O, takes a lock or reads a clock."""

from ratelimit._core.algorithms.bucket import BUCKET
from ratelimit._core.algorithms.concurrency import ASK_AGAIN
from ratelimit._core.algorithms.fixed_window import FIXED_WINDOW
from ratelimit._core.algorithms.sliding_log import SLIDING_LOG, cut_log, joined_log
from ratelimit._core.algorithms.step import (
    BLOCK,
    FORCE,
    INSPECT,
    LATEST,
    LOOK,
    LOWER,
    MAX_USED,
    REFUND,
    TAKE,
    UNBLOCK,
    UNDO,
    Mode,
    Rule,
    State,
    ceil_div,
    weight_of,
)
from ratelimit._core.calendar import USUAL_DAYS, Calendar, zone_named
from ratelimit._core.charges import (
    MAX_CHARGES,
    REQUIRED,
    Charge,
    Decision,
    Group,
    Outcome,
    Vote,
    admits,
    check_group_size,
)
from ratelimit._core.credentials import SEPARATOR, credential_digest, is_credential
from ratelimit._core.deciding.counters import Counters
from ratelimit._core.deciding.decide import decide, names_of
from ratelimit._core.deciding.groups import is_open
from ratelimit._core.deciding.transaction import Kind, expired_below
from ratelimit._core.keys import (
    MAX_KEY_BYTES,
    SHARED_KEY,
    build_key,
    check_key,
    check_n,
    cost_of,
    read_charge,
)
from ratelimit._core.limit import BLOCK_TAG, RESET_TAGS, Limit, Policy, stem_of
from ratelimit._core.limit_text import (
    SHORTEST_TIME,
    Rate,
    parse_duration,
    parse_limit,
    parse_limits,
    parse_number,
    parse_whole_number,
)
from ratelimit._core.records import RecordOp, RecordReply, RecordRequest, RecordStatus
from ratelimit._core.result import (
    MultiResult,
    RateLimitExceededError,
    Result,
    exceeded,
    refusers,
    result_of,
    verdict_of,
)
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
from ratelimit._core.tally import Tallies
from ratelimit._core.tickets import GRACE, LONGEST_SLEEP, MAX_TICKET_ID_BYTES, MAX_TICKETS, Ticket
from ratelimit._core.traffic import (
    SHADOW,
    TICK,
    Counts,
    Denial,
    Summary,
    Traffic,
    add_to,
    pack_summary,
    unpack_summary,
)
from ratelimit._core.verdicts import (
    Failure,
    Reason,
    Verdict,
    named,
    never,
    pack_verdicts,
    tightest,
    unpack_verdicts,
)

__all__ = [
    "ALGORITHM_NAMES", "ASK_AGAIN", "BLOCK", "BLOCK_TAG", "BUCKET", "FIXED_WINDOW", "FORCE", "GRACE",
    "INSPECT", "LATEST", "LONGEST_SLEEP", "LOOK", "LOWER", "MAX_CHARGES", "MAX_KEY_BYTES", "MAX_LIMIT",
    "MAX_RECOVERY", "MAX_TICKETS", "MAX_TICKET_ID_BYTES", "MAX_USED", "REFUND", "REQUIRED", "RESET_TAGS",
    "SEPARATOR", "SHADOW", "SHARED_KEY", "SHORTEST_TIME", "SLIDING_LOG", "TAKE", "TICK", "UNBLOCK", "UNDO",
    "UNLIMITED", "USUAL_DAYS", "Calendar", "Charge", "Counters", "Counts", "Decision", "Denial", "Failure",
    "Group", "Kind", "Limit", "Mode", "MultiResult", "Outcome", "Policy", "Rate", "RateLimitExceededError",
    "Reason", "RecordOp", "RecordReply", "RecordRequest", "RecordStatus", "Result", "Rule", "State",
    "Summary", "Tallies", "Ticket", "Traffic", "Verdict", "Vote", "add_to", "admits", "assemble", "build_key",
    "build_rule", "calendar_rule", "ceil_div", "check_group_size", "check_key", "check_n", "concurrency_rule",
    "cost_of", "credential_digest", "cut_log", "decide", "exceeded", "expired_below", "is_credential",
    "is_open", "joined_log", "named", "names_of", "never", "pack_summary", "pack_verdicts", "parse_duration",
    "parse_limit", "parse_limits", "parse_number", "parse_whole_number", "read_charge", "refusers",
    "result_of", "stem_of", "tightest", "unpack_summary", "unpack_verdicts", "verdict_of", "weight_of",
    "whole", "with_no_capacity", "with_no_limit", "zone_named",
]  # fmt: skip
