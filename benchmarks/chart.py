"""`python -m benchmarks.chart` draws the chart of docs/operating/performance.md."""

import re
from pathlib import Path
from typing import Final
from xml.sax.saxutils import escape

PAGE: Final = Path(__file__).parent.parent / "docs" / "operating" / "performance.md"
CHART: Final = PAGE.with_suffix(".svg")

_ROW: Final = re.compile(r"^\| (.+?) +\| .+ empty handler +\| ([\d.]+)x .+ >= ([\d.]+)x", re.MULTILINE)
_LEFT, _BARS, _STEP, _TOP = 200, 440, 28, 44


def drawn(page: str) -> str:
    rows = [(name, float(ratio), float(target)) for name, ratio, target in _ROW.findall(page)]
    scale = _BARS / max(max(ratio, target) for _, ratio, target in rows)
    title = "Calls a second, as a multiple of an empty grpc.aio handler (marks: targets)"
    shapes = [f'<text x="12" y="24" font-weight="bold">{title}</text>']
    for index, (name, ratio, target) in enumerate(rows):
        y, mark = _TOP + index * _STEP, _LEFT + round(target * scale)
        shapes += [
            f'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{round(ratio * scale)}" height="20" fill="#6f9fd8"/>',
            f'<path d="M{mark} {y - 2}v24" stroke="black" stroke-width="2"/>',
            f'<text x="{_LEFT + round(max(ratio, target) * scale) + 6}" y="{y + 15}">{ratio:.2f}x</text>',
        ]
    size = f'width="{_LEFT + _BARS + 70}" height="{_TOP + len(rows) * _STEP + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(drawn(PAGE.read_text(encoding="utf-8")))
