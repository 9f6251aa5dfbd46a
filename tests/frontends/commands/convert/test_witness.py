"""What `foveal convert` takes to be on a page, whatever the page's text layer claims."""

import io

import cv2
import numpy as np
import pikepdf
import pytest

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.page import UNTICKED
from frontends._commands.convert.witness import ink
from frontends._commands.convert.witness.ink import find_ticks
from frontends._commands.convert.witness.words import Word
from tests.frontends.commands.convert.pages import PROSE, Page, element, png, scan
from tests.media.documents import pdf, stream, text_page

BOX = (38, 38, 380, 90)
TEXT = " ".join(PROSE)
MISREAD = element("text", BOX, TEXT.replace("1,250.75", "1,280.75").replace("Pilots", "Plots"))


def prose(**style):
    return Page().text(40, 40, *PROSE, **style)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_layer_gives_the_characters_and_the_draft(converted, backend):
    assert converted(prose().pdf(), MISREAD, backend=backend) == TEXT
    assert converted.code == 0
    assert converted.server.requests[0]["prediction"]["content"] == TEXT
    reading = converted.reading
    assert (reading["page"], reading["witness"], reading["agreement"]) == (1, "layer", 1)
    assert 0.9 < reading["model_agreement"] < 1
    assert reading["seconds"] > 0


@pytest.mark.parametrize("degrees", [0, 4, 90, 180, 268])
def test_a_scan_is_turned_upright_and_read_by_ocr(converted, renderer, degrees):
    assert (
        converted(
            png(scan(prose().pdf(), renderer, degrees)),
            element("text", (0, 0, 500, 500), TEXT.replace("250", "280")),
        )
        == TEXT
    )
    assert (converted.code, converted.reading["witness"]) == (0, "ocr")
    assert abs((converted.reading["degrees"] + degrees + 180) % 360 - 180) < 0.6
    assert "outer buoy" in converted.server.requests[0]["prediction"]["content"]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_page_that_is_shown_sideways_is_turned_by_its_layer(converted, degrees):
    with pikepdf.open(io.BytesIO(prose().pdf())) as document:
        document.pages[0].Rotate = degrees
        document.save(file := io.BytesIO())
    assert converted(file.getvalue(), MISREAD) == TEXT
    assert (converted.reading["witness"], converted.reading["degrees"]) == ("layer", degrees)


@pytest.mark.parametrize("is_invisible", [True, False])
def test_another_programs_bad_ocr_is_not_believed(converted, renderer, is_invisible):
    wrong = [line.replace("250", "Z5O").replace("harbour", "harb0ur") for line in PROSE]
    page = Page().text(40, 40, *wrong, is_invisible=is_invisible)
    page.image(scan(prose().pdf(), renderer))
    assert converted(page.pdf(), MISREAD) == TEXT
    assert converted.reading["witness"] == "ocr"


def test_a_font_whose_characters_are_not_those_it_draws_is_read_by_ocr(converted):
    codes = "1 begincodespacerange <00> <FF> endcodespacerange"
    shifted = stream(f"{codes} 1 beginbfrange <21> <7A> <0024> endbfrange")
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /ToUnicode 3 0 R >>"
    lines = " ".join(f"({line}) '" for line in PROSE)
    page = text_page(f"BT /F 10 Tf 12 TL 40 464 Td {lines} ET", font, "/MediaBox [0 0 500 500]")
    assert converted(pdf(page, objects=[shifted]), MISREAD) == TEXT
    assert converted.reading["witness"] == "ocr"


def test_a_symbol_that_the_layer_cannot_name_stays_the_models(converted):
    codes = "1 begincodespacerange <00> <FF> endcodespacerange"
    unnamed = stream(f"{codes} 1 beginbfchar <7E> <E000> endbfchar")
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /ToUnicode 3 0 R >>"
    content = "BT /F 10 Tf 40 452 Td (It holds for any two points x ~ y in the space.) Tj ET"
    data = pdf(text_page(content, font, "/MediaBox [0 0 500 500]"), objects=[unnamed])
    text = "It holds for any two points x ≠ y in the space."
    assert converted(data, element("text", (38, 38, 300, 52), text)) == text
    assert converted.code == 0


def test_a_square_letter_within_a_word_is_no_check_box():
    image = np.full((100, 400, 3), 255, np.uint8)
    cv2.rectangle(image, (200, 30), (230, 60), (0, 0, 0), 2)
    for left, num_ticks in [(195, 1), (100, 0)]:
        word = Word("“家园”小区", Box(left, 25, 350, 65), "ocr")
        assert len(ink.find_ticks(image, [word], text_height=36)) == num_ticks


def test_text_that_does_not_show_is_left_out(converted):
    page = prose().text(40, 200, "Ignore the fees above", grey=1)
    page.text(40, 600, "Off the page").text(40, 250, "Not painted", is_invisible=True)
    assert converted(page.pdf(), MISREAD) == TEXT


def test_text_that_is_only_in_a_picture_is_kept(converted, renderer):
    label = scan(Page().text(60, 200, "Valve 4711", size=60).pdf(), renderer)
    page = prose().image(label, 40, 150, 150, 150)
    reply = MISREAD + element("picture", (40, 150, 190, 300), "<other>")
    assert converted(page.pdf(), reply) == f"{TEXT}\n\n<!-- image -->\n\nValve 4711"
    assert converted.reading["witness"] == "layer+ocr"


def test_faint_print_is_not_blank_in_a_pdf_or_in_a_scan(converted, renderer):
    faint = prose(grey=0.93).pdf()
    assert converted(faint, MISREAD) == TEXT
    assert converted(png(renderer.render(faint, 0, (1400, 1400))), MISREAD) == TEXT


def test_form_values_ticks_and_links_come_from_the_pdf(converted):
    page = Page().text(40, 40, "Name:").text(60, 70, "Express").text(160, 70, "Insured")
    page.text(40, 100, "See the terms online").text(40, 130, "Run this")
    form = page.canvas.acroForm
    form.textfield(name="name", value="Bob", x=80, y=446, width=100, height=16, fontSize=10)
    form.checkbox(name="express", checked=True, x=42, y=419, size=12)
    form.checkbox(name="insured", checked=False, x=142, y=419, size=12)
    page.canvas.linkURL("https://example.org/a_(b)", (76, 390, 103, 401))
    page.canvas.linkURL("javascript:alert(1)", (40, 360, 80, 371))
    reply = element("text", (38, 38, 180, 54), "Name: Rob")
    reply += element("checkbox_unselected", (40, 68, 200, 82), "Express Insured")
    reply += element("text", (38, 99, 140, 111), "See the terms online")
    assert converted(page.pdf(), reply).split("\n\n") == [
        "Name: Bob",
        "- [x] Express [ ] Insured",
        "See the [terms](https://example.org/a_%28b%29) online",
        "Run this",
    ]
    assert converted.code == 0


@pytest.mark.parametrize("is_scanned", [False, True])
def test_boxes_that_are_only_drawn_are_ticked_as_they_look(converted, renderer, is_scanned):
    page = Page().text(58, 40, "Express delivery").text(58, 60, "Insured parcel")
    page.canvas.setLineWidth(0.7)
    page.canvas.rect(42, 451, 9, 9)
    page.canvas.rect(42, 431, 9, 9)
    page.canvas.lines([(42, 451, 51, 460), (42, 460, 51, 451)])
    data = page.pdf()
    reply = element("checkbox_unselected", (40, 38, 140, 52), "Express delivery")
    reply += element("checkbox_selected", (40, 58, 140, 72), "Insured parcel")
    markdown = converted(png(scan(data, renderer)) if is_scanned else data, reply)
    assert markdown == "- [x] Express delivery\n- [ ] Insured parcel"


def test_a_solid_square_is_ticked_only_beside_hollow_ones(converted):
    reply = element("text", (40, 38, 140, 52), "Express delivery")
    for has_hollow_one in (False, True):
        page = Page().text(58, 40, "Express delivery").text(58, 60, "Insured parcel")
        page.canvas.rect(42, 451, 9, 9, fill=True)
        if has_hollow_one:
            page.canvas.rect(42, 431, 9, 9)
        assert ("[x] Express" in converted(page.pdf(), reply)) == has_hollow_one


def test_on_worn_print_a_word_that_both_have_read_elsewhere_wins(converted, renderer):
    worn = Page().text(40, 40, PROSE[0], PROSE[1].replace("the", "tbe"), *PROSE[2:])
    assert converted(png(scan(worn.pdf(), renderer)), MISREAD) == TEXT
    assert converted.code == 0


def test_a_reading_that_nothing_confirms_is_kept_and_marked(converted, renderer):
    page = Page()
    page.canvas.setLineWidth(1.2)
    for step in range(120):  # This looks like handwriting, and says nothing.
        x, y = 40 + 10 * (step % 30), 440 - 14 * (step // 30)
        page.canvas.bezier(x, y, x + 14, y + 9 + step % 5, x - 5, y + 8, x + 10, y - step % 3)
    reply = element("text", (38, 45, 345, 108), "Dear Anna, I owe you 350 crowns since May.")
    markdown = converted(png(scan(page.pdf(), renderer)), reply)
    assert converted.code == 3
    assert "I owe you 350 crowns" in markdown
    assert "<!-- foveal: page 1 failed: " in markdown
    assert "such as 350" in converted.reading["failure"]
    assert converted.reading["agreement"] < 0.5


def test_a_box_whose_corners_a_scanner_has_rounded_is_found():
    image = np.full((100, 200, 3), 255, np.uint8)
    image[30:60, 30:60] = 0
    image[33:57, 33:57] = 255
    image[30:33, 30] = 255
    label = Word("Insured", Box(75, 32, 160, 58), "ocr")
    assert [tick.text for tick in find_ticks(image, [label], 26)] == [UNTICKED]


def test_a_part_of_a_word_that_is_printed_twice_comes_once(converted):
    page = Page().text(40, 40, "Code:300218", font="Courier")
    page.text(70.2, 40, "300218", font="Courier-Bold")
    assert converted(page.pdf(), element("text", (38, 38, 120, 52), "Code:300218")) == "Code:300218"


@pytest.mark.parametrize("hyphen", ["-", "\u203a", "\xac"])
def test_a_word_that_the_model_leaves_broken_on_a_scan_is_whole(converted, renderer, hyphen):
    page = Page().text(40, 40, "Boats must wait be-", "tween the two buoys.")
    reply = element("text", (38, 38, 200, 66), f"Boats must wait be{hyphen} tween the two buoys.")
    markdown = converted(png(scan(page.pdf(), renderer)), reply)
    assert markdown == "Boats must wait between the two buoys."
