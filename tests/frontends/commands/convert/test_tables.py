"""How `foveal convert` checks a table, and builds one from positions."""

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
    markdown = converted(page.pdf(), otsl((40, 20, 440, 440), rows))
    assert markdown == f"{markdown_table(rows)}\n\n{' '.join(PROSE[:2])}"
    assert converted.code == 0
    assert converted.reading["model_agreement"] == 0  # Its reply was cut before the first cell.


def test_cells_that_slipped_past_an_empty_one_go_back_under_their_headings(converted):
    rows = [
        ["Item", "Due", "Paid", "Order"],
        *([f"Lamp {n}", f"{n}.50", "0.00", ""] for n in range(3)),
    ]
    slipped = [rows[0], *([item, "", due, paid] for item, due, paid, _ in rows[1:])]
    markdown = converted(Page().table(40, 100, rows).pdf(), otsl((40, 100, 360, 164), slipped))
    assert markdown == markdown_table(rows)


def test_borders_give_merged_cells(converted):
    page = Page()
    cells = [(0, 0, 1, 2, "Port\nof call"), (1, 0, 2, 1, "Fees"), (1, 1, 1, 1, "Day")]
    cells += [(2, 1, 1, 1, "Night"), (0, 2, 1, 2, "Porto\nNorth")]
    cells += [(column, row, 1, 1, f"{row}{column}") for row in (2, 3) for column in (1, 2)]
    for column, row, width, height, text in cells:
        page.table(40 + 40 * column, 100 + 15 * row, [[text]], 40 * width, 15 * height, 9, True)
    assert converted(page.pdf(), otsl((40, 100, 160, 160), [])) == markdown_table(
        [
            ["Port of call", "Fees", ""],
            ["", "Day", "Night"],
            ["Porto North", "21", "22"],
            ["", "31", "32"],
        ]
    )


def test_a_sentence_between_two_tables_parts_them(converted):
    rows = [["Town", "Berths"], ["Graz", "5"], ["Tartu", "16"]]
    page = Page().table(40, 100, PRICES).text(43, 190, PROSE[0]).table(40, 215, rows, width=120)
    markdown = converted(page.pdf(), otsl((40, 100, 440, 265), []))
    assert markdown.split("\n\n") == [markdown_table(PRICES), PROSE[0], markdown_table(rows)]


def test_cells_that_the_model_wrote_as_loose_texts_make_a_table(converted):
    reply = "".join(
        element("text", (42 + 80 * column, 102 + 16 * row, 100 + 80 * column, 113 + 16 * row), cell)
        for column in range(5)
        for row, cell in enumerate(cells[column] for cells in PRICES)
        if cell
    )
    assert converted(Page().table(40, 100, PRICES).pdf(), reply) == markdown_table(PRICES)


def test_amounts_that_the_model_missed_stay_beside_their_labels(converted):
    rows = [["Net", "100.00"], ["Tax", "19.00"], ["Total", "119.00"]]
    page = Page().text(40, 40, *PROSE).table(200, 120, rows, height=11)
    markdown = converted(page.pdf(), element("text", (38, 38, 380, 90), " ".join(PROSE)))
    assert markdown.split("\n\n")[1:] == [cell for row in rows for cell in row]


def test_headings_that_fit_no_column_get_a_mark(converted):
    page = Page().table(40, 124, PRICES[1:], is_ruled=True)
    page.table(40, 100, [["Item", "Depot", "", "Price", "Tax"]], height=24, is_ruled=True)
    page.text(203, 102, "In", size=9).text(255, 112, "Out", size=9)
    converted(page.pdf(), otsl((40, 100, 440, 188), []))
    assert converted.code == 3
    assert converted.reading["failure"] == "the columns of a table are unclear"
