"""Limits as text, and the `limiters` of a configuration. Importing this loads PyYAML."""

from ratelimit._config.limit_text import SHORTEST_TIME, parse_duration, parse_whole_number
from ratelimit._config.limiters import LimiterConfig, read_limiter
from ratelimit._config.values import (
    MAX_FILE_BYTES,
    Reader,
    Value,
    one_of,
    parsed_by,
    read_fields,
    read_switch,
    read_yaml,
    suggestion,
)

__all__ = [
    "MAX_FILE_BYTES", "SHORTEST_TIME", "LimiterConfig", "Reader", "Value", "one_of", "parse_duration",
    "parse_whole_number", "parsed_by", "read_fields", "read_limiter", "read_switch", "read_yaml",
    "suggestion",
]  # fmt: skip
