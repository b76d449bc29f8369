"""Logs on standard error. A record is one line, whatever its message holds."""

import json
import logging
from datetime import UTC, datetime
from typing import Final


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {record.levelname} {super().format(record)}"
        return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps(
            {"time": time, "level": record.levelname.lower(), "message": super().format(record)}
        )


FORMATTERS: Final[dict[str, logging.Formatter]] = {"text": _Text(), "json": _Json()}


def start_logging(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATTERS[form])
    ours = logging.getLogger("ratelimit")
    ours.setLevel(level.upper())
    # Libraries get no debug level, because their debug output may hold secrets.
    logging.basicConfig(level=max(ours.level, logging.INFO), handlers=[handler])
