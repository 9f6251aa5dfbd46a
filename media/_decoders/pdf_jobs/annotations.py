"""Rewriting the annotations that PDFium would leave out or draw wrongly, in the PDF worker process.

Programs that edit PDFs often add an annotation without an appearance stream. Viewers generate one,
but PDFium does not for typed text, lines, polygons and stamps.
"""

import re
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, String
from pypdfium2 import raw

from media._decoders.pdf_jobs.forms import AcroFormBuilder, appearance
from media._decoders.pdf_jobs.objects import has_flag, numbers, rectangle, string_bytes

_REWRITTEN_SUBTYPES = (
    raw.FPDF_ANNOT_WIDGET,
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_LINE,
    raw.FPDF_ANNOT_POLYGON,
    raw.FPDF_ANNOT_POLYLINE,
)
# These entries draw nothing, and lead to other pages or to attached files.
_REFERENCE_KEYS = (
    "/P",
    "/Parent",
    "/Kids",
    "/A",
    "/AA",
    "/Dest",
    "/Popup",
    "/IRT",
    "/FS",
    "/Sound",
)
HIDDEN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_MULTILINE_FLAG = 1 << 12  # This is a bit of /Ff.
_COLOUR_OPERATORS = {1: "g", 3: "rg", 4: "k"}  # The keys are numbers of components.


def needs_rewriting(page: Any) -> bool:
    """Say whether PDFium's page has an annotation of a kind that `rewrite` may change."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        subtype = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if subtype in _REWRITTEN_SUBTYPES:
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
        if not isinstance(original, Dictionary) or has_flag(original, "/F", HIDDEN_FLAGS):
            continue
        subtype = original.get("/Subtype")
        if subtype == Name.Popup:
            continue
        copy: Any = pdf.make_indirect(original.copy())
        for key in set(_REFERENCE_KEYS) & set(copy.keys()):
            del copy[key]
        page.Annots.append(copy)
        if subtype == Name.Widget:
            form.add_widget(original, copy)
        elif appearance(copy) is not None:
            continue
        elif subtype == Name.FreeText:
            _free_text_to_field(copy)
            form.add_field(copy)
        elif subtype == Name.Stamp:
            _stamp_to_field(copy)
            form.add_field(copy)
        elif subtype in (Name.Line, Name.Polygon, Name.PolyLine):
            _draw_outline(pdf, copy)
    return form.catalog_entry()


def _stamp_to_field(annotation: Dictionary) -> None:
    """Turn a stamp into a text field that shows its name, centred within a black border."""
    name = annotation.get("/Name")
    label = name.unparse().removeprefix(b"/") if isinstance(name, Name) else b"Draft"
    annotation.FT = Name.Tx
    annotation.V = String(label)
    annotation.Q = 1
    annotation.MK = Dictionary(BC=[0])


def _free_text_to_field(annotation: Dictionary) -> None:
    """Turn typed text into a text field, for which PDFium finds fonts and wraps lines."""
    text = annotation.get("/Contents")
    annotation.FT = Name.Tx
    annotation.V = text if isinstance(text, String) else String("")
    annotation.Ff = _MULTILINE_FLAG
    annotation.MK = Dictionary(BG=numbers(annotation.get("/C")), R=annotation.get("/Rotate", 0))
    # The font is dropped, as its size may not fit the box, and a field hides lines that overflow.
    operators = string_bytes(annotation.get("/DA"))
    annotation.DA = String(re.sub(rb"/\S+\s+\S+\s+Tf", b"", operators))


def _draw_outline(pdf: pikepdf.Pdf, annotation: Dictionary) -> None:
    """Give a line, a polyline or a polygon an appearance stream that draws it."""
    points = numbers(annotation.get("/L", annotation.get("/Vertices")))
    box = rectangle(annotation.get("/Rect"))
    if len(points) < 4 or box is None:
        return
    width = _border_width(annotation)
    stroke = _fill_colour_operator(annotation.get("/C")).upper()  # Capitals set the stroke.
    fill = _fill_colour_operator(annotation.get("/IC"))
    path = [f"{x:f} {y:f}" for x, y in zip(points[::2], points[1::2], strict=False)]
    # "S" strokes the path, "s" closes it first, and "b" also fills it.
    paint = "S"
    if annotation.Subtype == Name.Polygon:
        paint = "b" if fill else "s"
    lines = " ".join(f"{point} l" for point in path[1:])
    content = f"/Opacity gs {stroke} {fill} {width:f} w {path[0]} m {lines} {paint}"
    # The rectangle is enlarged, because that of a horizontal line has no height.
    left, bottom, right, top = box
    annotation.Rect = Array([left - width, bottom - width, right + width, top + width])
    stream = pdf.make_stream(content.encode(), Subtype=Name.Form, BBox=annotation.Rect)
    opacity = annotation.get("/CA", 1)
    stream.Resources = Dictionary(ExtGState=Dictionary(Opacity=Dictionary(CA=opacity, ca=opacity)))
    annotation.AP = Dictionary(N=stream)


def _border_width(annotation: Dictionary) -> float:
    """Return the width from the border style, or else from the third number of /Border."""
    style = annotation.get("/BS")
    widths = numbers(annotation.get("/Border"))[2:]
    if isinstance(style, Dictionary):
        widths = numbers(Array([style.get("/W", 1)]))
    return widths[0] if widths else 1.0


def _fill_colour_operator(colour: Any) -> str:
    """Return the operator that makes this the fill colour, or nothing if it is no colour."""
    components = numbers(colour)
    if len(components) not in _COLOUR_OPERATORS:
        return ""
    operands = " ".join(f"{component:f}" for component in components)
    return f"{operands} {_COLOUR_OPERATORS[len(components)]}"
