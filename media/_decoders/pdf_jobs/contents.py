"""Telling a page that is blank from one whose contents are lost, in the PDF worker process."""

from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, Stream
from pypdfium2 import raw

from media._decoders.pdf_jobs.objects import inherited


def has_unreadable_image(page: Any) -> bool:
    """Say whether PDFium's page has an image that it cannot decode."""
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        bitmap = raw.FPDFImageObj_GetBitmap(image)
        if not bitmap:
            return True
        raw.FPDFBitmap_Destroy(bitmap)
    return False


def has_lost_contents(page: Dictionary) -> bool:
    """Say whether a content stream is missing or corrupt, or paints an object that is missing."""
    contents: Any = page.get("/Contents")
    if contents is None:  # Only the raw dictionary keeps a reference to a missing object.
        return "/Contents" in list(page.as_dict().keys())
    streams = contents.as_list() if isinstance(contents, Array) else [contents]
    if not all(isinstance(stream, Stream) for stream in streams):
        return True
    try:
        paint_instructions = pikepdf.parse_content_stream(page, "Do")
    except (pikepdf.PdfError, TypeError):
        return True
    resources = inherited(page, "/Resources")
    xobjects = resources.get("/XObject") if isinstance(resources, Dictionary) else None
    if not isinstance(xobjects, Dictionary):
        return bool(paint_instructions)
    names = [
        name
        for instruction in paint_instructions
        for name in instruction.operands
        if isinstance(name, Name)
    ]
    return not all(isinstance(xobjects.get(name), Stream) for name in names)
