"""A comparison as SVG: a panel for each model and workload, and a bar for each engine and width."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from statistics import median

from bedplate.builtin.commands.workloads import format_figure
from benchmarks.engines import is_ours
from benchmarks.models import short_name
from benchmarks.results import Cell, Results
from benchmarks.workloads import LONG

# Ours is first. Readers with any common colour blindness can tell these apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9")
_COLUMNS = 3
_MARGIN, _HEADER, _TITLE, _GAP = 16, 60, 20, 8
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _BAR_HEIGHT = 300, 44, 168, 13
_LEGEND_WIDTH = 130


def render_plot(results: Results) -> str:
    panels: dict[str, list[Cell]] = defaultdict(list)
    long = {workload.name for workload in LONG}
    for cell in sorted(results.cells, key=lambda cell: cell.workload in long):
        if cell.rates:
            panels[f"{short_name(cell.model)}, {cell.workload}"].append(cell)
    engines = results.engines()
    panel_height = _TITLE + _GAP + max(map(_height, panels.values()), default=0)
    width = 2 * _MARGIN + _COLUMNS * _PANEL_WIDTH
    height = _HEADER + -(-len(panels) // _COLUMNS) * panel_height

    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', *_header(results)]
    for index, (title, cells) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        x, y = _MARGIN + column * _PANEL_WIDTH, _HEADER + row * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_panel(title, cells, engines), "</g>"]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _height(cells: Sequence[Cell]) -> int:
    return sum(len(cell.rates) * _BAR_HEIGHT + _GAP for cell in cells)


def _header(results: Results) -> Iterator[str]:
    caption = "Tokens per second: median, range, and ratio to the fastest peer"
    yield _text(_MARGIN, 10, f"{caption}. {results.processor}, {results.threads} threads.")
    for index, engine in enumerate(results.engines()):
        x = _MARGIN + index * _LEGEND_WIDTH
        yield _bar(x, 32, _BAR_HEIGHT, _COLOURS[index])
        yield _text(x + _BAR_HEIGHT + 4, 32, engine)


def _panel(title: str, cells: Sequence[Cell], engines: Sequence[str]) -> Iterator[str]:
    yield _text(0, 0, title, bold=True)
    scale = _BAR_WIDTH / max(max(rates) for cell in cells for rates in cell.rates.values())
    y = _TITLE
    for cell in cells:
        yield _text(0, y, f"{cell.width} bits")
        for engine, colour in zip(engines, _COLOURS, strict=False):
            if not (rates := cell.rates.get(engine)):
                continue
            least, most = (_LABEL_WIDTH + scale * rate for rate in (min(rates), max(rates)))
            label = format_figure(median(rates))
            if is_ours(engine) and (ratio := cell.ratio(engine)):
                label += f", {ratio:.2f}×"
            yield _bar(_LABEL_WIDTH, y, scale * median(rates), colour)
            yield f'<path d="M{least:.1f} {y + _BAR_HEIGHT // 2}H{most:.1f}" stroke="black"/>'
            yield _text(most + 4, y, label, bold=is_ours(engine))
            y += _BAR_HEIGHT
        y += _GAP


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return (
        f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{_BAR_HEIGHT - 1}" fill="{colour}"/>'
    )


def _text(x: float, top: float, text: str, *, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{top + 10}"{weight}>{escape(text)}</text>'
