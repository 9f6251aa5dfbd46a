"""Draws the main figures of the `speed` suite as one SVG, with a panel of bars for each."""

import statistics
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

_TITLE_BY_FIGURE = {
    "256M solo, tokens/s": "256M, one stream: tokens/s",
    "256M batch, tokens/s": "256M, 16 streams: tokens/s",
    "256M burst, requests/s": "256M, 8 new images at once: requests/s",
    "256M 12 MP photo in full detail: first token, s": "256M, photo in full detail: first token, s",
    "256M longest gap beside 4 images, s": "256M, longest gap beside 4 new images, s",
    "256M moved: first token, s": "256M, seen image after new text: first token, s",
    "1.6B solo, tokens/s": "1.6B, one stream: tokens/s",
    "1.6B 8 streams, tokens/s": "1.6B, 8 streams: tokens/s",
    "1.6B prompt of 1,000 words, tokens/s": "1.6B, a prompt of 1,000 words: tokens/s",
}
_NUM_COLUMNS = 3
# These sizes are in pixels.
_LEFT_MARGIN = 12
_TOP_MARGIN = 24
_PANEL_WIDTH = 310
_LABEL_WIDTH = 115
_MAX_BAR_WIDTH = 150
_LINE_HEIGHT = 20


def svg(figures: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    """Draw the medians of `figures`, which holds the samples by figure and then by server."""
    panels = {title: figures[name] for name, title in _TITLE_BY_FIGURE.items() if name in figures}
    titles = list(panels)
    shapes = []
    height = 0
    for first in range(0, len(titles), _NUM_COLUMNS):
        row_titles = titles[first : first + _NUM_COLUMNS]
        for column, title in enumerate(row_titles):
            x = _LEFT_MARGIN + column * _PANEL_WIDTH
            shapes += _draw_panel(title, panels[title], x, _TOP_MARGIN + height)
        height += _LINE_HEIGHT * (2 + max(len(panels[title]) for title in row_titles))

    width = _LEFT_MARGIN + _NUM_COLUMNS * _PANEL_WIDTH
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
