"""The settings that decide: the limiters and their store. A server adds those of its listeners."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Final, Literal

from ratelimit._base import BadValueError, ManualClock, quoted
from ratelimit._config.limiters import read_limiter
from ratelimit._config.values import Reader, Value, parsed_by, read_fields, read_switch, read_yaml
from ratelimit._core import SHORTEST_TIME, Limit, parse_duration, parse_whole_number, whole
from ratelimit._store_urls import SQLITE_SCHEME, open_url
from ratelimit._stores import ErrorHandler, MemoryStore, SnapshotStore, Store

_MAX_STORE_TIMEOUT: Final = 60
_OTHER_NAMES: Final = {
    **dict.fromkeys(("redis", "redis_url", "store_url", "storage", "storage_uri", "url"), "store"),
    **dict.fromkeys(("prefix", "key_prefix"), "store_prefix"),
    "timeout": "store_timeout",
}
"""What `RedisStore` and other packages call these settings."""


@dataclass(frozen=True)
class EngineSettings:
    limiters: Mapping[str, Limit]
    store: str = field(default="memory", repr=False)  # A URL can hold a password.
    store_timeout: float = 0.25
    store_prefix: str = "ratelimit"
    max_keys: int = 1_000_000
    top_keys: bool = field(default=True, kw_only=True)
    snapshot: Path | None = field(default=None, kw_only=True)

    def open_store(self, clock: ManualClock | None = None, on_error: ErrorHandler | None = None) -> Store:
        if self.snapshot:
            return SnapshotStore(self.snapshot, self.max_keys, clock, on_error)
        if self.store == "memory":
            return MemoryStore(max_keys=self.max_keys, clock=clock)
        if clock is not None:
            raise BadValueError("a shared store keeps its own time, so a clock needs store='memory'")
        return open_url(
            self.store,
            prefix=self.store_prefix,
            timeout=self.store_timeout,
            on_error=on_error,
            max_keys=self.max_keys,
        )


def read_engine_settings(
    config: str | PathLike[str] | Mapping[str, Any],
    store: str | None,
    snapshot: str | PathLike[str] | Literal[False] | None = None,
) -> EngineSettings:
    """Read a server's file, or a mapping like it. `store` and `snapshot` replace those that it names."""
    top = (
        Value.from_data("the configuration", config)
        if isinstance(config, Mapping)
        else read_yaml(Path(config))
    )
    known, fields = ("limiters", *STORE_KEYS), top.entries()
    for name in fields.keys() - known:
        # Other keys are a server's. A misspelt `store` must not pass for one: each process would count alone.
        close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75)
        if meant := _OTHER_NAMES.get(name.lower()) or next(iter(close), None):
            raise fields[name].error(f"unknown key; did you mean {meant!r}?")
    if store is not None:
        fields["store"] = Value.from_text("store", store)
    if snapshot is False:
        fields.pop("snapshot", None)
    elif snapshot is not None:
        fields["snapshot"] = Value.from_text("snapshot", fspath(snapshot))
    if not (limiters := fields["limiters"].entries() if "limiters" in fields else {}):
        raise top.error("names no limiter; add one under `limiters`, such as `api: 100/minute`")
    settings = EngineSettings(
        {name: read_limiter(name, value) for name, value in limiters.items()},
        **read_fields({key: fields[key] for key in STORE_KEYS if key in fields}, STORE_KEYS),
    )
    check_snapshot(settings, fields)
    return settings


def check_snapshot(settings: EngineSettings, values: Mapping[str, Value]) -> None:
    """`values` are those from which the settings were read."""
    if settings.snapshot and settings.store != "memory":
        raise values["snapshot"].error(
            "only the memory store has a snapshot, and this store keeps its own data; "
            "remove one of the two settings"
        )


def _parse_store(text: str) -> str:
    if text.lower() == "memory":
        return "memory"
    if "://" not in text:
        raise ValueError(
            "not a store; write `memory`, or a URL such as redis://localhost:6379/0 or sqlite:///limits.db"
        )
    open_url(text)
    return text


def _read_store(value: Value) -> str:
    """A relative path starts at its file's folder, as every path of a configuration does."""
    text = value.parsed(_parse_store)
    if text.lower().startswith(SQLITE_SCHEME):
        return f"{SQLITE_SCHEME}{value.beside(text[len(SQLITE_SCHEME) :])}"
    return text


def _read_snapshot(value: Value) -> Path | None:
    if (word := value.text().lower()) in ("on", "true", "yes"):
        raise value.error("name a file, such as limits.snapshot, or write `off`")
    return None if word in ("off", "false", "no") else value.path_on_disk()


def _parse_store_timeout(text: str) -> float:
    seconds = parse_duration(text).seconds
    if seconds < SHORTEST_TIME:
        raise ValueError(f"{quoted(text)} is too short; use at least 1ms, such as 250ms")
    if seconds > _MAX_STORE_TIMEOUT:
        raise ValueError(f"{quoted(text)} is too long; use at most {_MAX_STORE_TIMEOUT}s, such as 250ms")
    return seconds


STORE_KEYS: Final[dict[str, Reader]] = {
    "store": _read_store,
    "store_timeout": parsed_by(_parse_store_timeout),
    "store_prefix": Value.text,
    "max_keys": parsed_by(lambda text: whole(parse_whole_number(text), "max_keys")),
    "top_keys": read_switch,
    "snapshot": _read_snapshot,
}
