"""`python -m benchmarks.burst` draws how each algorithm treats one burst, for docs/start/choosing.md."""

from collections.abc import Callable
from pathlib import Path
from typing import Final

import ratelimit
from ratelimit import Limiter, ManualClock, MemoryStore

PICTURE: Final = Path(__file__).parent.parent / "docs" / "start" / "burst.svg"

_LIMIT, _WINDOW = 10, 10
_TICKS: Final = 5
"""Calls in a second. Times here are in these ticks, so that they stay whole numbers."""
_CALLS: Final = range(8 * _TICKS, 30 * _TICKS)
_LIMITERS: Final[dict[str, Callable[[MemoryStore], Limiter]]] = {
    "token_bucket": lambda store: ratelimit.TokenBucket(_LIMIT, _LIMIT, per=_WINDOW, store=store),
    "leaky_bucket": lambda store: ratelimit.LeakyBucket(_LIMIT, _LIMIT, per=_WINDOW, store=store),
    "fixed_window": lambda store: ratelimit.FixedWindow(_LIMIT, _WINDOW, store=store),
    "sliding_window": lambda store: ratelimit.SlidingWindow(_LIMIT, _WINDOW, store=store),
    "sliding_window_counter": lambda store: ratelimit.SlidingWindowCounter(_LIMIT, _WINDOW, store=store),
}
_LEFT, _TICK_WIDTH, _TOP, _ROW = 190, 5, 76, 36


def _admitted(make: Callable[[MemoryStore], Limiter]) -> list[int]:
    clock = ManualClock(_CALLS.start / _TICKS)
    limiter = make(MemoryStore(clock=clock))
    ticks = []
    for tick in _CALLS:
        if limiter.allow():
            ticks.append(tick)
        clock.advance(1 / _TICKS)
    return ticks


def _most_in_a_window(ticks: list[int]) -> int:
    return max(sum(first <= tick < first + _WINDOW * _TICKS for tick in ticks) for first in ticks)


def _x(tick: int) -> int:
    return _LEFT + (tick - _CALLS.start) * _TICK_WIDTH


def drawn() -> str:
    right, bottom = _x(_CALLS.stop), _TOP + len(_LIMITERS) * _ROW
    title = f"{_TICKS} calls a second against a limit of {_LIMIT} in {_WINDOW} s"
    shapes = [
        f'<text x="12" y="24" font-weight="bold">{title}</text>',
        '<text x="12" y="44">A tall blue mark is an admitted call, and a short grey one is denied.</text>',
        f'<text x="{right + 60}" y="{_TOP - 26}" text-anchor="middle">Most in</text>',
        f'<text x="{right + 60}" y="{_TOP - 10}" text-anchor="middle">any {_WINDOW} s</text>',
    ]
    for second in range(_WINDOW, _CALLS.stop // _TICKS + 1, _WINDOW):
        x = _x(second * _TICKS) - 1
        shapes += [
            f'<path d="M{x} {_TOP - 8}V{bottom}" stroke="black" stroke-dasharray="3"/>',
            f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{second} s</text>',
        ]
    for index, (name, make) in enumerate(_LIMITERS.items()):
        y, admitted = _TOP + index * _ROW, _admitted(make)
        tall = "".join(f"M{_x(tick) + 1.5} {y}v22" for tick in admitted)
        short = "".join(f"M{_x(tick) + 1.5} {y + 17}v5" for tick in _CALLS if tick not in admitted)
        shapes += [
            f'<text x="{_LEFT - 12}" y="{y + 16}" text-anchor="end">{name}</text>',
            f'<path d="{tall}" stroke="#2a66b0" stroke-width="3"/>',
            f'<path d="{short}" stroke="#aaaaaa" stroke-width="3"/>',
            f'<text x="{right + 60}" y="{y + 16}" text-anchor="middle">{_most_in_a_window(admitted)}</text>',
        ]
    size = f'width="{right + 110}" height="{bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(drawn())
