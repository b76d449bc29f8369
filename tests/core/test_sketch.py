"""The sketch behind the top keys keeps its stated error, however a stream is cut up and merged."""

import random
from collections import Counter

import pytest

from tests.support.internals import CAPACITY, Sketch


def merged(stream, chance):
    """As processes would: pieces of any size, added up in any order, with a trim after each step."""
    sketches = []
    while stream:
        size = chance.randint(1, 3000)
        sketches.append(Sketch.of(dict(Counter(stream[:size]))))
        stream = stream[size:]
    while len(sketches) > 1:
        other = sketches.pop(chance.randrange(len(sketches)))
        (one := chance.choice(sketches)).add(other)
        one.trim()
    return sketches[0]


@pytest.mark.parametrize("order", ["shuffled", "needle last", "needle first"])
@pytest.mark.parametrize("seed", range(4))
def test_a_key_with_one_percent_is_never_missed(seed, order):
    chance = random.Random(seed)
    crowd = [f"crowd:{index % 300}" for index in range(19_600)] + [f"once:{index}" for index in range(20_000)]
    stream = ["needle"] * 400 + crowd if order == "needle first" else crowd + ["needle"] * 400
    if order == "shuffled":
        chance.shuffle(stream)
    sketch, truth = merged(stream, chance), Counter(stream)
    assert "needle" in sketch.counts
    assert len(sketch.counts) <= CAPACITY
    assert 0 < sketch.error < len(stream) / CAPACITY
    assert all(0 <= count - sketch.counts.get(key, 0) <= sketch.error for key, count in truth.items())


def test_up_to_its_capacity_it_is_exact():
    chance = random.Random(0)
    stream = [str(chance.randrange(CAPACITY)) for _ in range(20_000)]
    sketch = merged(stream, chance)
    assert (sketch.counts, sketch.error) == (Counter(stream), 0)
