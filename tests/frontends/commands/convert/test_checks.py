"""How `foveal convert` mends a model's reply, or says that it cannot."""

import numpy as np
import pytest

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks.page_check import check_page
from frontends._commands.convert.page import Block, Span
from frontends._commands.convert.witness.words import Rules, Witness, Word
from tests.frontends.commands.convert.pages import PROSE, Page, element, markdown_table
from tests.frontends.commands.convert.test_tables import PRICES, WRONG_TABLES


def paragraphs(count, raised=0):
    """Return a page with so many paragraphs, the element of each, and the text of each."""
    page = Page()
    elements = []
    texts = []
    for index in range(count):
        top = 40 + 60 * index
        lines = [f"Rule {index + 1} of the port says this.  " + PROSE[index % 4][:30], *PROSE[:2]]
        page.text(40, top, *lines)
        texts.append(" ".join(" ".join(lines).split()))
        box = (38, max(0, top - raised - 1), 400, max(0, top - raised + 36))
        elements.append(element("text", box, texts[-1]))
    return page, elements, texts


def test_what_the_model_left_out_is_added_in_place_and_what_it_invented_is_removed(converted):
    page, elements, texts = paragraphs(6)
    invented = element("text", (38, 440, 400, 460), "Total due: 912.00")
    reply = "".join([*elements[:2], elements[1], *elements[3:], invented])
    assert converted(page.pdf(), reply).split("\n\n") == texts
    assert converted.code == 0
    assert converted.reading["steps"] == ["model", "text removed", "text added"]


def test_after_a_loop_the_rest_of_the_page_is_read_again(converted):
    page, elements, texts = paragraphs(3)
    looping = elements[0].replace("</text>", " ." * 5000)
    rest = "".join(paragraphs(3, raised=53)[1][1:])
    assert converted(page.pdf(), looping, rest).split("\n\n") == texts
    assert converted.code == 0
    assert converted.reading["steps"] == ["model", "loop stopped", "rest read again"]


def test_after_a_repeat_only_the_rest_of_the_page_is_shown_again(converted):
    page, elements, texts = paragraphs(6)
    rest = "".join(paragraphs(6, raised=113)[1][2:])
    assert converted(page.pdf(), "".join(elements[:2]) * 50, rest).split("\n\n") == texts
    assert converted.code == 0
    assert converted.reading["steps"][:3] == ["model", "repeat stopped", "rest read again"]
    first, second = converted.server.requests
    assert "Rule 1" not in second["prediction"]["content"]
    assert len(str(second["messages"])) < 0.9 * len(str(first["messages"]))


@pytest.mark.parametrize(
    ("reply", "cause"), [("", "the model missed most of it"), (400, "not now")]
)
def test_the_last_resort_is_plain_text_with_a_mark(converted, reply, cause):
    page, _, texts = paragraphs(3)
    *text, mark = converted(page.pdf(), reply).split("\n\n")
    assert " ".join(text) == " ".join(texts)
    assert converted.code == 3
    assert mark.startswith(f"<!-- foveal: page 1 failed: {cause}")


def test_lists_nest_and_have_one_marker(converted):
    items = [
        (40, "1. Moor the boat"),
        (60, "• Bow line first"),
        (80, "a) Twice round"),
        (60, "• Then stern"),
        (40, "2. Pay"),
    ]
    page = Page()
    reply = "<ordered_list>"
    for index, (left, text) in enumerate(items):
        page.text(left, 40 + 15 * index, text)
        reply += element("list_item", (left, 39 + 15 * index, 200, 51 + 15 * index), text)
    assert converted(page.pdf(), reply).split("\n") == [
        "1. Moor the boat",
        "   - Bow line first",
        "     - a) Twice round",
        "   - Then stern",
        "2. Pay",
    ]


def test_code_keeps_its_literals_and_its_indentation(converted):
    code = ["if user_id == 7:", "    mask = 'XXX-XX-XXXX'", "", "done(mask)"]
    page = Page().text(40, 40, *code, font="Courier")
    reply = element("code", (38, 38, 300, 90), "<_Python_>if user _ id == 7 :\nmask = 'XXX-XX-XXX'")
    assert converted(page.pdf(), reply).split("\n") == ["```python", *code, "```"]


def test_words_are_whole_and_leaders_are_dropped(converted):
    page = Page().text(40, 40, "The read-", "ing room is self-", "locking.")
    page.text(40, 100, "Fees . . . . . . . . . . 12")
    reply = element("text", (38, 38, 200, 78), "The reading room is self-locking.")
    reply += element("text", (38, 98, 200, 112), "Fees 12")
    assert converted(page.pdf(), reply) == "The reading room is self-locking.\n\nFees 12"


def test_formulas_stay_the_models_and_exponents_come_from_the_page(converted):
    page = (
        Page().text(40, 40, "Area 10").text(75.3, 37.5, "3", size=6).text(83, 40, "if x = 12 holds")
    )
    page.text(200, 80, "y = 25 x").text(400, 80, "(4)")
    data = page.pdf()
    text = element("text", (38, 36, 200, 52), r"Area 103 if $\mathbf{x} = 1 2$ holds")
    markdown = converted(data, text + element("formula", (190, 78, 420, 92), r"y = 2 5 \, x"))
    assert (
        markdown == "Area 10<sup>3</sup> if $\\mathbf{x} = 12$ holds\n\n$$y = 25 \\, x \\tag{4}$$"
    )
    assert converted.code == 0
    for formula, cause in [("y = 26 x", "other digits"), (r"y = \frac{25", "no valid LaTeX")]:
        converted(data, text + element("formula", (190, 78, 420, 92), formula))
        assert converted.code == 3
        assert cause in converted.reading["failure"]


@pytest.mark.parametrize("is_html", [False, True])
def test_a_model_without_boxes_is_aligned_with_the_witness(converted, is_html):
    converted.server.writes_doctags = False
    page = Page().text(40, 20, "Harbour fees", size=14).text(40, 44, *PROSE)
    page.table(40, 100, PRICES).text(40, 200, "Valid until 2031")
    rows = WRONG_TABLES["a lost column"]
    table = markdown_table(rows)
    if is_html:
        table = (
            "<table>"
            + "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
            + "</table>"
        )
    text = " ".join(PROSE)
    reply = f"Here is the page:\n\n# Harbor fees\n\n{text.replace('250', '280')}\n\n{table}"
    expected = ["# Harbour fees", text, markdown_table(PRICES), "Valid until 2031"]
    assert converted(page.pdf(), f"```markdown\n{reply}\n```").split("\n\n") == expected
    assert converted.code == 0


def test_boxes_that_are_lines_off_are_moved_to_their_text(converted):
    page = Page()
    reply = ""
    expected = []
    for index, line in enumerate(PROSE):
        top = 100 + 40 * index
        heading = f"Part {'ABCD'[index] * 4}"
        page.text(40, top, heading).text(40, top + 16, line)
        reply += element("section_header_level_1", (38, top - 25, 120, top - 13), heading)
        reply += element("text", (38, top - 9, 380, top + 3), line)
        expected += [f"## {heading}", line]
    assert converted(page.pdf(), reply).split("\n\n") == expected
    assert converted.reading["steps"] == ["model"]


def test_a_sentence_that_runs_on_in_the_next_column_sets_the_order(converted):
    left = [
        "Boats that come in late",
        "at night must wait at the",
        "outer buoy until the pilot",
        "has come out to them and",
    ]
    right = [
        "has seen their papers, so",
        "that no boat runs onto the",
        "sand bank that lies across",
        "the mouth of the river.",
    ]
    page = Page().text(40, 40, *left).text(260, 40, *right).text(40, 120, *PROSE)
    reply = element("text", (38, 38, 170, 90), " ".join(left))
    reply += element("text", (38, 118, 380, 170), " ".join(PROSE))
    reply += element("text", (258, 38, 390, 90), " ".join(right))
    expected = [" ".join(lines) for lines in (left, right, PROSE)]
    assert converted(page.pdf(), reply).split("\n\n") == expected


@pytest.mark.parametrize("is_one_block", [False, True])
@pytest.mark.parametrize(
    "rows",
    [
        [("Invoice no.", "INV-418"), ("Date", "03/11/2026"), ("Order", "77120")],
        [("Name:", "Maria Reyes"), ("Town:", "York"), ("Trade:", "Pilot")],
    ],
)
def test_each_value_follows_its_label(converted, rows, is_one_block):
    page = Page()
    reply = ""
    for left, texts in zip((40, 200), zip(*rows, strict=True), strict=True):
        page.text(left, 40, *texts)
        if is_one_block:
            reply += element("text", (left - 2, 39, left + 80, 75), " ".join(texts))
            continue
        for index, text in enumerate(texts):
            reply += element("text", (left - 2, 40 + 12 * index, left + 80, 50 + 12 * index), text)
    assert converted(page.pdf(), reply).split("\n\n") == [text for row in rows for text in row]


def test_addresses_side_by_side_stay_whole_and_under_their_headings(converted):
    bill = ("Norwood Dental", "Mill House", "York YO10 5DD")
    ship = ("Harbour Lab", "31 Foss Lane", "Hull HU1 7UL")
    page = Page().text(40, 40, "Bill to", *bill).text(260, 40, "Ship to", *ship)
    reply = element("text", (38, 40, 80, 50), "Bill to")
    reply += element("text", (258, 40, 300, 50), "Ship to")
    reply += element("text", (38, 52, 130, 87), " ".join(bill))
    reply += element("text", (258, 52, 350, 87), " ".join(ship))
    expected = ["Bill to", " ".join(bill), "Ship to", " ".join(ship)]
    assert converted(page.pdf(), reply).split("\n\n") == expected


def test_a_cell_that_the_model_writes_as_a_text_stays_in_its_table():
    rows = [["Berth", "Water"], ["North", "yes"], ["South", "no"]]
    words = [
        Word(text, Box(100 + 200 * column, 40 * row, 160 + 200 * column, 40 * row + 24), "layer")
        for row, texts in enumerate(rows)
        for column, text in enumerate(texts)
    ]
    witness = Witness(words, Rules(), np.zeros((200, 64), np.uint8))
    blocks = [Block("table", box=Box(90, 0, 400, 110)), Block("text", (Span("yes"),), words[3].box)]
    [table] = check_page(blocks, witness).blocks
    assert table.text == "Berth Water North yes South no"
