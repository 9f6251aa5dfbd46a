"""The words of a PDF's text layer, where PDFium's own text has them wrong."""

from contextlib import closing

import pytest

import media
from tests.media.documents import pdf, stream

FONT = "/Subtype /Type1 /BaseFont /Helvetica"


@pytest.fixture(scope="module")
def renderer():
    with closing(media.PdfRenderer()) as started:
        yield started


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (r"[(Jim) -20 (\302)] TJ 19 0 Td [(enez) -300 (and)] TJ", ["Jiménez", "and"]),
        ("[(that) -150 (as)] TJ", ["that", "as"]),
        ("2 Tc (SPACED) Tj", ["SPACED"]),
        ("/F 40 Tf (O) Tj /F 12 Tf 32 20 Td (ver time) Tj", ["Over", "time"]),
    ],
)
def test_words_are_as_they_look(renderer, content, words):
    data = pdf(
        (f"BT /F 12 Tf 30 700 Td {content} ET", f"/Resources << /Font << /F << {FONT} >> >> >>")
    )
    layout = renderer.layout(data, 0, memory=1 << 29)
    assert [word.text for word in layout.words] == words
    assert not any(word.script for word in layout.words)


def test_the_letters_of_an_arabic_ligature_keep_their_order(renderer):
    codes = "1 begincodespacerange <00> <FF> endcodespacerange"
    letters = stream(f"{codes} 3 beginbfchar <61> <0645> <62> <06440627> <63> <0633> endbfchar")
    resources = f"/Resources << /Font << /F << {FONT} /ToUnicode 3 0 R >> >> >>"
    data = pdf(("BT /F 12 Tf 30 700 Td (abc) Tj ET", resources), objects=[letters])
    [word] = renderer.layout(data, 0, memory=1 << 29).words
    assert word.text == "\u0633\u0644\u0627\u0645"
