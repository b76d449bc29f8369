"""A bounded table of states that never makes a caller wait for long."""

from collections.abc import Iterator, MutableMapping
from typing import Final, TypeAlias

from ratelimit._base import SECOND
from ratelimit._core import LATEST, LOOK, Rule, State
from ratelimit._stores.memory.eviction import victims

# Growing or sweeping a dict of this size takes well under a millisecond.
_SHARD_KEYS: Final = 4096
_MAX_SHARDS: Final = 4096
_SWEEP_CYCLE: Final = 5 * SECOND
# A shard's keys lie all over the heap. Dropping the last shard at once would unmap all of it, in 20 ms.
_MOST_DROPPED: Final = 1024

Shard: TypeAlias = MutableMapping[str, State]
"""A dict, or its stand-in while a snapshot is kept. So look it up afresh under the lock for each use."""


def expired_below(now: int) -> bytes:
    """States that sort below this have expired."""
    return (now + 1).to_bytes(8)


class Table:
    """Shards of states, each in order of use: a user pops a state and puts it back. Not thread-safe."""

    def __init__(self, max_keys: int) -> None:
        wanted = 1 if max_keys <= 2 * _SHARD_KEYS else min(max_keys // _SHARD_KEYS, _MAX_SHARDS)
        self.mask = (1 << (wanted - 1).bit_length()) - 1
        self.shards: list[Shard] = [{} for _ in range(self.mask + 1)]
        self.size = 0
        self.evictions = 0
        self.sweep_due = 0
        self.rules: dict[str, Rule] = {}
        """By key prefix, the rule that a key was last added under. It tells which keys are spent."""
        self._max_keys = max_keys
        self._cursor = 0

    def _make_room(self, shard: Shard, slot: str, state: State, now: int) -> None:
        def is_spent(prefix: str, state: State) -> bool:
            rule = self.rules.get(prefix)
            return rule is None or rule.algorithm.step(rule, state, now, 0, LOOK, LATEST)[0][2] <= 0

        shard, bound = shard or max(self.shards, key=len), expired_below(now)
        if not (slots := [slot for slot, state in shard.items() if state < bound][:_MOST_DROPPED]):
            slots = victims(shard.items(), slot, state, is_spent)
            self.evictions += len(slots)
        self._drop(shard, slots)

    def sweep(self, now: int) -> bool:
        """Drop the recovered keys of about one shard's worth of those due. Returns whether more is due."""
        self.sweep_due = max(self.sweep_due, now - _SWEEP_CYCLE)
        bound, seen = expired_below(now), 0
        while self.sweep_due <= now and seen < _SHARD_KEYS // 2:
            shard = self.shards[self._cursor]
            seen += len(shard)
            expired = [slot for slot, state in shard.items() if state < bound]
            self._drop(shard, expired[:_MOST_DROPPED])
            if len(expired) > _MOST_DROPPED:
                break
            self._cursor = (self._cursor + 1) & self.mask
            self.sweep_due += _SWEEP_CYCLE // len(self.shards)
        return self.sweep_due <= now

    def put(self, slot: str, state: State, now: int) -> None:
        shard = self.shards[hash(slot) & self.mask]
        if shard.pop(slot, None) is None:
            if self.size >= self._max_keys:
                self._make_room(shard, slot, state, now)
            self.size += 1
        shard[slot] = state

    def get(self, slot: str) -> State | None:
        return self.shards[hash(slot) & self.mask].get(slot)

    def pop(self, slot: str) -> State | None:
        if (state := self.shards[hash(slot) & self.mask].pop(slot, None)) is not None:
            self.size -= 1
        return state

    def discard_under(self, prefix: str) -> Iterator[int]:
        """Drop the slots that start with `prefix`, a shard a step. Yields how many keys it looked at."""
        for shard in self.shards:
            seen = len(shard)
            self._drop(shard, [slot for slot in shard if slot.startswith(prefix)])
            yield seen

    def _drop(self, shard: Shard, slots: list[str]) -> None:
        for slot in slots:
            del shard[slot]
        self.size -= len(slots)
        if len(slots) > len(shard):  # A dict gives its memory back only when rebuilt.
            kept = list(shard.items())
            shard.clear()
            shard.update(kept)
