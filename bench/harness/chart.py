"""Draws the main figures of the `speed` suite as one SVG, with a panel of bars for each."""

import math
import statistics
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

_TITLE_BY_FIGURE = {
    "solo, tokens/s": "One stream: tokens/s",
    "batch, tokens/s": "16 streams: tokens/s",
    "burst, requests/s": "8 new images at once: requests/s",
    "moved: first token, s": "Seen image after new text: first token, s",
    "longest gap beside 4 images, s": "A stream's longest gap beside 4 images, s",
    "new image after 4 are dropped: first token, s": "After 4 are cancelled: first token, s",
}
_NUM_COLUMNS = 3
# These sizes are in pixels.
_LEFT_MARGIN = 12
_TOP_MARGIN = 24
_PANEL_WIDTH = 310
_LABEL_WIDTH = 105
_MAX_BAR_WIDTH = 150
_LINE_HEIGHT = 20


def svg(figures: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """Draw the medians of `figures`, which holds the samples by figure and then by server."""
    panels = {title: figures[name] for name, title in _TITLE_BY_FIGURE.items() if name in figures}
    max_num_bars = max((len(samples) for samples in panels.values()), default=0)
    panel_height = _LINE_HEIGHT * (2 + max_num_bars)

    shapes = []
    for index, (title, samples_by_server) in enumerate(panels.items()):
        row, column = divmod(index, _NUM_COLUMNS)
        x = _LEFT_MARGIN + column * _PANEL_WIDTH
        y = _TOP_MARGIN + row * panel_height
        shapes += _draw_panel(title, samples_by_server, x, y)

    width = _LEFT_MARGIN + _NUM_COLUMNS * _PANEL_WIDTH
    height = math.ceil(len(panels) / _NUM_COLUMNS) * panel_height
    size = f'width="{width}" height="{height}"'
    font = 'font-family="sans-serif" font-size="11"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    background = f'<rect {size} fill="white"/>'
    return "\n".join([opening_tag, background, *shapes, "</svg>\n"])


def _draw_panel(
    title: str, samples_by_server: Mapping[str, Sequence[float]], x: int, y: int
) -> list[str]:
    """Return the title at (x, y), and below it a line with each server's name, bar and median."""
    shapes = [f'<text x="{x}" y="{y}" font-weight="bold">{escape(title)}</text>']
    medians = {name: statistics.median(samples) for name, samples in samples_by_server.items()}
    bar_x = x + _LABEL_WIDTH
    for name, median in medians.items():
        y += _LINE_HEIGHT
        bar_width = max(1, round(_MAX_BAR_WIDTH * median / max(medians.values())))
        colour = "#1f6feb" if name.startswith("Foveal") else "#9aa4af"
        shapes.append(
            f'<text x="{x}" y="{y}">{escape(name)}</text>'
            f'<rect x="{bar_x}" y="{y - 11}" width="{bar_width}" height="14" fill="{colour}"/>'
            f'<text x="{bar_x + bar_width + 5}" y="{y}">{median:.3g}</text>'
        )
    return shapes
