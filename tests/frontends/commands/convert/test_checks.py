"""How `foveal convert` mends a model's reply, or says that it cannot."""

import pytest

from tests.frontends.commands.convert.pages import (
    PROSE,
    Page,
    element,
    markdown_table,
    otsl,
    png,
    scan,
)

PRICES = [
    ["Item", "Depot", "Units", "Price", "Tax"],
    ["Deck lamp", "Porto", "12", "41.50", "0"],
    ["Bilge pump", "Tartu", "", "310.00", "0"],
    ["Deck lamp", "Porto", "12", "41.50", "0"],
    ["Rope", "Graz", "700", "0.85", "4"],
]
TABLE_BOX = (40, 100, 440, 180)
WRONG_TABLES = {
    "empty": [],
    "a digit": [[cell.replace("310", "370") for cell in row] for row in PRICES],
    "a lost column": [row[:2] + row[3:] for row in PRICES],
    "merged columns": [[f"{row[0]} {row[1]}", *row[2:]] for row in PRICES],
    "a shifted row": [*PRICES[:2], ["Bilge pump", "Tartu", "310.00", "0", ""], *PRICES[3:]],
    "a lost row": PRICES[:3] + PRICES[4:],
    "an invented row": [*PRICES, ["Anchor", "Lyon", "3", "99.00", "0"]],
}


def paragraphs(count):
    """Return a page with so many paragraphs, the element of each, and the text of each."""
    page = Page()
    elements = []
    texts = []
    for index in range(count):
        top = 40 + 60 * index
        lines = [f"Rule {index + 1} of the port says this.  " + PROSE[index % 4][:30], *PROSE[:2]]
        page.text(40, top, *lines)
        texts.append(" ".join(" ".join(lines).split()))
        elements.append(element("text", (38, top - 1, 400, top + 36), texts[-1]))
    return page, elements, texts


def test_what_the_model_left_out_is_added_in_place_and_what_it_invented_is_removed(converted):
    page, elements, texts = paragraphs(6)
    invented = element("text", (38, 440, 400, 460), "Total due: 912.00")
    reply = "".join([*elements[:2], elements[1], *elements[3:], invented])
    assert converted(page.pdf(), reply).split("\n\n") == texts
    assert converted.code == 0
    assert converted.reading["steps"] == ["model", "text removed", "text added"]


@pytest.mark.parametrize("is_ruled", [False, True])
@pytest.mark.parametrize("fault", WRONG_TABLES)
def test_a_wrong_table_comes_out_right(converted, fault, is_ruled):
    page = Page().table(40, 100, PRICES, is_ruled=is_ruled)
    assert converted(page.pdf(), otsl(TABLE_BOX, WRONG_TABLES[fault])) == markdown_table(PRICES)
    assert converted.code == 0
    assert ("table built from positions" in converted.reading["steps"]) == (fault != "a digit")


def test_a_scanned_table_is_checked_too(converted, renderer):
    image = scan(Page().table(40, 100, PRICES, is_ruled=True).pdf(), renderer)
    reply = otsl(TABLE_BOX, WRONG_TABLES["a lost column"])
    assert converted(png(image), reply) == markdown_table(PRICES)


@pytest.mark.parametrize(
    "reply", ["", element("picture", TABLE_BOX), otsl((40, 100, 440, 132), PRICES[:2])]
)
def test_a_table_that_the_model_missed_in_whole_or_in_part_is_found(converted, reply):
    markdown = converted(Page().table(40, 100, PRICES).pdf(), reply)
    assert markdown.removeprefix("<!-- image -->\n\n") == markdown_table(PRICES)


def test_cells_of_several_lines_and_merged_cells_keep_their_rows(converted):
    rows = [
        ["Part", "Note", "Cost"],
        *([f"Hinge {n}", f"Fits door {n}\nbut no other", f"{n}.50"] for n in range(4)),
    ]
    page = Page().table(40, 100, rows, height=28, is_ruled=True)
    assert converted(page.pdf(), otsl((40, 100, 280, 240), [])) == markdown_table(rows)

    page = Page().text(150, 87, "Sales by year", size=9)
    page.table(40, 100, [["Town", "2030", "2031"], ["Graz", "5", "6"]])
    cells = "<ecel><ched>Sales by year<lcel><nl><ched>Town<ched>2030<ched>2031<nl>"
    cells += "<rhed>Graz<fcel>5<fcel>8<nl>"
    expected = [["", "Sales by year", ""], ["Town", "2030", "2031"], ["Graz", "5", "6"]]
    assert converted(page.pdf(), element("otsl", (40, 85, 280, 132), cells)) == markdown_table(
        expected
    )
    assert converted.reading["steps"] == ["model"]


def test_the_model_is_spared_the_cells_of_a_large_ruled_table(converted):
    rows = [[f"{row * 37 + column}" for column in range(8)] for row in range(35)]
    page = Page().table(40, 20, rows, width=50, height=12, size=7, is_ruled=True)
    page.text(40, 450, *PROSE[:2])
    note = element("text", (38, 449, 400, 475), " ".join(PROSE[:2]))
    markdown = converted(page.pdf(), otsl((40, 20, 440, 440), rows), note)
    assert markdown == f"{markdown_table(rows)}\n\n{' '.join(PROSE[:2])}"
    _, second = converted.server.requests
    assert second["messages"][1]["content"][0]["text"].endswith("<loc_440></otsl>")


def test_a_loop_is_closed_and_the_model_goes_on_after_it(converted):
    page, elements, texts = paragraphs(3)
    looping = elements[0].replace("</text>", " ." * 5000)
    assert converted(page.pdf(), looping, "".join(elements[1:])).split("\n\n") == texts
    assert (converted.code, converted.reading["steps"]) == (0, ["model", "loop stopped"])
    second = converted.server.requests[1]
    assert second["continue_final_message"]
    assert len(second["messages"][1]["content"][0]["text"]) < 400


def test_after_a_repeat_only_the_rest_of_the_page_is_shown_again(converted):
    page, elements, texts = paragraphs(6)
    markdown = converted(page.pdf(), "".join(elements[:2]) * 50, "".join(elements[2:]))
    assert markdown.split("\n\n") == texts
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
