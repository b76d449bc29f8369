"""The server's settings, merged from flags, RATELIMIT_* variables and a file, in that order of strength."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ratelimit._address import parse_address
from ratelimit._algorithms.step import Rule
from ratelimit._charges import Limit
from ratelimit._rule import ALGORITHM_NAMES, build_rule, whole
from ratelimit._text import quoted
from ratelimit_server._envoy.environment import Environment
from ratelimit_server._envoy.rule_files import load_rules
from ratelimit_server._envoy.rules import EnvoySettings
from ratelimit_server._errors import ConfigError
from ratelimit_server._extras import is_installed
from ratelimit_server._limit_text import Rate, parse_duration, parse_limit, parse_number, parse_whole_number
from ratelimit_server._logs import FORMATS, LEVELS
from ratelimit_server._settings import (
    LONGEST_CONNECTION_AGE,
    SHORTEST_CONNECTION_AGE,
    LimiterConfig,
    Settings,
    Sources,
)
from ratelimit_server._tls import certificates_of
from ratelimit_server._token_config import read_tokens, token_files
from ratelimit_server._yaml import Value, read_yaml

__all__ = ["LimiterConfig", "Settings", "load_settings"]

_VARIABLE_PREFIX = "RATELIMIT_"
_SHORTEST_TIME = 0.001
_MAX_STORE_TIMEOUT = 60
_MAX_WORKERS = 256
_MAX_DRAIN_DELAY = 300
_CALENDAR_UNITS = ("week", "month", "year")


def load_settings(
    config: Path | None = None,
    limits: Iterable[str] = (),
    flags: Mapping[str, str | None] | None = None,
    environ: Mapping[str, str] = os.environ,
    envoy_env: bool = False,
) -> Settings:
    """Merge and check everything, or raise ConfigError. The only I/O is reading files.

    `limits` are NAME=LIMIT texts. `flags` maps a key of the file to its flag's text, or to None.
    With `envoy_env`, the variables of envoyproxy/ratelimit settle what all of those leave open.
    """
    sources = Sources(config, tuple(limits), dict(flags or {}), dict(environ), envoy_env)
    # An empty variable counts as unset, which is how container manifests leave one out.
    variables = {name: Value.from_text(name, text) for name, text in environ.items() if text.strip()}
    if config is None and (named := variables.get(f"{_VARIABLE_PREFIX}CONFIG")):
        config = Path(named.text())

    from_file = read_yaml(config).fields(["limiters", "tokens", *_SETTING_KEYS]) if config else {}
    from_variables = {
        key: value for key in _SETTING_KEYS if (value := variables.get(_VARIABLE_PREFIX + key.upper()))
    }
    from_flags = {
        key: Value.from_text("--" + key.replace("_", "-"), text)
        for key, text in sources.flags.items()
        if text is not None
    }

    limiters = from_file.pop("limiters").entries() if "limiters" in from_file else {}
    if listed := variables.get(f"{_VARIABLE_PREFIX}LIMIT"):
        limiters |= _named_limits(listed.source, filter(str.strip, listed.text().split(";")))
    limiters |= _named_limits("--limit", sources.limits)

    tokens = from_file.pop("tokens", None)
    values = from_file | from_variables | from_flags
    inherited = Environment(environ) if envoy_env else None
    settings = Settings(
        limiters={name: _read_limiter(name, value) for name, value in limiters.items()},
        tokens=read_tokens(tokens, environ, limiters) if tokens else (),
        files=(config, *(token_files(tokens) if tokens else ())) if config else (),
        sources=sources,
        **_read(values, _SETTING_KEYS),
        **(inherited.settings(given=values) if inherited else {}),
    )
    certificates_of(settings)
    if settings.envoy_config:
        settings = _with_envoy_rules(settings, settings.envoy_config, inherited)
    elif not settings.limiters:
        raise ConfigError(
            f"nothing to serve: {f'{config} names no limiter' if config else 'no limiter is configured'}. "
            "The shortest command that works is:\n\n    ratelimit serve --limit api=100/minute"
        )
    if settings.workers > 1 and (obstacle := _obstacle_to_workers(settings)):
        raise values["workers"].error(obstacle)
    return settings


def _with_envoy_rules(settings: Settings, path: Path, inherited: Environment | None) -> Settings:
    switches = inherited.switches() if inherited else EnvoySettings()
    rules = load_rules(path, settings.limiters, **(inherited.rule_options() if inherited else {}))
    warnings = (*(inherited.warnings if inherited else ()), *rules.warnings)
    return replace(settings, envoy=replace(switches, domains=rules.domains), warnings=warnings)


def _obstacle_to_workers(settings: Settings) -> str | None:
    if settings.store == "memory":
        return (
            "with the memory store each worker would count alone, and together they would admit "
            f"{settings.workers} times the limit; name a Redis with --store, or use one worker"
        )
    if any(address.startswith("unix:") for address in settings.addresses.values()):
        return "workers cannot share a Unix socket; listen on HOST:PORT, or use one worker"
    if sys.platform != "linux":
        return "only Linux spreads a port's connections over processes; use one worker"
    return None


def _named_limits(source: str, texts: Iterable[str]) -> dict[str, Value]:
    limits: dict[str, Value] = {}
    for text in texts:
        name, equals, limit = (part.strip() for part in text.rpartition("="))
        if not (name and equals) or "=" in name:
            raise ConfigError(f"{source}: {quoted(text)} is not one NAME=LIMIT, such as api=100/minute")
        if name in limits:
            raise ConfigError(f"{source}: {quoted(name)} is repeated; keep one")
        limits[name] = Value.from_text(f"{source} {quoted(name)}", limit)
    return limits


def _read_limiter(name: str, value: Value) -> LimiterConfig:
    if not name.isprintable() or name != name.strip():
        raise value.error("the name holds an invisible character or an outer space; type it again")
    fields = {"limit": value} if value.is_scalar and not value.is_empty else value.fields(_LIMITER_KEYS)
    if "limit" not in fields:
        raise value.error(
            "the limit is missing; add one, indented under the name, such as `limit: 100/minute`"
        )
    options = _read(fields, _LIMITER_KEYS)
    if "local_share" in options and options.get("fail") != "local":
        raise fields["local_share"].error("applies only with `fail: local`; add that, or remove this key")

    rate, burst = options.pop("limit"), options.pop("burst", None)
    rule = _build_rule(options.pop("algorithm", "token_bucket"), rate, burst, fields)
    reset_role = options.pop("reset_role", "admin")
    with value.blamed():
        limit = Limit(name, rule, **options)
    return LimiterConfig(limit, str(rate) if burst is None else f"{rate}, burst {burst}", reset_role)


def _build_rule(algorithm: str, rate: Rate, burst: int | None, fields: Mapping[str, Value]) -> Rule:
    if rate.period.seconds < _SHORTEST_TIME:
        raise fields["limit"].error("the period is too short; use at least 1ms")
    if algorithm == "fixed_window" and rate.period.unit in _CALENDAR_UNITS:
        raise fields["limit"].error(
            f"a fixed window cannot follow the calendar's {rate.period.unit}s; "
            "write the period in days, such as 7d or 30d, or choose another algorithm"
        )
    try:
        with fields.get("burst", fields["limit"]).blamed():
            return build_rule(algorithm, rate.count, rate.period.seconds, burst)
    except ConfigError:
        # The burst is at fault only if the limit is sound without it.
        with fields["limit"].blamed():
            build_rule(algorithm, rate.count, rate.period.seconds)
        raise


def _parse_store(text: str) -> str:
    if text.lower() == "memory":
        return "memory"
    if "://" not in text:
        raise ValueError("not a store; write `memory`, or a URL such as redis://localhost:6379/0")
    from ratelimit.redis import RedisStore  # Loads redis-py, which the memory store can do without.

    RedisStore(text)
    return text


def _parse_store_timeout(text: str) -> float:
    seconds = parse_duration(text).seconds
    if seconds < _SHORTEST_TIME:
        raise ValueError(f"{quoted(text)} is too short; use at least 1ms, such as 250ms")
    if seconds > _MAX_STORE_TIMEOUT:
        raise ValueError(f"{quoted(text)} is too long; use at most {_MAX_STORE_TIMEOUT}s, such as 250ms")
    return seconds


def _parse_workers(text: str) -> int:
    count = parse_whole_number(text)
    if count > _MAX_WORKERS:
        raise ValueError(f"{quoted(text)} is too many; use at most {_MAX_WORKERS}, such as one for each core")
    return count


def _parse_connection_age(text: str) -> float:
    seconds = parse_duration(text).seconds
    if not SHORTEST_CONNECTION_AGE <= seconds <= LONGEST_CONNECTION_AGE:
        raise ValueError(f"{quoted(text)} is out of range; use from 100ms to 24h, such as 5m")
    return seconds


def _parse_drain_delay(text: str) -> float:
    seconds = 0.0 if re.fullmatch(r"0+ *(ms|s|m)?", text) else parse_duration(text).seconds
    if seconds > _MAX_DRAIN_DELAY:
        raise ValueError(f"{quoted(text)} is too long; use at most 5m, such as 5s")
    return seconds


def _parse_share(text: str) -> float:
    share = parse_number(text)
    if share > 1:
        raise ValueError(f"{quoted(text)} is more than the whole limit; use at most 1, such as 0.25")
    return float(share)


def _read_switch(value: Value) -> bool:
    return value.choice(("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")


def _read_tracing(value: Value) -> bool:
    if (wanted := _read_switch(value)) and not is_installed("otel"):
        raise value.error("tracing needs the extra `otel`; install this package as `.[otel]`, or turn it off")
    return wanted


def _parse_tcp_address(text: str) -> str:
    if text.startswith("unix:"):
        raise ValueError("only `listen` can be a Unix socket; write HOST:PORT")
    return parse_address(text)


_Reader = Callable[[Value], Any]


def _parsed_by(parse: Callable[[str], object]) -> _Reader:
    return lambda value: value.parsed(parse)


def _one_of(*choices: str) -> _Reader:
    return lambda value: value.choice(choices)


def _read(fields: Mapping[str, Value], readers: Mapping[str, _Reader]) -> dict[str, Any]:
    return {key: readers[key](value) for key, value in fields.items()}


# Each is a field of Settings, a key of the file and a RATELIMIT_* variable.
_SETTING_KEYS: dict[str, _Reader] = {
    "store": _parsed_by(_parse_store),
    "store_timeout": _parsed_by(_parse_store_timeout),
    "store_prefix": Value.text,
    "max_keys": _parsed_by(lambda text: whole(parse_whole_number(text), "max_keys")),
    "listen": _parsed_by(parse_address),
    "http_listen": _parsed_by(_parse_tcp_address),
    "workers": _parsed_by(_parse_workers),
    "max_connection_age": _parsed_by(_parse_connection_age),
    "drain_delay": _parsed_by(_parse_drain_delay),
    "envoy_config": Value.path_on_disk,
    "tls_cert": Value.path_on_disk,
    "tls_key": Value.path_on_disk,
    "tls_client_ca": Value.path_on_disk,
    "tls_client_san": Value.text,
    "tracing": _read_tracing,
    "log_level": _one_of(*LEVELS),
    "log_format": _one_of(*FORMATS),
}

# The first three make the rule. All others but the last are keyword arguments of Limit.
_LIMITER_KEYS: dict[str, _Reader] = {
    "limit": _parsed_by(parse_limit),
    "burst": _parsed_by(parse_whole_number),
    "algorithm": _one_of(*ALGORITHM_NAMES),
    "fail": _one_of("open", "closed", "local"),
    "local_share": _parsed_by(_parse_share),
    "shadow": _read_switch,
    "reset_role": _one_of("use", "admin"),
}
