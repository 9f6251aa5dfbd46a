"""PDFs and TIFFs of several pages, made to order."""

import io
import zlib

import psutil
from PIL import TiffImagePlugin

QUICK = {
    "mm_processor_kwargs": '{"size": {"longest_edge": 1024}}',
    "override_generation_config": "max_new_tokens=100",
}


def stream(content, entries=""):
    data = zlib.compress(content.encode() if isinstance(content, str) else content, 1)
    head = f"<< {entries} /Filter /FlateDecode /Length {len(data)} >>\nstream\n"
    return head.encode() + data + b"\nendstream"


def pdf(*pages, catalog="", objects=()):
    """A page is its content, or that and entries of its own. `objects` are numbered from 3."""
    bodies, kids = [None, None, *objects], []
    for page in pages:
        content, entries = (page, "") if isinstance(page, str) else page
        entries += "" if "MediaBox" in entries else " /MediaBox [0 0 600 800]"
        bodies.append(stream(content))
        bodies.append(f"<< /Type /Page /Parent 2 0 R /Contents {len(bodies)} 0 R {entries} >>")
        kids.append(f"{len(bodies)} 0 R")
    bodies[0] = f"<< /Type /Catalog /Pages 2 0 R {catalog} >>"
    bodies[1] = f"<< /Type /Pages /Count {len(kids)} /Kids [{' '.join(kids)}] >>"
    file, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%b\nendobj\n" % (
            number,
            body.encode() if isinstance(body, str) else body,
        )
    size = len(bodies) + 1
    end = f"xref\n0 {size}\n{table}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(file)}"
    return bytes(file) + end.encode() + b"\n%%EOF\n"


def drawing(seed):
    """A page's content, with a box whose colour and place are its own."""
    return f"{seed % 7 / 7} {seed % 5 / 5} 0.5 rg {20 * seed % 300} {30 * seed % 400} 250 350 re f"


def text_page(content, font, entries="", resources=""):
    """A page whose content is set in the font /F."""
    return content, f"/Resources << /Font << /F {font} >> {resources} >> {entries}"


def absent_font():
    """Objects 3 and 4 of a font that is not embedded. No substitute has its Yi letters."""
    codes = "1 begincodespacerange <0000> <FFFF> endcodespacerange"
    letters = " ".join(f"<{code:04X}> <A0{code:02X}>" for code in range(1, 10))
    return [
        stream(f"{codes} 9 beginbfchar {letters} endbfchar"),
        "<< /Type /Font /Subtype /Type0 /BaseFont /Absent /Encoding /Identity-H /ToUnicode 3 0 R "
        "/DescendantFonts [<< /Type /Font /Subtype /CIDFontType2 /BaseFont /Absent "
        "/FontDescriptor << /Flags 4 >> >>] >>",
    ]


def slow(before=()):
    """A last page that takes many minutes and little memory: it blends itself over and over."""
    resources = "/Resources << /ExtGState << /G << /ca 0.5 /BM /Hue >> >> >>"
    return pdf(*before, ("/G gs " + "0 0 600 800 re f " * 60_000, resources))


def greedy_for(megabytes):
    """A page whose content, all but a box of it white space, inflates to so much."""
    return pdf(drawing(1) + " " * (megabytes << 20))


def tiff(*directories, **options):
    """Each is an image, or an image and its tags."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for each in directories:
            image, tags = each if isinstance(each, tuple) else (each, {})
            image.save(writer, "TIFF", tiffinfo=tags, **options)
            writer.newFrame()
        return file.getvalue()


def renderers(parent=None):
    children = (parent or psutil.Process()).children()
    return [c for c in children if c.status() != "zombie" and "pdf_worker" in " ".join(c.cmdline())]


def notice():
    """A slip of paper that a real model reads with the `QUICK` settings: two tiles, not twelve."""
    fonts = " ".join(
        f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{name} >>"
        for name in ("Helvetica", "Helvetica-Bold")
    )
    heading = "/Helvetica-Bold 18 Tf 60 120 Td (Library notice) Tj"
    text = "/Helvetica 12 Tf 0 -30 Td (The reading room closes at 5 on Friday.) Tj"
    return pdf(
        (f"BT {heading} {text} ET", f"/MediaBox [0 0 400 190] /Resources << /Font << {fonts} >> >>")
    )
