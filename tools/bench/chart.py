"""Draws ratios as bars, in an SVG that needs no other file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

from harness import Ratio

BAR, GAP, AXIS, MARGIN = 26, 14, 30, 16
TOP, BOTTOM, HEIGHT = 92, 272, 326
LEAST_WIDTH = 600  # For the title and the legend.

# It paints its own background, since a page's theme need not be the browser's.
STYLE = """
text { font: 12px sans-serif; fill: #1f2328 }
.page { fill: #ffffff } .grid { stroke: #d8dee4 } .mark { stroke: #1f2328 }
.series0 { fill: #4393d6 } .series1 { fill: #e08a2e }
.title { font-size: 15px; font-weight: bold } .value { font-size: 10px }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .grid { stroke: #30363d } .mark { stroke: #e6edf3 }
}
"""


@dataclass
class Panel:
    groups: dict[str, dict[str, Ratio]]  # By the group's label, then by series.
    means: dict[str, float]

    def columns(self) -> dict[str, dict[str, Ratio]]:
        return self.groups | {"mean": {series: Ratio([mean]) for series, mean in self.means.items()}}

    def width(self) -> int:
        return max(AXIS + len(self.columns()) * (BAR * len(self.means) + GAP), 220)


def text(x: float, y: float, words: str, anchor: str = "middle", kind: str = "label") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def box(kind: str, x: float, y: float, width: float, height: float) -> str:
    return f'<rect class="{kind}" x="{x:.0f}" y="{y:.1f}" width="{width:.0f}" height="{height:.1f}"/>'


def line(kind: str, start: tuple[float, float], end: tuple[float, float], more: str = "") -> str:
    return f'<path class="{kind}" d="M{start[0]:.0f} {start[1]:.1f}L{end[0]:.0f} {end[1]:.1f}"{more}/>'


def draw_panel(name: str, axis: str, panel: Panel, left: int, highest: int) -> Iterator[str]:
    def y(ratio: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * ratio / highest

    start, end = left + AXIS, left + panel.width()
    yield text((start + end) / 2, TOP - 18, name)
    yield text((start + end) / 2, BOTTOM + 36, axis)
    for tick in range(0, highest + 1, math.ceil(highest / 6)):
        yield line("grid", (start, y(tick)), (end, y(tick)))
        yield text(start - 6, y(tick) + 4, f"{tick}x", "end")
    yield line("mark", (start, y(1)), (end, y(1)), ' stroke-dasharray="3 3"')
    x = start + GAP // 2
    for label, ratios in panel.columns().items():
        yield text(x + BAR * len(ratios) / 2, BOTTOM + 17, label)
        for series, ratio in enumerate(ratios.values()):
            top, middle = y(ratio.median()), x + BAR / 2
            yield box(f"series{series}", x + 1, top, BAR - 2, BOTTOM - top)
            yield line("mark", (middle, y(min(ratio.rounds))), (middle, y(max(ratio.rounds))))
            yield text(middle, y(max(ratio.rounds)) - 4, f"{ratio.median():.2f}", kind="value")
            x += BAR
        x += GAP


def draw(title: str, axis: str, panels: dict[str, Panel]) -> str:
    """The panels stand side by side, on one scale, and have the same one or two series."""
    ratios = [
        ratio for panel in panels.values() for group in panel.groups.values() for ratio in group.values()
    ]
    highest = math.ceil(max(max(ratio.rounds) for ratio in ratios))
    parts = [text(MARGIN, 26, title, "start", "title")]
    x = MARGIN
    for series, name in enumerate(next(iter(panels.values())).means):
        parts += [box(f"series{series}", x, 38, 12, 12), text(x + 17, 48, name, "start")]
        x += 36 + 7 * len(name)
    parts.append(text(x, 48, "Lines span the rounds. The mean is geometric.", "start"))
    x = MARGIN
    for name, panel in panels.items():
        parts += draw_panel(name, axis, panel, x, highest)
        x += panel.width() + MARGIN
    width = max(x, LEAST_WIDTH)
    size = f'width="{width}" height="{HEIGHT}" viewBox="0 0 {width} {HEIGHT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>'
    page = box("page", 0, 0, width, HEIGHT)
    return "\n".join(
        [head, f"<title>{escape(title)}</title>", f"<style>{STYLE}</style>", page, *parts, "</svg>\n"]
    )
