"""Reading the values of a page's form fields and its links, in the PDF worker process."""

from collections.abc import Iterator
from typing import Any, cast

from pikepdf import Array, Dictionary, Name, String

from media._decoders.pdf_jobs import forms
from media._decoders.pdf_jobs.annotations import HIDDEN_FLAGS
from media._decoders.pdf_jobs.objects import has_flag, inherited, rectangle, string_bytes
from media._decoders.pdf_jobs.placement import Placement
from media._decoders.pdf_layout import PdfField, PdfLink, Rectangle

_PASSWORD_FLAG = 1 << 13  # This is a bit of /Ff.


def page_fields(page: Dictionary, placement: Placement) -> list[PdfField]:
    """Return the check boxes and radio buttons, and the other fields that show a value."""
    fields = []
    for widget, box in _annotations(page, Name.Widget, placement):
        field = cast(Dictionary, widget.copy())
        forms.inherit_entries(widget, field)
        if field.get("/FT") == Name.Btn:
            if not has_flag(field, "/Ff", forms.PUSH_BUTTON_FLAG):
                fields.append(PdfField(box, field.get("/AS", Name.Off) != Name.Off))
        elif not has_flag(field, "/Ff", _PASSWORD_FLAG):
            text = _shown_text(field)
            if text.strip():
                fields.append(PdfField(box, text))
    return fields


def page_links(page: Dictionary, placement: Placement) -> list[PdfLink]:
    """Return the links that lead out of the document."""
    links = []
    for link, box in _annotations(page, Name.Link, placement):
        action = link.get("/A")
        uri = string_bytes(inherited(action, "/URI")) if isinstance(action, Dictionary) else b""
        if uri:
            links.append(PdfLink(box, uri.decode(errors="replace")))
    return links


def _annotations(
    page: Dictionary, subtype: Name, placement: Placement
) -> Iterator[tuple[Dictionary, Rectangle]]:
    """Yield each annotation of one kind that a viewer shows, with its place."""
    annotations = page.get("/Annots")
    if not isinstance(annotations, Array):
        return
    for annotation in annotations.as_list():
        if not isinstance(annotation, Dictionary) or annotation.get("/Subtype") != subtype:
            continue
        edges = rectangle(annotation.get("/Rect"))
        if edges is not None and not has_flag(annotation, "/F", HIDDEN_FLAGS):
            yield annotation, placement.rectangle([edges[:2], edges[2:]])


def _shown_text(field: Dictionary) -> str:
    """Return a field's value. For a choice, that is the label of each chosen option."""
    labels = {}
    options: Any = field.get("/Opt")
    if isinstance(options, Array):
        for option in options.as_list():
            if isinstance(option, Array) and len(option) == 2:
                labels[_text(option[0])] = _text(option[1])
    value: Any = field.get("/V")
    chosen = list(value.as_list()) if isinstance(value, Array) else [value]
    return ", ".join(labels.get(_text(item), _text(item)) for item in chosen)


def _text(value: Any) -> str:
    return str(value) if isinstance(value, String) else ""
