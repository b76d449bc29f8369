"""The page that Prometheus reads: every worker's counts, added up."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from ratelimit_server._metrics import RULE_STATS, Samples

CONTENT_TYPE: Final = CONTENT_TYPE_PLAIN_0_0_4


class _Family(NamedTuple):
    kind: str
    text: str
    labels: tuple[str, ...] = ()


_REFERENCE: Final = "As in envoyproxy/ratelimit"
_ENVOY_METHOD: Final = "RateLimitService/ShouldRateLimit"

_FAMILIES: Final = {
    "ratelimit_decisions_total": _Family("counter", "Verdicts of each limiter", ("limiter", "result")),
    "ratelimit_degraded_total": _Family("counter", "Verdicts that a failure policy gave", ("limiter",)),
    "ratelimit_call_duration_seconds": _Family("histogram", "Time to answer a call", ("method",)),
    "ratelimit_call_errors_total": _Family("counter", "Calls that ended in an error", ("method", "code")),
    "ratelimit_shed_total": _Family("counter", "Requests that found the queue for the store full"),
    "ratelimit_store_duration_seconds": _Family("histogram", "Time that a decision waited for the store"),
    "ratelimit_store_errors_total": _Family("counter", "Requests that the store could not carry out"),
    "ratelimit_breaker_open": _Family("gauge", "Workers that take this Redis to be down", ("node",)),
    "ratelimit_keys": _Family("gauge", "Keys held in the server's memory"),
    "ratelimit_evictions_total": _Family("counter", "Keys forgotten at max_keys while they had usage"),
    "ratelimit_reloads_total": _Family("counter", "Reloads of the configuration", ("result",)),
    "ratelimit_task_crashes_total": _Family("counter", "Crashes of background tasks", ("task",)),
    # These count, but a counter's name would get a `_total` that existing dashboards do not ask for.
    **{
        f"ratelimit_service_rate_limit_{stat}": _Family("unknown", _REFERENCE, ("domain", "key1", "key2"))
        for stat in RULE_STATS
    },
    "ratelimit_service_total_requests": _Family("unknown", _REFERENCE, ("grpc_method",)),
    "ratelimit_service_response_time_seconds": _Family("histogram", _REFERENCE, ("grpc_method",)),
    "ratelimit_service_should_rate_limit_error": _Family("unknown", _REFERENCE, ("err_type",)),
    "ratelimit_service_config_load_success": _Family("unknown", _REFERENCE),
    "ratelimit_service_config_load_error": _Family("unknown", _REFERENCE),
}


def _family_of(sample: str) -> str:
    return sample if sample in _FAMILIES else sample.rpartition("_")[0]


def _under_reference_names(samples: Samples) -> Samples:
    errors = "ratelimit_service_should_rate_limit_error"
    renamed: Samples = {
        ("ratelimit_service_config_load_success",): samples["ratelimit_reloads_total", "success"] + 1,
        ("ratelimit_service_config_load_error",): samples["ratelimit_reloads_total", "error"],
        (errors, "redis_error"): 0,
        (errors, "service_error"): 0,
    }
    for (name, *labels), value in samples.items():
        if name == "ratelimit_call_errors_total" and labels[0] == _ENVOY_METHOD:
            renamed[errors, "redis_error" if labels[1] == "UNAVAILABLE" else "service_error"] += value
        elif name.startswith("ratelimit_call_duration") and labels[0] == _ENVOY_METHOD:
            part = name.rpartition("_")[2]
            renamed[f"ratelimit_service_response_time_seconds_{part}", "ShouldRateLimit", *labels[1:]] = value
            if part == "count":
                renamed["ratelimit_service_total_requests", "ShouldRateLimit"] = value
    return renamed


class _Collected(NamedTuple):
    samples: Samples

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        for (sample, *values), value in self.samples.items():
            family = _FAMILIES[name := _family_of(sample)]
            if name not in metrics:
                metrics[name] = Metric(name.removesuffix("_total"), family.text, family.kind)
            labels = {
                label: text for label, text in zip((*family.labels, "le"), values, strict=False) if text
            }
            metrics[name].add_sample(sample, labels, value)
        return iter(metrics.values())


class Exposition:
    """With a `directory`, each worker leaves its counts there, and any of them can answer for all."""

    def __init__(self, measure: Callable[[], Samples], directory: Path | None, worker: int) -> None:
        self._measure = measure
        self._file = directory / f"{worker}.json" if directory else None
        # A replacement counts on from its predecessor, or the sums would fall.
        inherited = _read(self._file) if self._file and self._file.exists() else {}
        self._inherited = {
            key: n for key, n in inherited.items() if _FAMILIES[_family_of(key[0])].kind != "gauge"
        }

    def publish(self) -> None:
        """A full disk must not stop the server. It fails the scrapes, which is how it gets noticed."""
        with suppress(OSError):
            self._write()

    def _write(self) -> None:
        if self._file:
            draft = self._file.with_suffix(".draft")
            draft.write_text(json.dumps(list(_sum(self._measure(), self._inherited).items())))
            draft.replace(self._file)

    def page(self, *, for_envoy: bool) -> bytes:
        # Only published counts are shown, so that the next scrape cannot see fewer through another worker.
        self._write()
        samples = _sum(*map(_read, self._file.parent.glob("*.json"))) if self._file else self._measure()
        return generate_latest(
            _Collected(samples | _under_reference_names(samples) if for_envoy else samples)
        )


def _read(file: Path) -> Samples:
    return {tuple(key): value for key, value in json.loads(file.read_text())}


def _sum(*parts: Samples) -> Samples:
    total: Counter[tuple[str, ...]] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
