"""Decides each request of the logs in a memory store of its own, whose clock is theirs."""

import gc
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import chain
from operator import itemgetter
from typing import Final

from ratelimit._base import SECOND
from ratelimit._core import TAKE, Group
from ratelimit._engine import NamedCost, Planner
from ratelimit._stores import MemoryBackend
from ratelimit_server._replay.errors import ReplayError
from ratelimit_server._replay.fields import HEADER, read_field_names
from ratelimit_server._replay.ledger import Ledger
from ratelimit_server._replay.logs import HELD_BACK, Entry, Logs, time_of
from ratelimit_server._replay.needs import PERIODS, Needs
from ratelimit_server._replay.report import LimiterTotals, Report
from ratelimit_server._replay.timeline import Timeline
from ratelimit_server._replay.trial import Trial

_MAX_KEYS: Final = 10**12
"""No key is evicted, since that would hide denials."""
_FEWEST_SWEPT: Final = 10_000
_NEVER: Final = 2**63
_OBJECTS_BETWEEN_COLLECTIONS: Final = 500_000
"""By default, the garbage collector spends a tenth of the time on the requests that are held back."""


class _Store:
    def __init__(self, trial: Trial) -> None:
        self._now = 0
        self._backend = backend = MemoryBackend(_MAX_KEYS, lambda: self._now * 1000)
        self._planner = Planner(trial.limiters, backend.overrides)
        self._takes = {name: backend.shortcut(limiter) for name, limiter in trial.limiters.items()}
        # A store sweeps every few seconds of its clock, which in a quiet log is after every line.
        backend.counters.sweep_due, self._sweep_at = _NEVER, _FEWEST_SWEPT

    def decide(self, batch: Iterable[Entry]) -> tuple[list[int], list[tuple[int, NamedCost]]]:
        """The times of the denied requests, and each cost that did not fit, after its time."""
        times, denials, takes = [], [], self._takes
        for self._now, costs in batch:
            if len(costs) == 1:
                name, key, n = cost = costs[0]
                if not takes[name](key, n, TAKE):
                    times.append(self._now)
                    denials.append((self._now, cost))
            elif costs:
                (outcome,) = self._backend.decide_now([Group(self._planner.charges(costs, TAKE, ""))])
                verdicts = zip(costs, outcome.verdicts, strict=True)
                if refused := [(outcome.at, cost) for cost, verdict in verdicts if not verdict.allowed]:
                    times.append(self._now)
                    denials += refused
        self._sweep()
        return times, denials

    def _sweep(self) -> None:
        counters = self._backend.counters
        if counters.size >= self._sweep_at:
            counters.sweep_due = 0
            while self._backend.sweep():
                pass
            counters.sweep_due, self._sweep_at = _NEVER, max(2 * counters.size, _FEWEST_SWEPT)


class _Replay:
    def __init__(self, trial: Trial, ledger: Ledger, *, suggest: bool) -> None:
        self._trial, self._ledger, self._store, self._timeline = trial, ledger, _Store(trial), Timeline()
        self._needs = [
            Needs(limiter, period, ledger)
            for limiter in trial.limiters.values()
            for period in PERIODS
            if suggest
        ]
        self._late = self._unmatched = 0

    def add(self, batch: list[Entry]) -> None:
        for index, (time, costs) in enumerate(batch):
            if time >= self._timeline.last:
                break
            batch[index] = self._timeline.last, costs
            self._late += 1
        denied_times, denials = self._store.decide(batch)
        self._timeline.add(list(map(time_of, batch)), denied_times)
        charged = list(filter(None, map(itemgetter(1), batch)))
        self._unmatched += len(batch) - len(charged)
        self._ledger.add(chain.from_iterable(charged), denials)
        if self._needs:
            self._measure(batch)

    def _measure(self, batch: list[Entry]) -> None:
        times: dict[str, dict[str, list[int]]] = {name: defaultdict(list) for name in self._trial.limiters}
        for time, costs in batch:
            for name, key, _ in costs:
                times[name][key].append(time)
        for needs in self._needs:
            needs.add(times[needs.limiter].items(), self._timeline.last)

    def report(self, logs: Logs, size: int) -> Report:
        ledger, timeline, intervals = self._ledger, self._timeline, self._timeline.intervals()
        totals = {
            name: LimiterTotals(name, one.text, one.rule.name, one.shadow, *ledger.totals(name))
            for name, one in self._trial.limiters.items()
        }
        keys, keys_denied = ledger.keys()
        return Report(
            title=self._trial.title,
            requests=sum(interval.requests for interval in intervals),
            denied=sum(interval.denied for interval in intervals),
            keys=keys,
            keys_denied=keys_denied,
            skipped=logs.skipped,
            unmatched=self._unmatched,
            late=self._late,
            first_at=None if timeline.first is None else timeline.first / SECOND,
            last_at=None if timeline.first is None else timeline.last / SECOND,
            limiters=list(totals.values()),
            most_denied=ledger.most_denied(size),
            interval=timeline.width,
            timeline=intervals,
            suggestions=[
                one for needs in self._needs for one in needs.suggestions(totals[needs.limiter].keys)
            ],
            first_skipped=logs.first_skipped,
            warnings=self._warnings() if intervals else [],
        )

    def _warnings(self) -> list[str]:
        warnings = [
            f"No request has the header {name}, so keys that use it fall back on the logged address. "
            f"In JSON or CSV, name it with --field {HEADER}{name}=NAME."
            for name in sorted(self._trial.unseen_headers)
        ]
        if self._late:
            warnings.append(
                f"{self._late:,} of the requests came more than {HELD_BACK:,} lines out of order, and were "
                "decided later than they were made. Sort the log by time, oldest first."
            )
        return warnings


def replay_logs(
    paths: Sequence[str],
    trial: Trial,
    *,
    fields: Iterable[str] = (),
    time_format: str | None = None,
    suggest: bool = False,
    size: int = 10,
    on_read: Callable[[int], None] = lambda _: None,
) -> Report:
    """`size` is how many of the denied keys to list. `on_read` is told of the bytes as they are read."""
    logs = Logs(trial, read_field_names(fields), time_format, on_read)
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with closing(Ledger()) as ledger:
            replay = _Replay(trial, ledger, suggest=suggest)
            for batch in logs.in_order(paths):
                replay.add(batch)
            return replay.report(logs, size)
    except sqlite3.OperationalError as error:
        raise ReplayError(f"cannot keep the keys' totals in a temporary file: {error}; set TMPDIR") from None
    finally:
        gc.set_threshold(*thresholds)
