"""Reads the limiters and the store of a configuration. Importing this loads PyYAML."""

from ratelimit._config.limiters import read_limiter
from ratelimit._config.settings import STORE_KEYS, EngineSettings, check_snapshot, read_engine_settings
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
    "MAX_FILE_BYTES", "STORE_KEYS", "EngineSettings", "Reader", "Value", "check_snapshot", "one_of",
    "parsed_by", "read_engine_settings", "read_fields", "read_limiter", "read_switch", "read_yaml",
    "suggestion",
]  # fmt: skip
