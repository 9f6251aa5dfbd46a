"""Records in a converted file which source it was made from, and tells whether it was edited.

A Markdown file's last line is its stamp. A JSON file has it under the key `foveal`. Later runs read
both, so they must not change.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from frontends._commands.convert.output.markdown import FAILURE_MARK
from media import content_hash

_HASH_LENGTH = 16
_STAMP_LINE = re.compile(
    r"^<!-- foveal: source (?P<source>\w+), pages (?P<pages>\S+), text (?P<text>\w+) -->\s*",
    re.MULTILINE,
)
ALL_PAGES = "all"


class Origin(NamedTuple):
    """Says what a file was made from: a hash of the source's bytes, and which of its pages."""

    source: str
    pages: str


class Existing(NamedTuple):
    """Describes a file that is in the way. It has no `origin` if it has no stamp."""

    origin: Origin | None
    is_edited: bool
    failures: list[str]
    content_hash: str


class _JsonStamp(msgspec.Struct):
    source: str
    pages: str
    text: str
    failures: list[str]


def origin_of(data: bytes, pages: str | None) -> Origin:
    """Return the origin of a conversion of this source. It blocks."""
    return Origin(_hash(data), "".join(pages.split()) if pages else ALL_PAGES)


def stamped_markdown(markdown: str, origin: Origin) -> bytes:
    fields = f"source {origin.source}, pages {origin.pages}, text {_text_hash(markdown)}"
    return f"{markdown}\n\n<!-- foveal: {fields} -->\n".encode()


def stamped_json(document: dict[str, Any], origin: Origin, failures: list[str]) -> bytes:
    stamp = _JsonStamp(origin.source, origin.pages, _hash(msgspec.json.encode(document)), failures)
    return msgspec.json.format(msgspec.json.encode(document | {"foveal": stamp})) + b"\n"


def read_existing(target: Path) -> Existing:
    """Return what the stamp and the marks of a converted file say. It blocks."""
    data = target.read_bytes()
    if target.suffix.lower() == ".json":
        with suppress(msgspec.DecodeError, UnicodeError, KeyError):
            document = msgspec.json.decode(data, type=dict[str, Any])
            stamp = msgspec.convert(document.pop("foveal"), _JsonStamp)
            is_edited = _hash(msgspec.json.encode(document)) != stamp.text
            return Existing(
                Origin(stamp.source, stamp.pages), is_edited, stamp.failures, _hash(data)
            )
        return Existing(None, is_edited=True, failures=[], content_hash=_hash(data))

    text = data.decode("utf-8-sig", errors="replace")
    failures = FAILURE_MARK.findall(text)
    line = _STAMP_LINE.search(text)
    if line is None:
        return Existing(None, is_edited=True, failures=failures, content_hash=_hash(data))
    is_edited = _text_hash(text[: line.start()] + text[line.end() :]) != line["text"]
    return Existing(Origin(line["source"], line["pages"]), is_edited, failures, _hash(data))


def _text_hash(markdown: str) -> str:
    """Return a hash that a change of line endings, as git or an editor makes, leaves as it is."""
    return _hash(markdown.replace("\r\n", "\n").strip().encode())


def _hash(data: bytes) -> str:
    return content_hash(data)[:_HASH_LENGTH]
