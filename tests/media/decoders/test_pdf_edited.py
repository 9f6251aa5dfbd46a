"""A PDF that another program has split, merged or edited looks as it does in a viewer."""

import io
import re

import pikepdf
import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.pdfgen.canvas import Canvas

from media import MediaError
from tests.media.documents import drawing, pdf, stream

pytestmark = pytest.mark.filterwarnings("ignore:.*form widget")
THREE = pdf(*map(drawing, (1, 2, 3)))
SIZE = (150, 200)


def page_images(renderer, data):
    count = len(renderer.probe(data))
    return [renderer.render(data, index, SIZE).tobytes() for index in range(count)]


def ink(renderer, data):
    return sum(renderer.render(data, 0, SIZE).convert("L").histogram()[:160])


def saved(document, **options):
    file = io.BytesIO()
    document.save(file, **options)
    return file.getvalue()


def filled_form(name, ticked, **options):
    file = io.BytesIO()
    canvas = Canvas(file, SIZE, **options)
    canvas.acroForm.textfield(name="name", value=name, x=10, y=150, width=120, height=30)
    canvas.acroForm.checkbox(name="agreed", checked=ticked, x=10, y=100)
    for x, selected in ((10, ticked), (50, not ticked)):
        canvas.acroForm.radio(name="choice", value=f"v{x}", selected=selected, x=x, y=50)
    canvas.showPage()
    canvas.save()
    return file.getvalue()


def edited(data, *, form=None, without=()):
    """`form` has new entries for /AcroForm, or is False to drop it. Widgets lose `without`."""
    with pikepdf.open(io.BytesIO(data)) as document:
        for key, value in (form or {}).items():
            document.Root.AcroForm[key] = value
        if form is False:
            del document.Root["/AcroForm"]
        for widget in document.pages[0].Annots:
            for key in set(without) & set(widget.keys()):
                del widget[key]
        return saved(document)


@pytest.mark.parametrize("count", ["1", "2", "0", "-1", "4", "99999", "null"])
def test_the_pages_are_those_of_the_tree_whatever_its_count(renderer, count):
    original = b"/Type /Pages /Count 3"
    data = THREE.replace(original, f"/Count {count}".encode().ljust(len(original)))
    assert page_images(renderer, data) == page_images(renderer, THREE)


def test_a_page_past_the_count_inherits_and_has_its_text(renderer):
    font = "/Resources << /Font << /F << /Subtype /Type1 /BaseFont /Courier >> >> >>"
    objects = [
        f"<< /Type /Pages /Count 0 /Kids [4 0 R] /MediaBox [0 0 90 70] /Rotate 90 {font} >>",
        "<< /Type /Page /Parent 3 0 R /Contents 5 0 R >>",
        stream("BT /F 20 Tf 5 5 Td (last) Tj ET"),
    ]
    data = pdf("", objects=objects).replace(
        b" /Count 1 /Kids [7 0 R] ", b"/Count 1/Kids[7 0 R 3 0 R]"
    )
    assert renderer.probe(data).tolist() == [[600, 800], [70, 90]]
    assert renderer.text(data, 1) == "last"
    assert renderer.render(data, 1, SIZE).convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize("index_is_lost", [False, True])
def test_a_damaged_page_keeps_its_number(renderer, index_is_lost):
    data = THREE.replace(b"4 0 R 6 0 R 8", b"4 0 R 0 0 R 8")
    if index_is_lost:
        data = data.replace(b"startxref", b"%")
    assert renderer.probe(data).tolist() == [[600, 800], [0, 0], [600, 800]]
    assert renderer.render(data, 2, SIZE) == renderer.render(THREE, 2, SIZE)
    with pytest.raises(MediaError, match="missing or damaged"):
        renderer.render(data, 1, SIZE)


def test_an_incremental_update_that_adds_a_page_and_forgets_the_count(renderer):
    previous = re.findall(rb"startxref\n(\d+)", THREE)[0].decode()
    tree = b"2 0 obj\n<< /Type /Pages /Count 3 /Kids [8 0 R 6 0 R 4 0 R 8 0 R] >>\nendobj\n"
    table = f"xref\n2 1\n{len(THREE):010} 00000 n \ntrailer\n<< /Size 9 /Root 1 0 R "
    table += f"/Prev {previous} >>\nstartxref\n{len(THREE + tree)}\n%%EOF\n"
    first, second, third = page_images(renderer, THREE)
    assert page_images(renderer, THREE + tree + table.encode()) == [third, second, first, third]


@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ("/CropBox [700 900 800 1000]", [600, 800]),
        ("/MediaBox [600 800 0 0]", [600, 800]),
        ("/UserUnit 2.5", [1500, 2000]),
    ],
)
def test_odd_boxes(renderer, entries, size):
    data = pdf((drawing(1), entries))
    assert renderer.probe(data).tolist() == [size]
    assert page_images(renderer, data) == page_images(renderer, THREE)[:1]


@pytest.mark.parametrize(
    "edit",
    [{"form": False}, {"form": False, "without": ["/Parent"]}, {"without": ["/AS"]}],
    ids=["no form", "no parents", "no states"],
)
def test_a_filled_form_survives_a_split(renderer, edit):
    whole = filled_form("Alice", True)
    assert ink(renderer, whole) > ink(renderer, filled_form("", True)) > 0
    assert page_images(renderer, edited(whole, **edit)) == page_images(renderer, whole)


def test_an_encrypted_form_that_needs_no_password(renderer):
    locked = filled_form("Alice", True, encrypt=StandardEncryption("", "owner"))
    assert page_images(renderer, locked) == page_images(renderer, filled_form("Alice", True))


@pytest.mark.parametrize("without", [[], ["/AP"]], ids=str)
def test_merged_forms_keep_their_own_values_under_the_same_names(renderer, without):
    alice, bob = (
        edited(filled_form(*answers), form={"/NeedAppearances": True}, without=without)
        for answers in (("Alice", True), ("Bob", False))
    )
    with pikepdf.open(io.BytesIO(alice)) as merged, pikepdf.open(io.BytesIO(bob)) as other:
        merged.pages.append(other.pages[0])
        data = saved(merged)
    assert page_images(renderer, alice) != page_images(renderer, bob)
    assert page_images(renderer, data) == page_images(renderer, alice) + page_images(renderer, bob)


@pytest.mark.parametrize(
    ("field", "empty", "filled"),
    [
        ("/FT /Tx", "/V ()", "/V (W)"),
        ("/FT /Tx /AP << /N 4 0 R >>", "/V ()", "/V (W)"),
        ("/FT /Btn", "/AS /Off", "/AS /On"),
        ("/FT /Btn", "/V /Off", "/V /On"),
        ("/FT /Btn /Ff 32768", "/AS /Off", "/AS /second"),
        ("/FT /Tx /V (W)", "/F 2", "/F 4"),
    ],
)
def test_a_widget_with_no_form_and_no_appearance_shows_its_value(renderer, field, empty, filled):
    def with_value(value):
        widget = f"<< /Subtype /Widget /Rect [100 400 400 700] {field} {value} >>"
        nothing = stream("/Tx BMC EMC", "/Subtype /Form /BBox [0 0 1 1]")
        return pdf(("", "/Annots [3 0 R]"), objects=[widget, nothing])

    assert ink(renderer, with_value(filled)) > ink(renderer, with_value(empty)) + 20


@pytest.mark.parametrize(
    "annotation",
    [
        "/FreeText /Contents (Paid in full) /DA (0 g) /Border [0 0 0]",
        "/Stamp /Name /Approved",
        "/Line /L [100 500 500 500] /BS << /W 9 >>",
        "/PolyLine /Vertices [100 500 300 700 500 500] /Border [0 0 9] /C [0 0 1]",
        "/Polygon /Vertices [100 500 300 700 500 500] /IC [0]",
    ],
)
def test_an_annotation_with_no_appearance_is_drawn(renderer, annotation):
    notes = f"/Annots [<< /Subtype {annotation} /Rect [100 500 500 700] >>]"
    assert ink(renderer, pdf(("", notes))) > 10


@pytest.mark.parametrize("annotations", ["", "<< /Subtype /Widget /Rect [0 0 0 0] >>"])
def test_a_layer_is_hidden_only_while_the_catalog_says_so(renderer, annotations):
    entries = f"/Resources << /Properties << /L 3 0 R >> >> /Annots [{annotations}]"
    page = ("/OC /L BDC 0 0 300 400 re f EMC", entries)
    layer = ["<< /Type /OCG /Name (draft) >>"]
    hidden = "/OCProperties << /OCGs [3 0 R] /D << /OFF [3 0 R] >> >>"
    assert ink(renderer, pdf(page, objects=layer, catalog=hidden)) == 0
    assert ink(renderer, pdf(page, objects=layer)) == 75 * 100


def test_a_page_whose_contents_are_lost_is_not_blank(renderer):
    image = "/Subtype /Image /Width 8 /Height 8 /BitsPerComponent 8 /ColorSpace /DeviceGray"
    scan = f"<< {image} /Filter /DCTDecode /Length 4 >>\nstream\njunk\nendstream"
    paint = "600 0 0 800 0 0 cm /Scan Do"
    one = pdf(drawing(1))
    for data in [
        pdf(paint),
        pdf((paint, "/Resources << /XObject << /Scan 3 0 R >> >>"), objects=[scan]),
        one.replace(b"stream\nx\x01", b"stream\n??"),
        one.replace(b"/Contents 3 0 R ", b"/Contents[9 0 R]"),
        one.replace(b"/Contents 3 0 R", b"/Contents 9 0 R"),
    ]:
        with pytest.raises(MediaError, match="the page is damaged"):
            renderer.render(data, 0, SIZE)
    for blank in (pdf(""), pdf("1 g 0 0 600 800 re f"), one.replace(b"/Contents", b"/Comments")):
        assert ink(renderer, blank) == 0
