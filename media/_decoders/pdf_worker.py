"""The process in which PDFium runs. It is a script, as importing `media` would slow each start.

It keeps nothing between jobs, and asks for a file's blocks as PDFium reads them, so one page of a
large scan costs no copy of the whole. A message's first byte says what it is.
"""

import io
import json
import os
import resource
import signal
import struct
import sys
import threading
import time
from array import array
from multiprocessing.connection import Connection
from typing import Any

READY, READ, DONE, REFUSED = b"W", b"R", b"D", b"E"
SPAN = struct.Struct("<QI")  # the offset and the length of a READ
MAX_READ = 2**20
_BLOCK = 2**15
# The parent enforces the cap, as PDFium leaves out a picture that it fails to allocate, without a
# word. This much above the cap, the system does: the parent may be gone.
_BACKSTOP = 4 * 2**30


class _Refusal(Exception):
    pass


class _ParentsFile(io.RawIOBase):
    def __init__(self, parent: Connection, size: int) -> None:
        self._parent, self._size, self._at = parent, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        self._parent.send_bytes(READ + SPAN.pack(self._at, min(len(buffer), MAX_READ)))
        count = self._parent.recv_bytes_into(buffer)
        self._at += count
        return count


def _open(pdfium: Any, file: io.BufferedReader) -> Any:
    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        causes = {
            pdfium.raw.FPDF_ERR_PASSWORD: "the PDF is encrypted, and needs a password",
            pdfium.raw.FPDF_ERR_SECURITY: "the PDF is encrypted in a way that is not supported",
        }
        cause = causes.get(error.err_code, "the PDF is truncated or damaged, or has no pages")
        raise _Refusal(cause) from None
    if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
        document.close()  # its one page only tells the reader to get another viewer
        raise _Refusal("the PDF is a dynamic XFA form, which has no pages; print it to a PDF first")
    return document


def _sizes(pdfium: Any, document: Any, most: int) -> bytes:
    if len(document) > most:
        raise _Refusal(f"the PDF has {len(document):,} pages, over the limit of {most:,}")
    sizes = array("f")
    for index in range(len(document)):
        try:
            sizes.extend(document.get_page_size(index))
        except pdfium.PdfiumError:
            sizes.extend((0, 0))  # the other pages can still be read
    return sizes.tobytes()


def _render(pdfium: Any, document: Any, index: int, width: int, height: int) -> Any:
    """Not through `page.render`, which has one scale for both sides."""
    raw, has_forms = pdfium.raw, document.init_forms()
    try:
        page = document[index]
    except pdfium.PdfiumError:
        raise _Refusal("the page is missing or damaged") from None
    bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    drawing = (bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT)
    raw.FPDF_RenderPageBitmap(*drawing)
    if has_forms:
        raw.FPDF_FFLDraw(document.formenv, *drawing)
    return bitmap.buffer


def _text(pdfium: Any, document: Any, index: int, most: int) -> bytes:
    try:
        text = document[index].get_textpage()
    except pdfium.PdfiumError:
        raise _Refusal("the page is missing or damaged") from None
    count = min(most, text.count_chars())
    return str(text.get_text_range(0, count)).encode(errors="replace") if count > 0 else b""


def _answer(pdfium: Any, parent: Connection, job: dict[str, Any]) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = job["memory"] + _BACKSTOP
    resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))
    signal.setitimer(signal.ITIMER_REAL, job["seconds"])  # ends the process, wherever it is
    try:
        with _open(
            pdfium, io.BufferedReader(_ParentsFile(parent, job["size"]), _BLOCK)
        ) as document:
            work: Any = {"sizes": _sizes, "render": _render, "text": _text}[job["work"]]
            kind, result = DONE, work(pdfium, document, *job["arguments"])
    except _Refusal as refusal:
        kind, result = REFUSED, str(refusal).encode()
    signal.setitimer(signal.ITIMER_REAL, 0)
    parent.send_bytes(kind)
    parent.send_bytes(result)


def _end_with(parent: int) -> None:
    """While PDFium draws, nothing reads the pipe, so nothing would see a killed parent close it."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _serve(parent: Connection) -> None:
    import pypdfium2

    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent.send_bytes(READY)
    while True:
        _answer(pypdfium2, parent, json.loads(parent.recv_bytes()))


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):  # the parent has gone
        os._exit(0)
