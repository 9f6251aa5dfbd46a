"""A page is refused if text that a reader would see cannot be drawn, and only then."""

import io
from pathlib import Path

import pikepdf
import pytest
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas

from media import MediaError
from tests.media.documents import absent_font, pdf, stream, text_page

SIZE = (150, 200)
LOST = "BT /F 40 Tf 100 400 Td <00010002000300040005> Tj ET"
ONE_BY_ONE = " ".join(f"BT /F 40 Tf {50 * n} 400 Td <000{n}> Tj ET" for n in range(1, 6))
LINE = "0 -14 Td (The quick brown fox jumps over the lazy dog.) Tj "
PROSE = f"BT /H 12 Tf 20 790 Td {LINE * 25} ET "
SCAN = "q 600 0 0 800 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID C0> EI Q "
FONTS = "4 0 R /H << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"


def page(content, entries="", resources="", objects=(), catalog=""):
    objects = [*absent_font(), *objects]
    return pdf(text_page(content, FONTS, entries, resources), objects=objects, catalog=catalog)


def in_form(content):
    return stream(content, "/Subtype /Form /BBox [0 0 600 800] /Resources <</Font <</F 4 0 R>> >>")


def embedded(damage=None):
    """A page in the TrueType font that comes with ReportLab. `damage` changes the font's bytes."""
    pdfmetrics.registerFont(TTFont("Vera", "Vera.ttf"))
    file = io.BytesIO()
    canvas = Canvas(file, SIZE)
    canvas.setFont("Vera", 20)
    canvas.drawString(10, 100, "Hello world")
    canvas.save()
    with pikepdf.open(file) as document:
        for item in document.objects:
            if damage and isinstance(item, pikepdf.Dictionary) and "/FontFile2" in item:
                item.FontFile2.write(damage(item.FontFile2.read_bytes()))
        repaired = io.BytesIO()
        document.save(repaired)
    return repaired.getvalue()


def without_outlines(font):
    entry = font.index(b"glyf")
    start = int.from_bytes(font[entry + 8 : entry + 12])
    length = int.from_bytes(font[entry + 12 : entry + 16])
    return font[:start] + b"\x7f" * length + font[start + length :]


REFUSED = {
    "alone": page(LOST),
    "one character alone": page("BT /F 40 Tf 100 400 Td <0001> Tj ET"),
    "beside other text": page(PROSE + LOST),
    "placed one by one": page(PROSE + ONE_BY_ONE),
    "over a scan": page(SCAN + LOST),
    "white on black": page("0 0 600 800 re f 1 g " + LOST),
    "sideways": page("0 1 -1 0 600 0 cm " + LOST),
    "tilted": page("0.9 0.2 -0.2 0.9 0 0 cm " + LOST),
    "diagonal": page("0.7 0.7 -0.7 0.7 300 0 cm " + LOST),
    "on a turned page": page(LOST, "/Rotate 90 /CropBox [50 300 400 500]"),
    "in a form object": page("/X Do", "", "/XObject << /X 5 0 R >>", [in_form(ONE_BY_ONE)]),
    "in a widget": page(
        PROSE,
        "/Annots [<< /Subtype /Widget /Rect [0 0 600 800] /AP << /N 5 0 R >> >>]",
        objects=[in_form(LOST)],
    ),
    "as gibberish": page(PROSE + LOST.replace("000", "003")).replace(b"/ToUnicode", b"/NoUnicode"),
}
ACCEPTED = {
    "an invisible OCR layer": page(SCAN + "3 Tr " + LOST),
    "an invisible layer, one by one": page("3 Tr " + ONE_BY_ONE),
    "an OCR layer under its scan": page(LOST + " " + SCAN),
    "white text": page("1 g " + LOST),
    "transparent text": page("/G gs " + LOST, "", "/ExtGState << /G << /ca 0 >> >>"),
    "text outside the crop box": page(LOST, "/CropBox [0 0 600 300]"),
    "clipped text": page("0 0 9 9 re W n " + LOST),
    "a stray glyph": page(PROSE + "BT /F 40 Tf 100 300 Td <000100010002> Tj ET"),
    "a stray glyph on a scan": page(SCAN + "BT /F 40 Tf 100 300 Td <0001> Tj ET"),
    "control codes": page(PROSE + r"BT /H 9 Tf 9 9 Td (a\tb\r\n\001) Tj ET"),
    "a blank page with a tab": page(r"BT /H 9 Tf 9 9 Td (\001) Tj ET"),
    "a hidden layer": page(
        f"/OC /L BDC {LOST} EMC",
        resources="/Properties << /L 5 0 R >>",
        objects=["<< /Type /OCG /Name (other language) >>"],
        catalog="/OCProperties << /OCGs [5 0 R] /D << /OFF [5 0 R] >> >>",
    ),
    "a substitute that has the letters": page(PROSE).replace(b"/Helvetica", b"/Elsewhere"),
    "tilted text": page("0.7 0.7 -0.7 0.7 500 -200 cm " + PROSE),
    "a Type 3 font with no encoding": pdf(
        text_page(
            "BT /F 40 Tf 100 400 Td <010203> Tj ET",
            "<< /Type /Font /Subtype /Type3 /FontMatrix [1 0 0 1 0 0] /FontBBox [0 0 1 1] "
            "/CharProcs << /g 3 0 R >> /Encoding << /Differences [1 /g /g /g] >> "
            "/FirstChar 1 /LastChar 3 /Widths [1 1 1] >>",
        ),
        objects=[stream("1 0 0 0 1 1 d1 0 0 1 1 re f")],
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_text_in_a_font_that_is_nowhere_to_be_found_is_an_error(renderer, case):
    with pytest.raises(MediaError, match=r"font Absent is not embedded.*install that font"):
        renderer.render(REFUSED[case], 0, SIZE)


@pytest.mark.parametrize("case", ACCEPTED)
def test_a_page_that_loses_nothing_is_drawn(renderer, case):
    assert renderer.render(ACCEPTED[case], 0, SIZE).size == SIZE


def test_cyrillic_is_drawn_if_any_usual_font_is_installed_and_is_never_blank(renderer):
    names = "/Differences [65 /afii10017 /afii10018 /afii10019]"
    font = f"<< /Type /Font /Subtype /Type1 /BaseFont /Elsewhere /Encoding << {names} >> >>"
    data = pdf(text_page("BT /F 99 Tf 100 400 Td (ABC) Tj ET", font))
    try:
        assert renderer.render(data, 0, SIZE).convert("L").getextrema()[0] < 50
    except MediaError as error:
        assert "Liberation Sans" in str(error)
        assert not list(Path("/usr/share/fonts").rglob("DejaVuSans.ttf"))


def test_a_broken_embedded_font_is_an_error_unless_a_substitute_can_draw_its_text(renderer):
    with pytest.raises(MediaError, match=r"embedded font BitstreamVera\S+ is damaged.*export"):
        renderer.render(embedded(without_outlines), 0, SIZE)
    for data in (embedded(), embedded(lambda font: b"junk")):
        assert renderer.render(data, 0, SIZE).convert("L").getextrema()[0] < 50
