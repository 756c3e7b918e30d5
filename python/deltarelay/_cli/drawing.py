"""Draws predicted schedules as an SVG: a panel for each method and pass, with a lane for each rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .. import _native

_MARGIN = 44
_PANEL_WIDTH = 440
_STYLE = (
    "text{font:12px sans-serif;fill:#222}.lanes{fill:#f4f4f4}.work{fill:#d9822b}.gather{fill:#8fb8de}"
    ".message{stroke:#1f5f9e;stroke-width:1}"
)
_LEGEND = "Predicted. Orange: local work. Lines: messages. Blue: an all-gather. Ranks go down, time goes right."


def _panel(title: str, forecast: _native.PassForecast, ranks: int, lane: float, span: float) -> Iterator[str]:
    yield f'<text y="-6">{title}: {1e3 * forecast.seconds:.3f} ms</text>'
    yield f'<rect class="lanes" width="{_PANEL_WIDTH}" height="{ranks * lane:.2f}"/>'
    for rank in sorted({0, ranks - 1}):
        yield f'<text x="-4" y="{(rank + 0.5) * lane + 4:.2f}" text-anchor="end">{rank}</text>'
    for activity in forecast.activities:
        begin, end = (_PANEL_WIDTH * time / span for time in (activity.begin_seconds, activity.end_seconds))
        bar = f'x="{begin:.2f}" width="{end - begin:.2f}"'
        if activity.sender < 0:
            yield f'<rect class="gather" {bar} height="{ranks * lane:.2f}"/>'
        elif activity.sender == activity.receiver:
            yield f'<rect class="work" {bar} y="{(activity.sender + 0.2) * lane:.2f}" height="{0.6 * lane:.2f}"/>'
        else:
            start, stop = ((rank + 0.5) * lane for rank in (activity.sender, activity.receiver))
            yield f'<line class="message" x1="{begin:.2f}" y1="{start:.2f}" x2="{end:.2f}" y2="{stop:.2f}"/>'


def draw(forecasts: Sequence[_native.Forecast], ranks: int) -> str:
    """All panels share one scale of time."""
    span = max(each.seconds for forecast in forecasts for each in (forecast.forward, forecast.backward)) or 1
    lane = min(16, 256 / ranks)
    row_height = ranks * lane + _MARGIN
    size = f'width="{2 * _PANEL_WIDTH + 3 * _MARGIN}" height="{len(forecasts) * row_height + _MARGIN:.0f}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{_STYLE}</style>',
        f'<rect {size} fill="white"/><text x="{_MARGIN}" y="18">{_LEGEND}</text>',
    ]
    for row, forecast in enumerate(forecasts):
        for column, name in enumerate(("forward", "backward")):
            left, top = _MARGIN + column * (_PANEL_WIDTH + _MARGIN), _MARGIN + row * row_height
            panel = _panel(f"{forecast.method}, {name}", getattr(forecast, name), ranks, lane, span)
            parts += [f'<g transform="translate({left} {top:.0f})">', *panel, "</g>"]
    return "\n".join([*parts, "</svg>\n"])
