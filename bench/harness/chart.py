"""Draws the main figures as one SVG: a panel of bars for each."""

import statistics
from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape

_PANELS = {
    "solo, tokens/s": "One stream: tokens/s",
    "batch, tokens/s": "16 streams: tokens/s",
    "burst, requests/s": "8 new images at once: requests/s",
    "moved: first token, s": "Seen image after new text: first token, s",
    "longest gap beside 4 images, s": "A stream's longest gap beside 4 images, s",
    "new image after 4 are dropped: first token, s": "After 4 are cancelled: first token, s",
}
_WIDTH, _LABEL, _BAR, _LINE = 310, 105, 150, 20


def svg(figures: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    panels = [(title, figures[name]) for name, title in _PANELS.items() if name in figures]
    height = _LINE * (2 + max((len(servers) for _, servers in panels), default=0))
    shapes = []
    for index, (title, servers) in enumerate(panels):
        x, y = 12 + index % 3 * _WIDTH, 24 + index // 3 * height
        shapes.append(f'<text x="{x}" y="{y}" font-weight="bold">{escape(title)}</text>')
        medians = {name: statistics.median(values) for name, values in servers.items()}
        for name, value in medians.items():
            y, length = y + _LINE, max(1, round(_BAR * value / max(medians.values())))
            fill = 'fill="#1f6feb"' if name.startswith("Foveal") else 'fill="#9aa4af"'
            shapes.append(
                f'<text x="{x}" y="{y}">{escape(name)}</text>'
                f'<rect x="{x + _LABEL}" y="{y - 11}" width="{length}" height="14" {fill}/>'
                f'<text x="{x + _LABEL + length + 5}" y="{y}">{value:.3g}</text>'
            )
    size = f'width="{3 * _WIDTH + 12}" height="{-(-len(panels) // 3) * height}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
