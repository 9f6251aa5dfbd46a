"""PDF pages look as in a viewer, and no file can do more than end its own process."""

import io
import os
import signal
import threading
import time
from contextlib import closing

import psutil
import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfgen.canvas import Canvas

from media import MediaError, MediaTooLarge, PdfRenderer, Policy
from media._decoders import pdf_process, pdf_worker
from tests.media.documents import drawing, greedy_for, pdf, renderers, slow, stream

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
CORNER = "1 0 0 rg 0 400 300 400 re f"  # the top left quarter


def quarters(renderer, data):
    page = renderer.render(data, 0, (40, 40))
    return [page.getpixel((x, y)) for y in (10, 30) for x in (10, 30)]


def locked(password):
    canvas = Canvas(file := io.BytesIO(), (600, 800), encrypt=StandardEncryption(password, "own"))
    canvas.addLiteral(CORNER)
    canvas.save()
    return file.getvalue()


@pytest.mark.parametrize(
    ("entries", "size", "colours"),
    [
        ("", [600, 800], [RED, WHITE, WHITE, WHITE]),
        ("/Rotate 90", [800, 600], [WHITE, RED, WHITE, WHITE]),
        ("/Rotate -180", [600, 800], [WHITE, WHITE, WHITE, RED]),
        ("/CropBox [0 200 300 600]", [300, 400], [RED, RED, WHITE, WHITE]),
        ("/CropBox [0 200 300 600] /Rotate 270", [400, 300], [RED, WHITE, RED, WHITE]),
    ],
)
def test_a_page_is_turned_and_cropped(renderer, entries, size, colours):
    data = pdf((CORNER, entries))
    assert (renderer.probe(data).tolist(), quarters(renderer, data)) == ([size], colours)


def test_annotations_show_unless_they_are_hidden(renderer):
    look = stream("0 0 1 rg 0 0 1 1 re f", "/Subtype /Form /BBox [0 0 1 1]")
    stamp = "<< /Subtype /Stamp /AP << /N 3 0 R >> /Rect [%s] /F %d >>"
    notes = f"/Annots [{stamp % ('300 0 600 400', 0)} {stamp % ('0 0 300 400', 2)}]"
    assert quarters(renderer, pdf((CORNER, notes), objects=[look])) == [RED, WHITE, WHITE, BLUE]


def test_a_form_shows_a_value_that_nobody_has_drawn_yet(renderer):
    def ink(value):
        field = f"/Subtype /Widget /FT /Tx /T (name) /V ({value}) /Rect [0 400 600 800] /F 4"
        form = "/AcroForm << /Fields [3 0 R] /NeedAppearances true /DA (/Helv 200 Tf 0 g) >>"
        data = pdf(("", "/Annots [3 0 R]"), catalog=form, objects=[f"<< {field} >>"])
        return sum(renderer.render(data, 0, (150, 200)).convert("L").histogram()[:100])

    assert 0 == ink("") < ink("W") < ink("WW")


def test_a_file_opens_if_a_viewer_would_open_it(renderer):
    without_index = pdf(CORNER).replace(b"startxref", b"%")
    for data in (locked(""), without_index, b"\xef\xbb\xbf\r\n" + pdf(CORNER) + b"<html>"):
        assert quarters(renderer, data) == [RED, WHITE, WHITE, WHITE]


def test_refusals_give_the_cause(renderer):
    tree = [
        f"<< /Type /Pages /Kids [{f'{n} 0 R ' * 10}] /Count {10 ** (9 - n)} >>"
        for n in (4, 5, 6, 7, 8)
    ]
    endless = pdf(objects=[*tree, "<< /Type /Page >>"]).replace(
        b"0 /Kids []", b"100000/Kids[3 0 R]"
    )
    for data, cause in [
        (locked("secret"), "encrypted, and needs a password"),
        (pdf(CORNER)[:150], "truncated or damaged"),
        (pdf(), "has no pages"),
        (endless, "100,000 pages, over the limit of 50,000"),
    ]:
        with pytest.raises(MediaError, match=cause):
            renderer.probe(data)
    with pytest.raises(MediaError, match="max_pixels"):
        renderer.render(pdf(CORNER), 0, (20_000, 20_000))
    with pytest.raises(MediaTooLarge, match="bytes of memory"):
        renderer.render(greedy_for(60), 0, (40, 40), memory=10 << 20)
    assert quarters(renderer, pdf(CORNER))[0] == RED


def test_a_slow_page_ends_at_its_deadline():
    renderer, before = PdfRenderer(Policy(page_timeout=0.2)), renderers()
    with pytest.raises(MediaError, match=r"more than 0.2 seconds \(page_timeout\)"):
        renderer.render(slow(), 0, (600, 800))
    assert renderers() == before


@pytest.mark.parametrize(
    ("work", "arguments"), [("probe", ()), ("render", (0, (40, 40))), ("text", (0,))]
)
def test_a_stopped_worker_ends_at_the_deadline(work, arguments):
    before = renderers()
    with closing(PdfRenderer(Policy(page_timeout=1.5))) as renderer:
        renderer.probe(pdf(CORNER))
        [worker] = set(renderers()) - set(before)
        worker.suspend()
        with pytest.raises(MediaError, match=r"more than 1.5 seconds \(page_timeout\)"):
            getattr(renderer, work)(pdf(CORNER), *arguments)
        assert not worker.is_running()
        assert quarters(renderer, pdf(CORNER))[0] == RED


def message(kind, body=b"", length=None):
    return pdf_worker.HEADER.pack(kind, length or len(body)) + body


@pytest.mark.parametrize(
    ("last_words", "error"),
    [
        (b"", RuntimeError),
        (message(b"W") + message(b"R", pdf_worker.SPAN.pack(0, 2**23)), MediaError),
        (message(b"W") + message(b"D", b"half", length=8), MediaError),
    ],
    ids=["while it starts", "while it is sent the file", "while it answers"],
)
def test_a_worker_that_hangs_ends_at_the_deadline(last_words, error, tmp_path, monkeypatch):
    script = tmp_path / "pdf_worker.py"
    script.write_text(
        f"import os, sys, time\nos.write(int(sys.argv[1]), {last_words})\ntime.sleep(600)"
    )
    monkeypatch.setattr(pdf_worker, "__file__", str(script))
    if error is RuntimeError:
        monkeypatch.setattr(pdf_process, "_MIN_START_SECONDS", 0)
    before = renderers()
    with pytest.raises(error, match=r"0.1 seconds \(page_timeout\)"):
        PdfRenderer(Policy(page_timeout=0.1)).probe(bytes(2**23))
    assert renderers() == before


def test_a_crash_fails_one_call(renderer):
    renderer.probe(pdf(drawing(1)))
    [worker] = renderers()

    def crash():
        start = worker.cpu_times().user
        while worker.cpu_times().user < start + 0.05:
            time.sleep(0.01)
        os.kill(worker.pid, signal.SIGSEGV)

    threading.Thread(target=crash).start()
    with pytest.raises(MediaError, match="crashed the renderer"):
        renderer.render(slow(), 0, (600, 800))
    assert not psutil.pid_exists(worker.pid)
    assert quarters(renderer, pdf(CORNER))[0] == RED
