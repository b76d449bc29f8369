"""Copies a table as it was at one moment, a piece at a time, while calls go on changing it.

Copying shards one after another would not do: a reservation could be saved as open beside counters on
which it was already settled, and then be refunded twice. So a stand-in takes each shard's place, and sets
a state aside before a call can change it. A shard that has been read gets its place back at its next use.
Calls thus pay nothing between copies, and a table that holds only untouched stand-ins has not changed.
"""

from collections.abc import ItemsView, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, Final, NamedTuple

from ratelimit._core import State, expired_below
from ratelimit._stores.memory.table import Shard, Table

# A piece takes about half a millisecond to copy and encode, whether it has many states or long logs.
_PIECE_KEYS: Final = 400
_PIECE_BYTES: Final = 1 << 19


class Piece(NamedTuple):
    """States from all over one shard, the least recently used first."""

    slots: list[str]
    states: list[State]


class _StandIn(MutableMapping[str, State]):
    def __init__(self, shards: list[Shard], index: int) -> None:
        self._shards, self._index = shards, index
        self.shard: Shard = found.shard if isinstance(found := shards[index], _StandIn) else found
        self.was_used = False
        self.earlier: dict[str, State] | None = {}
        """States as they were at the copy's moment, empty for a key that is newer. None once it is read."""

    def _touch(self, slot: str) -> None:
        self.was_used = True
        if (earlier := self.earlier) is None:
            self._shards[self._index] = self.shard
        elif slot not in earlier:
            earlier[slot] = self.shard.get(slot, b"")[:]  # A sliding log is about to change in place.

    def __getitem__(self, slot: str) -> State:
        self._touch(slot)
        return self.shard[slot]

    def __setitem__(self, slot: str, state: State) -> None:
        self._touch(slot)
        self.shard[slot] = state

    def __delitem__(self, slot: str) -> None:
        self._touch(slot)
        del self.shard[slot]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shard)

    def __len__(self) -> int:
        return len(self.shard)

    def pop(self, slot: str, /, *default: Any) -> Any:
        self._touch(slot)
        return self.shard.pop(slot, *default)

    def items(self) -> ItemsView[str, State]:
        """For a sweep, which only reads."""
        return self.shard.items()

    def clear(self) -> None:
        for slot in self.shard:
            self._touch(slot)
        self.shard.clear()


class TableCopy:
    """Make it under the store's lock. It ends the table's last copy."""

    def __init__(self, table: Table) -> None:
        self._shards = shards = table.shards
        self._stand_ins = [_StandIn(shards, index) for index in range(len(shards))]
        shards[:] = self._stand_ins

    @property
    def is_outdated(self) -> bool:
        """Whether a call has used the table since the copy's moment."""
        return any(stand_in.was_used for stand_in in self._stand_ins)

    def pieces(self, lock: AbstractContextManager[object], now: int) -> Iterator[Piece]:
        """The states that had not expired by `now`."""
        bound = expired_below(now)
        for stand_in in self._stand_ins:
            if (earlier := stand_in.earlier) is None:
                raise RuntimeError("a table's copy can be read only once")
            with lock:
                shard = {**stand_in.shard, **earlier}
            slots, size = list(shard), sum(map(len, shard.values()))
            count = min(1 + max(len(slots) // _PIECE_KEYS, size // _PIECE_BYTES), len(slots))
            for first in range(count):
                # Copy first, and then look: a call that is changing a log has already set it aside.
                found = {slot: earlier.get(slot, shard[slot][:]) for slot in slots[first::count]}
                live = [slot for slot, state in found.items() if state >= bound]
                yield Piece(live, [found[slot] for slot in live])
            stand_in.earlier = None

    def abandon(self) -> None:
        """Set no more states aside. A change is still noticed."""
        for stand_in in self._stand_ins:
            stand_in.earlier = None

    def end(self) -> None:
        """Give every shard its place back."""
        self._shards[:] = [stand_in.shard for stand_in in self._stand_ins]
