"""Tells which variables of envoyproxy/ratelimit have no effect here, so that none is dropped in silence."""

import re
from collections.abc import Iterator, Mapping
from typing import Final

# None of these changes a decision. Each gets a warning unless it is unset, false or 0.
_REASONS: Final = {
    "PROMETHEUS_MAPPER_YAML": "metrics have the default names",
    "TRACING_ENABLED": "set RATELIMIT_TRACING=true and the OTEL_* variables instead",
    "REDIS_PERSECOND": "limits by the second are counted in the one Redis, with the others",
    "REDIS_POOL_SIZE": "calls to Redis are batched",
    "REDIS_PIPELINE_WINDOW": "calls to Redis are batched",
    "REDIS_PIPELINE_LIMIT": "calls to Redis are batched",
    "REDIS_TIMEOUT": "RATELIMIT_STORE_TIMEOUT bounds each call to Redis",
    "EXPIRATION_JITTER_MAX_SECONDS": "counters expire without jitter",
}

_ITS_PREFIXES: Final = re.compile(
    r"(BACKEND|CACHE_KEY|CONFIG_GRPC|DOG_STATSD|EXPIRATION|GRPC_(CLIENT|MAX|SERVER)|LIMIT|LOCAL_CACHE|MEMCACHE"
    r"|NEAR_LIMIT|PROMETHEUS|REDIS|RUNTIME|SANITIZE|STATSD?|TRACING|USE|XDS_CLIENT|\w+_RATE_LIMIT)_"
)
_KNOWN: Final = re.compile(
    r"""
    BACKEND_TYPE | CACHE_KEY_PREFIX | LOCAL_CACHE_SIZE_IN_BYTES | NEAR_LIMIT_RATIO | STATS_FLUSH_INTERVAL
    | CONFIG_GRPC_XDS_(NODE_(ID|METADATA) | CLIENT_(ADDITIONAL_HEADERS|TLS_CERT|TLS_KEY)
        | SERVER_(URL|CONNECT_RETRY_INTERVAL|USE_TLS|TLS_CACERT|TLS_SAN))
    | DOG_STATSD_MOGRIFIER_.+_(PATTERN|NAME|TAGS)
    | GRPC_(CLIENT_TLS_(CACERT|SAN) | MAX_CONNECTION_AGE(_GRACE)? | SERVER_(USE_TLS|TLS_CERT|TLS_KEY))
    | LIMIT_(RESPONSE_HEADERS_ENABLED | (LIMIT|REMAINING|RESET)_HEADER)
    | PROMETHEUS_(ADDR|PATH) | STATSD_(HOST|PORT|PROTOCOL)
    | REDIS_(AUTH|SENTINEL_AUTH|HEALTH_CHECK_ACTIVE_CONNECTION|SOCKET_TYPE|TYPE|URL)
    | REDIS_TLS(_(CACERT|CLIENT_CERT|CLIENT_KEY|SKIP_HOSTNAME_VERIFICATION))?
    | RUNTIME_(ROOT|SUBDIRECTORY|APPDIRECTORY|IGNOREDOTFILES|WATCH_ROOT)
    | USE_(CALENDAR_(MONTH|YEAR)_RATE_LIMIT | DOG_STATSD(_MOGRIFIERS)? | PROMETHEUS | STATSD)
    | WEEK_RATE_LIMIT_RESET_DAY | YEAR_RATE_LIMIT_START_MONTH
    | XDS_CLIENT_(MAX_MSG_SIZE_IN_BYTES | BACKOFF_(INITIAL_INTERVAL|MAX_INTERVAL|RANDOM_FACTOR|JITTER))
    # Kubernetes sets these for each Service, such as one named redis.
    | .+_(SERVICE_HOST | SERVICE_PORT(_.+)? | PORT_[0-9]+_(TCP|UDP|SCTP).*)
    """,
    re.VERBOSE,
)


def warnings_of_ignored(environ: Mapping[str, str]) -> Iterator[str]:
    """No value is repeated, because it may be a password."""
    for name, text in environ.items():
        if name in _REASONS:
            if text.strip().lower() not in ("false", "f", "0"):
                yield f"{name} is ignored: {_REASONS[name]}"
        elif _ITS_PREFIXES.match(name) and not _KNOWN.fullmatch(name):
            is_service_link = name.endswith("_PORT") and "://" in text
            if not is_service_link:
                yield f"{name} is ignored: this server does not know it"
