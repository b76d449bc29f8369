"""Decides each request of the logs in a store of its own, at the time that they give."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import chain
from operator import itemgetter
from time import time_ns
from typing import Final

from ratelimit._base import SECOND
from ratelimit._core import TAKE, Group, Kind, Rule, State, decide, expired_below
from ratelimit._engine import NamedCost, Planner
from ratelimit._stores import Overrides
from ratelimit_server._replay.errors import ReplayError
from ratelimit_server._replay.fields import HEADER, read_field_names
from ratelimit_server._replay.ledger import Ledger
from ratelimit_server._replay.logs import HELD_BACK, Entry, Logs, time_of
from ratelimit_server._replay.needs import PERIODS, Needs
from ratelimit_server._replay.report import LimiterTotals, Report
from ratelimit_server._replay.timeline import Timeline
from ratelimit_server._replay.trial import Trial

_FEWEST_SWEPT: Final = 10_000


class _Store:
    """It evicts no key, since that would hide denials."""

    def __init__(self, trial: Trial) -> None:
        self._planner = Planner(trial.limiters, Overrides(time_ns))
        self._states: dict[str, State] = {}
        self._sweep_at = _FEWEST_SWEPT

    def get(self, kind: Kind, name: str) -> State | None:
        return self._states.get(name)

    def put(self, kind: Kind, name: str, state: State, rule: Rule | None = None) -> None:
        self._states[name] = state

    def delete(self, kind: Kind, name: str) -> None:
        self._states.pop(name, None)

    def decide(self, batch: Sequence[Entry]) -> tuple[list[int], list[tuple[int, NamedCost]]]:
        """Return the times of the denied requests, and each cost that did not fit, after its time."""
        times, denials = [], []
        for now, costs in filter(itemgetter(1), batch):
            (outcome,) = decide(self, [Group(self._planner.charges(costs, TAKE, ""))], now)
            verdicts = zip(costs, outcome.verdicts, strict=True)
            if refused := [(now, cost) for cost, verdict in verdicts if not verdict.allowed]:
                times.append(now)
                denials += refused
        if len(self._states) >= self._sweep_at:
            bound = expired_below(time_of(batch[-1]))
            self._states = {name: state for name, state in self._states.items() if not state < bound}
            self._sweep_at = max(2 * len(self._states), _FEWEST_SWEPT)
        return times, denials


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
    """`size` is how many of the denied keys to list. `on_read` is told of the progress."""
    logs = Logs(trial, read_field_names(fields), time_format, on_read)
    try:
        with closing(Ledger()) as ledger:
            replay = _Replay(trial, ledger, suggest=suggest)
            for batch in logs.in_order(paths):
                replay.add(batch)
            return replay.report(logs, size)
    except sqlite3.OperationalError as error:
        raise ReplayError(f"cannot keep the keys' totals in a temporary file: {error}; set TMPDIR") from None
