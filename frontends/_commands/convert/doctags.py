"""The tags that docling's models write, as Markdown."""

import re

from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.tokens import DocumentToken

from frontends._commands.convert.nesting import has_elements, well_nested

_KNOWN = frozenset([*DocumentToken.get_special_tokens(), "<references>", "</references>"])
_NUMBERED = re.compile(r"</?(?:loc|key|value|link|section_header_level)_\d+>|<_[^<>]+_>")
_OPENING = re.compile(r"<(?:[^<>]*>)?")
# docling-core takes any "<" for the start of a tag, which loses `List<int>` or a cell's "<0.05".
_LESS_THAN = "\ufdd0"  # a noncharacter
# It also passes over these, and writes a form's keys and values as a placeholder.
_AS_TEXT = re.compile(
    r"<(/?)(?:paragraph|references?|handwritten_text|smiles|section_header_level_0"
    r"|(?:key|value)_\d+)>"
)
_REGION = re.compile(r"</?(?:key_value_region|document_index)>")  # the second makes it raise
_PICTURE_KIND = re.compile(r"(<picture>(?:<loc_\d+>)*)<[a-z_]+>")


def to_markdown(reply: str) -> str:
    """With the page's header and footer. A reply that has no elements is kept as it is."""
    tags = _OPENING.sub(_escaped, _PICTURE_KIND.sub(_if_known, reply))
    tags = _REGION.sub("", _AS_TEXT.sub(r"<\1text>", tags))
    if not has_elements(tags):
        return re.sub("<[^>]*>", "", tags).replace(_LESS_THAN, "&lt;").strip()
    pages = DocTagsDocument.from_doctags_and_image_pairs(["".join(well_nested(tags))], None)
    document = DoclingDocument.load_from_doctags(pages)
    for item in document.texts:  # which the export escapes, except in code
        item.text = item.text.replace(_LESS_THAN, "<")
    layers = {ContentLayer.BODY, ContentLayer.FURNITURE}
    markdown = document.export_to_markdown(included_content_layers=layers)
    return markdown.replace(_LESS_THAN, "&lt;").strip()


def _if_known(found: re.Match[str]) -> str:
    """A kind of picture that docling-core has no token for is no text of the page."""
    return found[0] if found[0].removeprefix(found[1]) in _KNOWN else found[1]


def _escaped(found: re.Match[str]) -> str:
    text = found[0]
    return text if text in _KNOWN or _NUMBERED.fullmatch(text) else _LESS_THAN + text[1:]
