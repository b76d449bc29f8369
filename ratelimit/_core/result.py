"""Answers: the plain tuple that the core passes around, and the objects that users get."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from ratelimit._base import SECOND, RateLimitExceededError, StoreError


class Failure(NamedTuple):
    """Why a failure policy answered. `closed` says that its answer was a refusal to decide."""

    error: StoreError
    closed: bool


Verdict: TypeAlias = tuple[bool, int, int, int, int, Failure | None]
"""(allowed, limit, left, wait, reset, failure), a bare tuple because every decision makes one.

`left` is negative in debt. `wait` and `reset` are microseconds, and 0 when there is none.
"""


def never(limit: int) -> Verdict:
    """The verdict on a cost that no amount of waiting makes fit."""
    return False, limit, 0, 0, 0, None


def tightest(verdicts: Sequence[Verdict]) -> Verdict:
    """One verdict for limits that must all agree: the last to open, or else the nearest to closing."""
    if len(verdicts) == 1:
        return verdicts[0]
    denials = [verdict for verdict in verdicts if not verdict[0]]
    if hopeless := [denial for denial in denials if not denial[3]]:
        return min(hopeless, key=lambda verdict: verdict[1])
    scarcest = min(verdicts, key=lambda verdict: verdict[2])
    allowed, limit, _, wait, reset, _ = max(denials, key=lambda verdict: verdict[3], default=scarcest)
    failures = (verdict[5] for verdict in verdicts if verdict[5])
    failure = max(failures, key=lambda failure: failure.closed, default=None)
    return allowed, limit, scarcest[2], wait, reset, failure


class Result:
    """The answer to a check or a take. Immutable, and true exactly when allowed."""

    __slots__ = ("_verdict",)

    _verdict: Verdict

    def __init__(
        self,
        allowed: bool,
        limit: int,
        remaining: int = 0,
        retry_after: float = 0.0,
        reset_at: float | None = None,
        degraded: bool = False,
    ) -> None:
        failure = Failure(StoreError("the store could not be asked"), closed=False) if degraded else None
        wait, reset = round(retry_after * SECOND), round((reset_at or 0) * SECOND)
        self._verdict = allowed, limit, remaining, wait, reset, failure

    @property
    def allowed(self) -> bool:
        """Whether the request may happen."""
        return self._verdict[0]

    @property
    def limit(self) -> int:
        """The burst, the capacity or the window's limit."""
        return self._verdict[1]

    @property
    def remaining(self) -> int:
        """Whole units left now: after the charge on an allowed take, otherwise untouched."""
        return max(self._verdict[2], 0)

    @property
    def retry_after(self) -> float:
        """Seconds until the same call fits. 0 when allowed, or when waiting cannot help."""
        return self._verdict[3] / SECOND

    @property
    def reset_at(self) -> float | None:
        """When the window resets, in Unix seconds. None where the algorithm has no such time."""
        return self._verdict[4] / SECOND or None

    @property
    def degraded(self) -> bool:
        """Whether the failure policy answered, because the store could not be asked."""
        return self._verdict[5] is not None

    def _fields(self) -> dict[str, object]:
        names = "allowed", "limit", "remaining", "retry_after", "reset_at", "degraded"
        return {name: getattr(self, name) for name in names}

    def __bool__(self) -> bool:
        return self._verdict[0]

    def __eq__(self, other: object) -> bool:
        return self._fields() == other._fields() if isinstance(other, Result) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._fields().values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._fields().items())
        return f"{type(self).__name__}({fields})"


def result_of(verdict: Verdict) -> Result:
    result = object.__new__(Result)
    result._verdict = verdict
    return result


def exceeded(denial: Result) -> RateLimitExceededError:
    advice = f"retry in {denial.retry_after:.3f} s" if denial.retry_after else "this cost can never fit"
    error = RateLimitExceededError(f"rate limit exceeded; {advice}")
    error.result = denial
    return error


class MultiResult(Result):
    """The answer to an all-or-nothing group. The fields of `Result` describe its tightest limit."""

    __slots__ = ("_names", "_verdicts")

    def __init__(self, names: Iterable[str], verdicts: Sequence[Verdict]) -> None:
        self._names = tuple(names)
        self._verdicts = verdicts
        self._verdict = tightest(verdicts)

    @property
    def degraded(self) -> bool:
        """Whether a failure policy answered for any charge."""
        return any(verdict[5] for verdict in self._verdicts)

    @property
    def results(self) -> tuple[Result, ...]:
        """A result for each charge, in order. On a denial, each is that limit's own, uncharged."""
        return tuple(map(result_of, self._verdicts))

    @property
    def denied_by(self) -> tuple[str, ...]:
        """The names of the limiters that refused, in order."""
        pairs = zip(self._names, self._verdicts, strict=True)
        return tuple(dict.fromkeys(name for name, verdict in pairs if not verdict[0]))

    def _fields(self) -> dict[str, object]:
        return {**super()._fields(), "denied_by": self.denied_by, "results": self.results}
