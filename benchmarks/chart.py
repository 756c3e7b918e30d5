"""Draws the results of `deltarelay bench --json` as an SVG bar chart."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

COLOURS = {"fla": "#c9a227", "flash_qla": "#b5563c", "deltarelay": "#1f6fb2", "floor": "#9a9a9a"}
PANELS = {"forward_ms": "Forward", "both_ms": "Forward + backward"}
LABEL_WIDTH, PANEL_WIDTH, BAR, GROUP, TOP = 110, 340, 12, 60, 52


def text(x: float, y: float, content: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}">{content}</text>'


def bar(x: float, y: float, width: float, implementation: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 1}" fill="{COLOURS[implementation]}"/>'


def draw(rows: list[dict[str, Any]]) -> str:
    rows = [
        row
        for row in rows
        if (row.get("regime"), row.get("dtype")) == ("typical", "bfloat16")
        and row["implementation"] in COLOURS
        and not row["error"]
    ]
    if not rows:
        raise SystemExit("the results must time GDN or KDA on typical inputs in bfloat16")
    drawn = [name for name in COLOURS if any(row["implementation"] == name for row in rows)]
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    parts = [text(4, TOP + GROUP * index + 2 * BAR - 2, shape) for index, shape in enumerate(shapes)]
    for index, implementation in enumerate(drawn):
        left = LABEL_WIDTH + 100 * index
        parts += [bar(left, 6, BAR, implementation), text(left + BAR + 4, 15, implementation)]
    for index, (key, title) in enumerate(PANELS.items()):
        left = LABEL_WIDTH + PANEL_WIDTH * index
        pixels_per_ms = (PANEL_WIDTH - 50) / max(row[key] for row in rows)
        parts.append(text(left, TOP - 10, f"{title}, milliseconds"))
        for row in rows:
            top = TOP + GROUP * shapes.index(row["shape"]) + BAR * drawn.index(row["implementation"])
            width = row[key] * pixels_per_ms
            parts += [bar(left, top, width, row["implementation"]), text(left + width + 4, top + 9, f"{row[key]:.2f}")]
    size = f'width="{LABEL_WIDTH + PANEL_WIDTH * len(PANELS)}" height="{TOP + GROUP * len(shapes)}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="from `deltarelay bench --json`")
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    rows = [row for path in arguments.results for row in json.loads(path.read_text())["rows"]]
    arguments.chart.write_text(draw(rows))


if __name__ == "__main__":
    main()
