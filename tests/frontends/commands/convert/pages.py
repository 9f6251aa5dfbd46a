"""Pages whose words lie at known places, and the DocTags that describe them.

A page is 500 points square, so a point is one step of a DocTags location.
"""

import io

import numpy as np
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

import media

SIDE = 500
PROSE = (
    "The harbour office opens at seven on every working day of the year.",
    "Pilots must report 48 hours before a vessel reaches the outer buoy.",
    "A berth costs 1,250.75 for each night, which includes fresh water.",
    "Waste oil is collected on Tuesdays, from the tank beside gate 12.",
)


class Page:
    """Draws from the top left corner, as the model counts."""

    def __init__(self):
        self._file = io.BytesIO()
        self.canvas = Canvas(self._file, pagesize=(SIDE, SIDE), invariant=True)

    def text(self, left, top, *lines, size=10, font="Helvetica", grey=0, is_invisible=False):
        text = self.canvas.beginText(left, SIDE - top - 0.8 * size)
        text.setFont(font, size, leading=1.2 * size)
        text.setFillGray(grey)
        text.setTextRenderMode(3 if is_invisible else 0)
        for line in lines:
            text.textLine(line)
        self.canvas.saveState()
        self.canvas.drawText(text)
        self.canvas.restoreState()
        return self

    def table(self, left, top, rows, width=80, height=16, size=9, is_ruled=False):
        for row, cells in enumerate(rows):
            for column, cell in enumerate(cells):
                x, y = left + column * width, top + row * height
                self.text(x + 3, y + 3, *cell.split("\n"), size=size)
                if is_ruled:
                    self.canvas.rect(x, SIDE - y - height, width, height)
        return self

    def image(self, image, left=0, top=0, width=SIDE, height=SIDE):
        self.canvas.drawInlineImage(image, left, SIDE - top - height, width, height)
        return self

    def pdf(self):
        self.canvas.showPage()
        self.canvas.save()
        return self._file.getvalue()


def scan(pdf, renderer: media.PdfRenderer, degrees=0):
    """The page as a scanner gives it: grainy, and turned anticlockwise by so many degrees."""
    image = renderer.render(pdf, 0, (1400, 1400)).convert("L")
    image = image.rotate(degrees, Image.Resampling.BICUBIC, fillcolor=255)
    grain = np.random.default_rng(0).normal(0, 4, (1400, 1400))
    return Image.fromarray((0.9 * np.asarray(image) + grain).clip(0, 255).astype(np.uint8))


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def element(tag, box, content=""):
    return f"<{tag}>{''.join(f'<loc_{edge}>' for edge in box)}{content}</{tag}>\n"


def otsl(box, rows):
    cells = ["".join(f"<fcel>{cell}" if cell else "<ecel>" for cell in row) for row in rows]
    return element("otsl", box, "<nl>".join(cells) + "<nl>")


def markdown_table(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |".replace("\n", " ") for row in rows)
