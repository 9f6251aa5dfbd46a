"""Rewriting the annotations that PDFium would leave out or draw wrongly.

Programs that edit PDFs often add an annotation without an appearance stream. Viewers generate one,
but PDFium does not for typed text, lines, polygons and stamps.
"""

import re
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, String
from pypdfium2 import raw

from media._decoders.pdf_jobs.forms import AcroFormBuilder, appearance, has_flag
from media._decoders.pdf_jobs.page_tree import numbers, rectangle

_REWRITTEN = (
    raw.FPDF_ANNOT_WIDGET,
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_LINE,
    raw.FPDF_ANNOT_POLYGON,
    raw.FPDF_ANNOT_POLYLINE,
)
# These entries draw nothing, and lead to other pages or to attached files.
_REFERENCES = ("/P", "/Parent", "/Kids", "/A", "/AA", "/Dest", "/Popup", "/IRT", "/FS", "/Sound")
_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_MULTILINE = 1 << 12  # A bit of /Ff.
_COLOUR_OPERATORS = {1: "g", 3: "rg", 4: "k"}  # By the number of components.


def needs_rewriting(page: Any) -> bool:
    """Say whether PDFium's page has an annotation of a kind that `rewrite` may change."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if subtype in _REWRITTEN:
            return True
    return False


def rewrite(pdf: pikepdf.Pdf, page: Dictionary) -> Dictionary | None:
    """Replace the page's annotations with ones that stand alone, and return the form they need."""
    originals = page.get("/Annots")
    if not isinstance(originals, Array):
        return None
    form = AcroFormBuilder(pdf)
    page.Annots = Array()
    for original in originals.as_list():
        if not isinstance(original, Dictionary) or has_flag(original, "/F", _NOT_SHOWN):
            continue
        subtype = original.get("/Subtype")
        if subtype == Name.Popup:
            continue
        copy: Any = pdf.make_indirect(original.copy())
        for key in set(_REFERENCES) & set(copy.keys()):
            del copy[key]
        page.Annots.append(copy)
        if subtype == Name.Widget:
            form.add_widget(original, copy)
        elif appearance(copy) is not None:
            continue
        elif subtype in (Name.FreeText, Name.Stamp):
            _make_text_field(copy)
            form.add_field(copy)
        elif subtype in (Name.Line, Name.Polygon, Name.PolyLine):
            _draw_outline(pdf, copy)
    return form.catalog_entry()


def _make_text_field(annotation: Dictionary) -> None:
    """Turn typed text or a stamp into a text field, for which PDFium finds fonts and wraps."""
    annotation.FT = Name.Tx
    if annotation.Subtype == Name.Stamp:
        name = annotation.get("/Name")
        label = name.unparse()[1:] if isinstance(name, Name) else b"Draft"
        annotation.V = String(label)
        annotation.Q = 1
        annotation.MK = Dictionary(BC=[0])
        return
    text = annotation.get("/Contents")
    annotation.V = text if isinstance(text, String) else String("")
    annotation.Ff = _MULTILINE
    annotation.MK = Dictionary(BG=numbers(annotation.get("/C")), R=annotation.get("/Rotate", 0))
    # A size that is stated may not fit the box, and a field would hide the lines that overflow.
    style = annotation.get("/DA")
    operators = bytes(style) if isinstance(style, String) else b""
    annotation.DA = String(re.sub(rb"/\S+\s+\S+\s+Tf", b"", operators))


def _draw_outline(pdf: pikepdf.Pdf, annotation: Dictionary) -> None:
    points = numbers(annotation.get("/L", annotation.get("/Vertices")))
    box = rectangle(annotation.get("/Rect"))
    if len(points) < 4 or box is None:
        return
    width = _border_width(annotation)
    stroke = _set_colour(annotation.get("/C")).upper()
    fill = _set_colour(annotation.get("/IC"))
    path = [f"{x:f} {y:f}" for x, y in zip(points[::2], points[1::2], strict=False)]
    paint = "S"
    if annotation.Subtype == Name.Polygon:
        paint = "b" if fill else "s"
    lines = " ".join(f"{point} l" for point in path[1:])
    content = f"/Opacity gs {stroke} {fill} {width:f} w {path[0]} m {lines} {paint}"
    # The rectangle of a level line has no height.
    annotation.Rect = Array([box[0] - width, box[1] - width, box[2] + width, box[3] + width])
    look = pdf.make_stream(content.encode(), Subtype=Name.Form, BBox=annotation.Rect)
    opacity = annotation.get("/CA", 1)
    look.Resources = Dictionary(ExtGState=Dictionary(Opacity=Dictionary(CA=opacity, ca=opacity)))
    annotation.AP = Dictionary(N=look)


def _border_width(annotation: Dictionary) -> float:
    style = annotation.get("/BS")
    widths = numbers(annotation.get("/Border"))[2:]
    if isinstance(style, Dictionary):
        widths = numbers(Array([style.get("/W", 1)]))
    return widths[0] if widths else 1.0


def _set_colour(colour: Any) -> str:
    """Return the operator that makes this the fill colour, or nothing if it is no colour."""
    components = numbers(colour)
    if len(components) not in _COLOUR_OPERATORS:
        return ""
    return " ".join([*(f"{each:f}" for each in components), _COLOUR_OPERATORS[len(components)]])
