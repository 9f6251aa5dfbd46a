"""Writes pages as docling-core's document, in which each block has its page and its box."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from docling_core.types import doc

from frontends._commands.convert.boxes import Box
from frontends._commands.convert.page import Block, ConvertedPage, Span

_FURNITURE = ("page_header", "page_footer")


def docling_document(
    name: str, pages: Sequence[ConvertedPage], image_links: Mapping[int, Mapping[int, str]]
) -> dict[str, Any]:
    """Return the document as JSON data. `image_links` is by page number, and then by block."""
    document = doc.DoclingDocument(name=name)
    for page in pages:
        width, height = (round(side * page.units_per_pixel, 2) for side in page.size)
        document.add_page(page.number, doc.Size(width=width, height=height))
        items: list[doc.ListItem] = []  # These are the last list item and those it is nested in.
        for index, block in enumerate(page.blocks):
            if block.kind == "list_item":
                items = _add_list_item(document, items, block, _provenance(page, block))
            else:
                items = []
                _add_block(document, page, block, image_links.get(page.number, {}).get(index))
    return document.export_to_dict()


def _text(spans: Sequence[Span]) -> str:
    """Return the text with its formulas, exponents and indices in LaTeX, as docling's are."""
    forms = {"": "{}", "math": "${}$", "sup": "$^{{{}}}$", "sub": "$_{{{}}}$"}
    return "".join(forms[span.style].format(span.text) for span in spans).strip()


def _link(block: Block) -> Any:
    """Return the block's first link. docling's document has one for a block."""
    return next((span.link for span in block.spans if span.link), None)


def _provenance(page: ConvertedPage, block: Block) -> doc.ProvenanceItem:
    box = block.box or Box(0, 0, *page.size)
    left, top, right, bottom = (round(edge * page.units_per_pixel, 2) for edge in box)
    bounds = doc.BoundingBox(l=left, t=top, r=right, b=bottom, coord_origin=doc.CoordOrigin.TOPLEFT)
    return doc.ProvenanceItem(
        page_no=page.number, bbox=bounds, charspan=(0, len(_text(block.spans)))
    )


def _add_block(
    document: doc.DoclingDocument, page: ConvertedPage, block: Block, image_link: str | None
) -> None:
    place = _provenance(page, block)
    text = _text(block.spans)
    if block.kind == "table":
        document.add_table(_table(block), prov=place)
    elif block.kind == "picture":
        image = None
        if image_link:
            box = block.box or Box(0, 0, *page.size)
            size = doc.Size(width=round(box.width), height=round(box.height))
            dpi = round(72 / page.units_per_pixel)
            image = doc.ImageRef(mimetype="image/png", dpi=dpi, size=size, uri=Path(image_link))
        document.add_picture(image=image, prov=place)
    elif block.kind == "heading":
        document.add_heading(text, level=max(1, block.level), prov=place, hyperlink=_link(block))
    elif block.kind == "code":
        document.add_code(block.text, prov=place)
    else:
        label = doc.DocItemLabel("text" if block.kind == "markdown" else block.kind)
        layer = doc.ContentLayer.FURNITURE if block.kind in _FURNITURE else doc.ContentLayer.BODY
        document.add_text(label, text, prov=place, content_layer=layer, hyperlink=_link(block))


def _add_list_item(
    document: doc.DoclingDocument,
    items: list[doc.ListItem],
    block: Block,
    place: doc.ProvenanceItem,
) -> list[doc.ListItem]:
    """Add an item after `items`, and return it with those that it is nested in."""
    enclosing = items[: block.level - 1]
    sibling = items[len(enclosing)] if len(items) > len(enclosing) else None
    if sibling is not None and sibling.parent is not None:
        group = sibling.parent.resolve(document)
    else:
        group = document.add_list_group(parent=enclosing[-1] if enclosing else None)
    item = document.add_list_item(
        _text(block.spans),
        enumerated=bool(block.marker),
        marker=block.marker,
        prov=place,
        parent=group,
        hyperlink=_link(block),
    )
    return [*enclosing, item]


def _table(block: Block) -> doc.TableData:
    cells = [
        doc.TableCell(
            text=_text(cell.spans),
            row_span=cell.num_rows,
            col_span=cell.num_columns,
            start_row_offset_idx=cell.row,
            end_row_offset_idx=cell.row + cell.num_rows,
            start_col_offset_idx=cell.column,
            end_col_offset_idx=cell.column + cell.num_columns,
            column_header=cell.is_header,
        )
        for cell in block.cells
    ]
    return doc.TableData(
        table_cells=list(cells),
        num_rows=max((cell.end_row_offset_idx for cell in cells), default=0),
        num_cols=max((cell.end_col_offset_idx for cell in cells), default=0),
    )
