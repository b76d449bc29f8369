"""Applies single charges: to a key's counter, and to its block."""

from ratelimit._core.algorithms.sliding_log import SLIDING_LOG
from ratelimit._core.algorithms.step import BLOCK, FORCE, LATEST, LOOK, LOWER, TAKE, UNBLOCK, Mode
from ratelimit._core.charges import Charge
from ratelimit._core.deciding.transaction import Kind, Transaction, expired_below
from ratelimit._core.limit import Limit
from ratelimit._core.verdicts import Reason, Verdict, named, never


class Counters:
    def __init__(self, transaction: Transaction, now: int) -> None:
        self._transaction, self._now, self._expired = transaction, now, expired_below(now)

    def step(self, charge: Charge, n: int, mode: Mode) -> Verdict:
        """Apply one charge, with that n and mode."""
        limit, key, at = charge.limit, charge.key, charge.at
        if n > limit.rule.capacity and mode.asks:
            self._count(limit, key, 0, LOOK, at)  # A key that keeps asking is in use, and is evicted last.
            return never(limit.rule.capacity)
        if mode is LOWER:
            n = max(self._count(limit, key, 0, LOOK, at).left - n, 0)
            mode = FORCE if n else LOOK
        blocked_for = self._block(charge, mode) if limit.block_prefix else 0
        if mode.is_about_block:
            reason: Reason | None = "blocked" if blocked_for else None
            return self._count(limit, key, 0, LOOK, at)._replace(
                allowed=not reason, wait=blocked_for, reason=reason
            )
        if not blocked_for or mode.gives_back:
            return self._count(limit, key, n, mode, at)
        verdict = self._count(limit, key, n, LOOK if mode is TAKE else mode, at)
        wait = max(verdict.wait, blocked_for)
        reset = self._now + wait if limit.rule.algorithm is SLIDING_LOG else verdict.reset
        return Verdict(False, verdict.limit, min(verdict.left, 0), wait, reset, "blocked")

    def _block(self, charge: Charge, mode: Mode) -> int:
        """Return for how long the key is blocked, after any change that the mode asks for."""
        state = self._transaction.get("block", name := charge.limit.block_prefix + charge.key)
        left = max(int.from_bytes(state) - self._now, 0) if state else 0
        if mode is BLOCK and charge.block_for > left:
            self._transaction.put("block", name, (self._now + charge.block_for).to_bytes(8))
            return charge.block_for
        if mode is UNBLOCK:
            self._transaction.delete("block", name)
            return 0
        return left

    def _count(self, limit: Limit, key: str, n: int, mode: Mode, at: int) -> Verdict:
        transaction, rule, name = self._transaction, limit.rule, limit.key_prefix + key
        kind: Kind = "held" if limit.is_concurrency else "counter"
        if (old := transaction.get(kind, name)) is None and limit.former:
            self._take_over(limit, limit.former, key)
            old = transaction.get(kind, name)
        verdict, new = rule.algorithm.step(rule, old, self._now, n, mode, at)
        if new is not None:
            if new >= self._expired:
                transaction.put(kind, name, new, rule)
            elif old is not None:
                transaction.delete(kind, name)
        return named(verdict)

    def _take_over(self, limit: Limit, former: Limit, key: str) -> None:
        transaction, mark = self._transaction, limit.taken_prefix + key
        state = transaction.get("counter", former.key_prefix + key)
        if not state or state < self._expired or (transaction.get("counter", mark) or b"") >= self._expired:
            return
        ends = bytes(state[:8])
        usage = named(former.rule.algorithm.step(former.rule, state, self._now, 0, LOOK, LATEST)[0])
        new = limit.rule.algorithm.step(limit.rule, None, self._now, usage.limit - usage.left, FORCE, 0)[1]
        if new and new >= self._expired:
            transaction.put("counter", mark, max(ends, bytes(new[:8])))
            transaction.put("counter", limit.key_prefix + key, new, limit.rule)
