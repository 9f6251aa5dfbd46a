"""Makes documents whose text is known from seeds."""

import io
import random
from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Flowable, PageBreak, Paragraph, SimpleDocTemplate, Spacer, Table

_ITEMS = ("valves", "cables", "filters", "bearings", "lamps", "pumps", "hinges", "sensors")
_PLACES = ("Leeds", "Porto", "Graz", "Tartu", "Ghent", "Malmo", "Lyon", "Bergen", "Turin")
_SENTENCES = (
    "The depot in {place} received {count} {items} during week {week}.",
    "An inspector found that {week} of the {items} from {place} had been stored outdoors.",
    "Orders for {items} rose to {count}, so the {place} office hired a second clerk.",
    "Invoice {count} covers the repair of {items} and is due in {week} days.",
    "No {items} left {place} until the bridge had opened again.",
    "We expect to replace {count} {items} before the audit in {place}.",
    "Drivers asked for the {items} to be packed in boxes of {week}.",
    "A fault in the scales at {place} delayed {count} parcels.",
)


def report(seeds: Iterable[int], num_paragraphs: int = 3) -> tuple[bytes, list[str]]:
    """Return a PDF with a page for each seed, and the text of each page.

    A page has a heading, paragraphs and a table.
    """
    styles = getSampleStyleSheet()
    grid_style = [("GRID", (0, 0), (-1, -1), 0.5, "black")]
    flowables: list[Flowable] = []
    page_texts = []
    for seed in seeds:
        rng = random.Random(seed)
        title = f"Stock report {seed + 1}: {rng.choice(_PLACES)}"
        paragraphs = [_random_paragraph(rng) for _ in range(num_paragraphs)]
        table_rows = _random_table(rng)

        flowables.append(Paragraph(title, styles["Heading1"]))
        flowables += [Paragraph(paragraph, styles["BodyText"]) for paragraph in paragraphs]
        flowables += [Spacer(0, 18), Table(table_rows, 90, style=grid_style), PageBreak()]
        cells = [cell for table_row in table_rows for cell in table_row]
        page_texts.append(" ".join([title, *paragraphs, *cells]))

    file = io.BytesIO()
    SimpleDocTemplate(file, invariant=True).build(flowables)
    return file.getvalue(), page_texts


def receipt(seed: int) -> Image.Image:
    """Draw a shop's receipt with a date, three items and their total."""
    rng = random.Random(seed)
    item_lines = []
    amounts = []
    for item in rng.sample(_ITEMS, 3):
        quantity = rng.randint(1, 9)
        price = rng.uniform(1, 30)
        item_lines.append(f"{quantity} x {item.title()}    {price:.2f}")
        amounts.append(quantity * round(price, 2))
    shop = f"{rng.choice(_PLACES)} Hardware"
    date = f"2025-03-{rng.randint(10, 28)}"
    lines = [shop, date, "", *item_lines, "", f"Total    {sum(amounts):.2f}", "Paid by card"]

    page = Image.new("RGB", (512, 512), "white")
    font = ImageFont.load_default(32)
    ImageDraw.Draw(page).multiline_text((40, 30), "\n".join(lines), "black", font, spacing=16)
    return page


def _random_paragraph(rng: random.Random) -> str:
    return " ".join(
        sentence.format(
            place=rng.choice(_PLACES),
            items=rng.choice(_ITEMS),
            count=rng.randrange(100, 9000),
            week=rng.randrange(2, 53),
        )
        for sentence in rng.sample(_SENTENCES, 5)
    )


def _random_table(rng: random.Random) -> list[list[str]]:
    rows = [["Item", "Depot", "Units", "Price"]]
    for item in rng.sample(_ITEMS, 4):
        depot = rng.choice(_PLACES)
        units = rng.randrange(900)
        price = rng.uniform(1, 99)
        rows.append([item, depot, str(units), f"{price:.2f}"])
    return rows
