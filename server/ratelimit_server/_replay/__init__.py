"""Runs access logs through the engine, on their own clock, and reports who would have been denied."""

from ratelimit_server._replay.errors import ReplayError
from ratelimit_server._replay.page import is_report, page_of
from ratelimit_server._replay.run import replay_logs
from ratelimit_server._replay.trial import trial_of_limit, trial_of_site
from ratelimit_server._replay.wording import sentences, tables

__all__ = [
    "ReplayError", "is_report", "page_of", "replay_logs", "sentences", "tables", "trial_of_limit",
    "trial_of_site",
]  # fmt: skip
