"""Documents whose text is known, made from seeds, and the errors in a reading of them."""

import io
import random
import re
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Flowable, PageBreak, Paragraph, SimpleDocTemplate, Spacer, Table

_THINGS = ("valves", "cables", "filters", "bearings", "lamps", "pumps", "hinges", "sensors")
_PLACES = ("Leeds", "Porto", "Graz", "Tartu", "Ghent", "Malmo", "Lyon", "Bergen", "Turin")
_SENTENCES = (
    "The depot in {place} received {count} {things} during week {week}.",
    "An inspector found that {week} of the {things} from {place} had been stored outdoors.",
    "Orders for {things} rose to {count}, so the {place} office hired a second clerk.",
    "Invoice {count} covers the repair of {things} and is due in {week} days.",
    "No {things} left {place} until the bridge had opened again.",
    "We expect to replace {count} {things} before the audit in {place}.",
    "Drivers asked for the {things} to be packed in boxes of {week}.",
    "A fault in the scales at {place} delayed {count} parcels.",
)


def report(seeds: Iterable[int], paragraphs: int = 3) -> tuple[bytes, list[str]]:
    """A page for each seed, with a heading, paragraphs and a table, and each page's words."""
    styles, story, texts = getSampleStyleSheet(), list[Flowable](), []
    for seed in seeds:
        draw = random.Random(seed)
        title = f"Stock report {seed + 1}: {draw.choice(_PLACES)}"
        prose = [_paragraph(draw) for _ in range(paragraphs)]
        rows = [["Item", "Depot", "Units", "Price"]] + [
            [things, draw.choice(_PLACES), str(draw.randrange(900)), f"{draw.uniform(1, 99):.2f}"]
            for things in draw.sample(_THINGS, 4)
        ]
        story += [Paragraph(title, styles["Heading1"])]
        story += [Paragraph(each, styles["BodyText"]) for each in prose]
        grid = [("GRID", (0, 0), (-1, -1), 0.5, "black")]
        story += [Spacer(0, 18), Table(rows, 90, style=grid), PageBreak()]
        texts.append(" ".join([title, *prose, *(cell for row in rows for cell in row)]))
    SimpleDocTemplate(file := io.BytesIO(), invariant=True).build(story)
    return file.getvalue(), texts


def receipt(seed: int) -> Image.Image:
    draw, page = random.Random(seed), Image.new("RGB", (512, 512), "white")
    items = [(each, draw.randint(1, 9), draw.uniform(1, 30)) for each in draw.sample(_THINGS, 3)]
    lines = [f"{draw.choice(_PLACES)} Hardware", f"2025-03-{draw.randint(10, 28)}", ""]
    lines += [f"{count} x {name.title()}    {price:.2f}" for name, count, price in items]
    lines += [
        "",
        f"Total    {sum(n * round(price, 2) for _, n, price in items):.2f}",
        "Paid by card",
    ]
    font = ImageFont.load_default(32)
    ImageDraw.Draw(page).multiline_text((40, 30), "\n".join(lines), "black", font, spacing=16)
    return page


def _paragraph(draw: random.Random) -> str:
    return " ".join(
        sentence.format(
            place=draw.choice(_PLACES),
            things=draw.choice(_THINGS),
            count=draw.randrange(100, 9000),
            week=draw.randrange(2, 53),
        )
        for sentence in draw.sample(_SENTENCES, 5)
    )


def error_rate(markdown: str, truth: str) -> float:
    """Edits to the words of `markdown`, without its marks, for each character of the `truth`."""
    read = " ".join(re.sub(r"<!--.*?-->|[#|*]|-{2,}", " ", markdown).split())
    wanted, steps = np.array([*map(ord, truth)]), np.arange(len(truth) + 1)
    costs = steps
    for row, letter in enumerate(read, 1):
        best = np.append(row, np.minimum(costs[1:] + 1, costs[:-1] + (wanted != ord(letter))))
        costs = np.minimum.accumulate(best - steps) + steps  # with the insertions
    return int(costs[-1]) / len(truth)
