"""A report as one page of HTML, which has no script and loads nothing."""

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Final

from ratelimit_server._replay.report import Report
from ratelimit_server._replay.wording import Table, length_of, only_suggests, sentences, share, tables, when

_POLICY: Final = "default-src 'none'; style-src 'unsafe-inline'"
_OPENING: Final = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Replay of """
"""Every report begins so. After a change here, the reports that users have could no longer be replaced."""
_NUMERIC: Final = frozenset({"Requests", "Denied", "Keys", "Keys denied", "Requests denied"})
_CHARTED_KEYS: Final = 20


def is_report(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(_OPENING)) == _OPENING


def page_of(report: Report) -> str:
    title = escape(report.title)
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    charts, listings = list(_charts(report)), list(map(_table, tables(report)))
    parts = [
        f"{_OPENING}{title}</title>\n<style>\n{style}</style>\n<main>\n<h1>Replay of {title}</h1>",
        _figures(report),
        *(f"<p>{escape(sentence)}</p>" for sentence in sentences(report)),
        *(listings + charts if only_suggests(report) else charts + listings),
        "</main>\n</html>\n",
    ]
    return "\n".join(parts)


def _figures(report: Report) -> str:
    figures = {
        "Requests": report.requests,
        "Denied": report.denied,
        "Keys": report.keys,
        "Keys denied": report.keys_denied,
        "Lines skipped": report.skipped,
    }
    return f"<dl>{''.join(f'<div><dt>{name}<dd>{count:,}</div>' for name, count in figures.items())}</dl>"


def _charts(report: Report) -> Iterator[str]:
    if not report.timeline:
        return
    each = length_of(report.interval)
    yield f"<h2>Requests each {each}</h2>"
    yield '<p class="legend"><i class="allowed"></i> allowed <i class="denied"></i> denied</p>'
    yield _columns(report, [one.requests for one in report.timeline], f"Requests each {each}")
    if report.denied:
        # Beside all requests, a few denials would be too small to see.
        yield f"<h2>Denials each {each}</h2>"
        yield _columns(report, [one.denied for one in report.timeline], f"Denials each {each}")
    if report.most_denied:
        yield "<h2>Who would have been denied</h2>"
        yield from _bars(report)


def _columns(report: Report, heights: Sequence[int], label: str) -> str:
    top, columns = max(heights), []
    for x, (one, height) in enumerate(zip(report.timeline, heights, strict=True)):
        parts = ("allowed", top - height, height - one.denied), ("denied", top - one.denied, one.denied)
        shapes = "".join(
            f'<rect class="{kind}" x="{x}.05" y="{y}" width=".9" height="{size}"/>' for kind, y, size in parts
        )
        told = f"{when(one.start_at)}: {one.denied:,} of {one.requests:,} denied"
        columns.append(f"<g><title>{told}</title>{shapes}</g>")
    start, end = report.timeline[0].start_at, report.timeline[-1].start_at + report.interval
    return (
        f'<figure><div class="y"><span>{top:,}</span><span>0</span></div>'
        f'<svg role="img" aria-label="{label}" viewBox="0 0 {len(heights)} {top}" preserveAspectRatio="none">'
        f'{"".join(columns)}</svg><div class="x">'
        f"{''.join(f'<span>{when(time)}</span>' for time in (start, (start + end) / 2, end))}</div></figure>"
    )


def _bars(report: Report) -> Iterator[str]:
    keys = report.most_denied[:_CHARTED_KEYS]
    most = max(one.requests for one in keys)
    yield '<div class="bars">'
    for one in keys:
        limiter = f" <small>{escape(one.limiter)}</small>" if len(report.limiters) > 1 else ""
        yield (
            f"<span><code>{escape(one.key)}</code>{limiter}</span>"
            f'<div><i class="denied" style="width:{one.denied / most:.2%}"></i>'
            f'<i class="allowed" style="width:{(one.requests - one.denied) / most:.2%}"></i></div>'
            f"<span>{one.denied:,} ({share(one.denied, one.requests)})</span>"
        )
    yield "</div>"


def _table(table: Table) -> str:
    kinds = [' class="number"' * (name in _NUMERIC) for name in table.rows[0]]
    rows = (
        "".join(
            f"<{'td' if index else 'th'}{kind}>{escape(cell)}" for kind, cell in zip(kinds, row, strict=True)
        )
        for index, row in enumerate(table.rows)
    )
    body = "\n<tr>".join(rows)
    return (
        f'<h2>{escape(table.title)}</h2>\n<div class="table" tabindex="0"><table>\n<tr>{body}\n</table></div>'
    )
