"""Several files keep their names and their boundaries, and a lone file's prompt has neither."""

import pytest

from engine import InvalidRequestError
from engine._inputs.chat.escaper import Escaper
from engine._inputs.chat.messages import read_messages
from engine._inputs.chat.page_expansion import expand_pages
from engine._inputs.chat.unknown_keys import UnknownKeys

ASK = {"type": "text", "text": "Why?"}
FILE = {"type": "file", "file": b"pdf"}
OLD = {"type": "file", "file": {"filename": "old.pdf", "file_data": "AAAA"}}
NEW = FILE | {"filename": "new\n.pdf"}


def shown(contents, pages, escape=str):
    """Return each message's text, with a # for each page."""
    keys = UnknownKeys()
    messages = [{"role": "user", "content": content} for content in contents]
    chat, parts = read_messages(messages, Escaper(escape, int), keys)
    assert keys.ignored == ()
    if max(pages) > 1:
        chat, parts = expand_pages(chat, parts, pages)
    return ["".join(part.get("text", "#") for part in message["content"]) for message in chat]


@pytest.mark.parametrize(
    ("contents", "pages", "expected"),
    [
        ([[OLD, NEW, ASK]], [1, 2], ["File 1: old.pdf\n#\nFile 2: new .pdf\n##Why?"]),
        ([[OLD, FILE]], [1, 1], ["File 1: old.pdf\n#\nFile 2:\n#"]),
        ([[OLD], [NEW]], [2, 1], ["File 1: old.pdf\n##", "File 1: new .pdf\n#"]),
        ([[FILE, FILE, ASK]], [2, 1], ["File 1:\n##\nFile 2:\n#Why?"]),
        ([[FILE, ASK, FILE]], [2, 2], ["##Why?##"]),
        ([[FILE, FILE]], [1, 1], ["##"]),
        ([[FILE, {"type": "image", "image": b"png"}]], [2, 1], ["###"]),
        ([[FILE, ASK]], [3], ["###Why?"]),
        ([[OLD, ASK]], [3], ["###Why?"]),
    ],
)
def test_files_get_headings_where_they_have_to_be_told_apart(contents, pages, expected):
    assert shown(contents, pages) == expected


def test_a_name_is_escaped_as_any_text_is():
    assert shown([[OLD, FILE]], [1, 1], str.upper) == ["File 1: OLD.PDF\n#\nFile 2:\n#"]


@pytest.mark.parametrize("name", [5, "a" * 2000])
def test_a_name_must_be_a_short_string(name):
    with pytest.raises(InvalidRequestError, match=r"^messages\[0\].content\[0\].filename"):
        shown([[FILE | {"filename": name}]], [1])
