"""Making each form widget of a page stand alone, in the PDF worker process.

Splitting and merging lose a form's catalog entry or a widget's parents, and give unrelated fields
one name. PDFium then draws no widget, or draws it with the value of its namesake. So a widget with
a usable appearance becomes a plain stamp, and any other becomes a field with a name of its own,
whose appearance PDFium generates.
"""

import re
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, Stream, String

from media._decoders.pdf_jobs.objects import ancestry, has_flag, inherited, string_bytes

_FIELD_KEYS = ("/FT", "/Ff", "/V", "/DA", "/Q", "/Opt", "/I", "/TI", "/MaxLen")
# These two are bits of /Ff.
_RADIO_FLAG = 1 << 15
PUSH_BUTTON_FLAG = 1 << 16
_DEFAULT_FONT = b"/Helv 0 Tf 0 g "  # A size of 0 fits the text to its box.
# This finds an operator that shows text that is not empty, or that paints an object or an image.
_SHOWS_SOMETHING = re.compile(rb"[^(<\s]\s*[)>\]]\s*(?:T[jJ]|['\"])|\b(?:Do|BI)\b")


class AcroFormBuilder:
    """A builder of one page's interactive form from the document's own, which may be missing."""

    def __init__(self, pdf: pikepdf.Pdf) -> None:
        original = pdf.Root.get("/AcroForm")
        self._original: Any = original if isinstance(original, Dictionary) else Dictionary()
        fields = self._original.get("/Fields")
        listed: Any = fields.as_list() if isinstance(fields, Array) else []
        self._listed_field_ids = {field.objgen for field in listed if isinstance(field, Dictionary)}
        self._fields: list[Dictionary] = []

    def add_widget(self, widget: Dictionary, copy: Dictionary) -> None:
        """Complete `copy`, which has the widget's own entries but none that lead elsewhere."""
        inherit_entries(widget, copy)
        stream = appearance(copy)
        if stream is not None and not self._is_stale(widget, copy, stream):
            copy.Subtype = Name.Stamp
        elif copy.get("/FT") == Name.Btn:
            self._add_button(copy)
        else:
            self.add_field(copy)

    def add_field(self, field: Dictionary) -> None:
        """Have PDFium generate the appearance of a field, which must be an indirect object."""
        field.Subtype = Name.Widget
        field.T = String(f"field{len(self._fields)}")
        if "/AP" in field:
            del field["/AP"]
        operators = string_bytes(field.get("/DA", self._original.get("/DA")))
        if b"Tf" not in operators:
            operators = _DEFAULT_FONT + operators
        field.DA = String(operators)
        self._fields.append(field)

    def catalog_entry(self) -> Dictionary | None:
        """Return the /AcroForm dictionary, or None if no field needs one."""
        if not self._fields:
            return None
        form = Dictionary(Fields=Array(self._fields), NeedAppearances=True)
        for key in ("/DR", "/DA", "/Q"):
            if key in self._original:
                form[key] = self._original[key]
        return form

    def _is_stale(self, widget: Dictionary, field: Dictionary, stream: Stream) -> bool:
        """Say whether a text or choice field must be drawn from its value."""
        if field.get("/FT") not in (Name.Tx, Name.Ch) or "/V" not in field:
            return False
        if self._original.get("/NeedAppearances") is True:
            return True
        if any(ancestor.objgen in self._listed_field_ids for ancestor in ancestry(widget)):
            return False
        # /NeedAppearances was lost with the form. An appearance without text shows that it was set.
        try:
            return field.V != "" and not _SHOWS_SOMETHING.search(stream.read_bytes())
        except pikepdf.PdfError:
            return True

    def _add_button(self, button: Dictionary) -> None:
        """Have PDFium generate a button's appearance, unless it rightly has none when off."""
        is_push_button = has_flag(button, "/Ff", PUSH_BUTTON_FLAG)
        is_on = button.get("/AS", Name.Off) != Name.Off
        if not is_push_button and not is_on and "/AP" in button:
            button.Subtype = Name.Stamp  # It has an appearance only for when it is on.
            return
        if is_on:  # PDFium generates the checked appearance under this name.
            button.AS = Name.Yes
            button.V = Name.Yes
        if "/Opt" in button:
            del button["/Opt"]
        self.add_field(button)


def inherit_entries(widget: Dictionary, copy: Dictionary) -> None:
    """Give a widget's copy the entries of its field, and the state that its value implies."""
    for key in _FIELD_KEYS:
        value = inherited(widget, key)
        if value is not None:
            copy[key] = value
    _choose_state(copy)


def appearance(annotation: Dictionary) -> Stream | None:
    """Return the stream that draws an annotation in its present state, if it has one."""
    normal = _normal_appearances(annotation)
    state = annotation.get("/AS")
    if isinstance(normal, Dictionary) and isinstance(state, Name):
        normal = normal.get(state)
    return normal if isinstance(normal, Stream) else None


def _normal_appearances(annotation: Dictionary) -> Any:
    """Return the normal appearance: a stream, a dictionary of them by state, or None."""
    appearances = annotation.get("/AP")
    return appearances.get("/N") if isinstance(appearances, Dictionary) else None


def _choose_state(field: Dictionary) -> None:
    """Give a check box or a radio button that has a value but no state the state of that value."""
    if field.get("/FT") != Name.Btn or "/AS" in field:
        return
    states = _normal_appearances(field)
    value = field.get("/V")
    if isinstance(states, Dictionary):
        is_on = isinstance(value, Name) and value in states
    else:  # The value of a radio group does not say which of its buttons it means.
        is_on = isinstance(value, Name) and not has_flag(field, "/Ff", _RADIO_FLAG)
    field.AS = value if is_on else Name.Off
