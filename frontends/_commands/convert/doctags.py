"""Turns the DocTags that docling's models write into Markdown. It runs in a worker thread."""

import re

from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.tokens import DocumentToken

from frontends._commands.convert.nesting import has_elements, well_nested

_KNOWN_TAGS = frozenset([*DocumentToken.get_special_tokens(), "<references>", "</references>"])
_PARAMETERISED_TAG = re.compile(r"</?(?:loc|key|value|link|section_header_level)_\d+>|<_[^<>]+_>")
_POSSIBLE_TAG = re.compile(r"<(?:[^<>]*>)?")
# docling-core takes any "<" for the start of a tag, which loses `List<int>` or a cell's "<0.05".
# So this Unicode noncharacter stands in for it.
_ESCAPED_LESS_THAN = "\ufdd0"
# docling-core also skips these elements, and writes a form's keys and values as a placeholder.
_TAG_TO_READ_AS_TEXT = re.compile(
    r"<(/?)(?:paragraph|references?|handwritten_text|smiles|section_header_level_0"
    r"|(?:key|value)_\d+)>"
)
# Only the contents of these regions are kept. A `document_index` makes docling-core raise.
_REGION_TAG = re.compile(r"</?(?:key_value_region|document_index)>")
_PICTURE_WITH_CLASS = re.compile(r"(<picture>(?:<loc_\d+>)*)(<[a-z_]+>)")


def to_markdown(reply: str) -> str:
    """Return the page as Markdown, with its header and footer.

    A reply that has no elements keeps its text as it is.
    """
    tags = _PICTURE_WITH_CLASS.sub(_drop_unknown_class, reply)
    tags = _POSSIBLE_TAG.sub(_escape_unless_tag, tags)
    tags = _TAG_TO_READ_AS_TEXT.sub(r"<\1text>", tags)
    tags = _REGION_TAG.sub("", tags)
    markdown = _export(tags) if has_elements(tags) else re.sub("<[^>]*>", "", tags)
    return markdown.replace(_ESCAPED_LESS_THAN, "&lt;").strip()


def _export(tags: str) -> str:
    """Return the Markdown that docling-core makes of one page's tags."""
    pages = DocTagsDocument.from_doctags_and_image_pairs([well_nested(tags)], None)
    document = DoclingDocument.load_from_doctags(pages)
    # The export escapes these texts by itself, except in code.
    for item in document.texts:
        item.text = item.text.replace(_ESCAPED_LESS_THAN, "<")
    layers = {ContentLayer.BODY, ContentLayer.FURNITURE}
    return document.export_to_markdown(included_content_layers=layers)


def _drop_unknown_class(match: re.Match[str]) -> str:
    """Drop a `<picture>`'s class if docling-core has no token for it. It is no text of the page."""
    opening, class_tag = match.groups()
    return opening + class_tag if class_tag in _KNOWN_TAGS else opening


def _escape_unless_tag(match: re.Match[str]) -> str:
    text = match[0]
    if text in _KNOWN_TAGS or _PARAMETERISED_TAG.fullmatch(text):
        return text
    return _ESCAPED_LESS_THAN + text.removeprefix("<")
