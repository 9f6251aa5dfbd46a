"""The tags that docling's models write, as Markdown."""

import re

from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.tokens import DocumentToken

_KNOWN = frozenset(DocumentToken.get_special_tokens())
_NUMBERED = re.compile(r"</?(?:loc|key|value|link|section_header_level)_\d+>|<_[^<>]+_>")
_OPENING = re.compile(r"<(?:[^<>]*>)?")
# docling-core takes any "<" for the start of a tag, which loses `List<int>` or a cell's "<0.05".
_LESS_THAN = "\ufdd0"  # a noncharacter
# It also passes over these, and writes a form's keys and values as a placeholder.
_AS_TEXT = re.compile(r"<(/?)(?:paragraph|reference|handwritten_text|smiles|(?:key|value)_\d+)>")
_REGION = re.compile(r"</?key_value_region>")


def to_markdown(reply: str) -> str:
    """With the page's header and footer. A reply that has no elements is kept as it is."""
    tags = _REGION.sub("", _AS_TEXT.sub(r"<\1text>", _OPENING.sub(_escaped, reply)))
    pages = DocTagsDocument.from_doctags_and_image_pairs([tags], None)
    document = DoclingDocument.load_from_doctags(pages)
    for item in document.texts:  # which the export escapes, except in code
        item.text = item.text.replace(_LESS_THAN, "<")
    layers = {ContentLayer.BODY, ContentLayer.FURNITURE}
    markdown = document.export_to_markdown(included_content_layers=layers)
    return (markdown or re.sub("<[^>]*>", "", tags)).replace(_LESS_THAN, "&lt;").strip()


def _escaped(found: re.Match[str]) -> str:
    text = found[0]
    return text if text in _KNOWN or _NUMBERED.fullmatch(text) else _LESS_THAN + text[1:]
