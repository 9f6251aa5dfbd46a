"""The files that `foveal convert` writes, and what a later run makes of them."""

import json
import os

import pytest
from docling_core.types.doc.document import DoclingDocument
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image

import media
from engine import InvalidRequestError
from frontends._commands.convert.output.markdown import FAILURE_MARK, page_markdown
from frontends._commands.convert.page import Block, Cell, ConvertedPage, Span
from tests.frontends.commands.convert.pages import PROSE, Page, element, otsl

TEXT = " ".join(PROSE)
REPLY = element("text", (38, 38, 380, 90), TEXT)
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [
    *"*_`~#>-+|\\[]()<&;!$:. 1a",
    "<b>",
    "&amp;",
    "<!-- foveal: page 1 failed: x -->",
    "---",
    "```",
]


def written(*blocks):
    return page_markdown(ConvertedPage(1, blocks), is_numbered=False, image_links={})


def notice(*lines):
    return Page().text(40, 40, *(lines or PROSE)).pdf()


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=9).map("".join))
@example("[a]: b")
def test_the_pages_text_is_only_ever_text(text):
    text = " ".join(text.split()) or "a"
    spans = (Span(text),)
    blocks = [Block(kind, spans, level=1) for kind in ("text", "heading", "list_item")]
    for block in [*blocks, Block("table", cells=(Cell(0, 0, spans),))]:
        markdown = written(block)
        [inline] = [token for token in PARSER.parse(markdown) if token.type == "inline"]
        assert [(child.type, child.content) for child in inline.children] == [("text", text)]
        assert "<!--" not in markdown
    code = written(Block("code", (Span(f"a\n{text}"),)))
    assert [token.type for token in PARSER.parse(code)] == ["fence"]
    assert not FAILURE_MARK.search(code)


@pytest.mark.parametrize(
    "text",
    ["MAX_BODY_SIZE or a_b", "2 * 3 < 7 & p<0.05", "$5 to $12", "C:\\Temp\\a [1] AT&T", "5*"],
)
def test_ordinary_text_is_not_escaped(text):
    assert written(Block("text", (Span(text),))) == text


def figure_page():
    page = Page().text(40, 10, "Port of Graz", size=8).text(40, 40, *PROSE)
    page.canvas.setFillColorRGB(0, 0, 1)
    page.canvas.circle(90, 300, 50, fill=1)
    page.table(40, 300, [["Day", "Fee"], ["Monday", "12"]]).text(40, 400, "• One").text(
        60, 415, "• Two"
    )
    reply = element("page_header", (38, 8, 120, 20), "Port of Graz") + REPLY
    reply += element("picture", (40, 150, 140, 250))
    reply += otsl((40, 300, 200, 332), [["Day", "Fee"], ["Monday", "12"]])
    reply += element("list_item", (38, 399, 100, 411), "One") + element(
        "list_item", (58, 414, 100, 426), "Two"
    )
    return page.pdf(), reply


def test_figures_are_saved_and_headers_can_be_left_out(converted, tmp_path):
    assert converted(*figure_page()).startswith("Port of Graz\n\n")
    markdown = converted(*figure_page(), images=True, no_headers=True)
    assert markdown.startswith(f"{TEXT}\n\n![](page.foveal-images/page-1-1.png)\n\n")
    with Image.open(tmp_path / "page.foveal-images/page-1-1.png") as figure:
        assert figure.getpixel((figure.width // 2, figure.height // 2)) == (0, 0, 255)
        assert figure.getpixel((0, 0)) == (255, 255, 255)


def test_json_is_doclings_document_with_boxes_in_points(converted, tmp_path):
    converted(*figure_page(), format="json", images=True)
    document = DoclingDocument.load_from_json(tmp_path / "page.json")
    header, text, one, two = document.texts
    assert (header.content_layer, text.text) == ("furniture", TEXT)
    box = text.prov[0].bbox
    assert (box.l, box.t, box.b) == pytest.approx((40, 40, 86), abs=1)
    assert document.pages[1].size.width == pytest.approx(500, abs=0.5)
    assert [cell.text for cell in document.tables[0].data.table_cells] == [
        "Day",
        "Fee",
        "Monday",
        "12",
    ]
    assert (tmp_path / document.pictures[0].image.uri).exists()
    assert two.parent.resolve(document).parent.resolve(document) is one

    converted(*figure_page(), format="json", force=False)
    assert converted.server.requests == []
    converted(notice(), REPLY, format="json", force=False)
    assert len(json.loads((tmp_path / "page.json").read_text())["texts"]) == 1


def test_a_changed_source_is_converted_again_unless_its_markdown_was_edited(converted, capsys):
    assert converted(notice(), REPLY) == TEXT
    converted.target.write_bytes(converted.target.read_bytes().replace(b"\n", b"\r\n"))
    converted(notice(), force=False)
    assert (converted.code, converted.server.requests) == (0, [])
    assert converted(notice("Closed"), REPLY, force=False) == "Closed"

    converted.target.write_text("My note\n" + converted.target.read_text())
    assert (converted(notice("Closed"), force=False), converted.code) == ("My note\nClosed", 0)
    assert (converted(notice(), REPLY, force=False), converted.code) == ("My note\nClosed", 3)
    assert "it has changed, but" in capsys.readouterr().err

    converted.target.write_text("No stamp")
    os.utime(converted.target, (0, 0))
    assert (converted(notice(), force=False), converted.code) == ("No stamp", 0)
    assert "it is newer than" in capsys.readouterr().err


def test_pages_keep_their_numbers_and_a_part_does_not_pass_for_the_whole(converted, capsys):
    page = Page()
    for word in ("First", "Second"):
        page.text(40, 40, word).canvas.showPage()
    data = page.text(40, 40, "Third").pdf()
    assert converted(data, pages="2") == "<!-- page 2 -->\n\nSecond"
    assert converted(data, force=False).count("<!-- page") == 3
    assert converted(data, force=False, pages="3").count("<!-- page") == 3
    converted(data, pages="4-")
    assert converted.code == 3
    assert "asks for page 4, but the file has 3" in capsys.readouterr().err
    with pytest.raises(InvalidRequestError, match="pages: must be like"):
        converted(data, pages="two")


def test_a_draft_of_markdown_resumes_and_is_checked(converted, tmp_path):
    data = notice()
    key = media.content_hash((data, b'["scripted",null,null,null,{}]', None))
    page = {"number": 1, "markdown": TEXT.replace("250", "280") + "\n\nOther", "failure": None}
    name = f".foveal-{media.content_hash(b'page.md')[:16]}"
    (tmp_path / name).write_text("\n" + json.dumps({"key": key, "page": page}))
    assert converted(data, force=False) == TEXT
    assert (converted.server.requests, converted.reading["steps"][0]) == ([], "draft checked")
    assert not (tmp_path / name).exists()
