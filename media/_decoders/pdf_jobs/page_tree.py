"""Finding a PDF's pages by walking its page tree, in the PDF worker process.

PDFium believes the tree's /Count, which editors often leave wrong. The pages are numbered here as
PDFium numbers them, so both libraries mean the same page by an index.

A node with /Kids is a branch, and any other is a leaf. The leaves, depth first, are the pages. A
damaged leaf keeps its index, so that the pages after it keep theirs. For example:

    root, with /Count 2
        branch
            page A          index 0
            null            index 1, which is damaged
        page B              index 2
        null                no index

PDFium states 2 pages, and the walk finds [A, None, B, None]. A damaged leaf at the end and beyond
the stated count is a page that an editor deleted, so `find_pages` returns [A, None, B]. Page B,
which PDFium cannot load by its index, is drawn from a copy that `page_copies` writes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from typing import Any, BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, Name

from media._decoders.pdf_jobs.objects import open_objects

_MAX_DEPTH = 1024  # PDFium goes no deeper.
_MAX_USER_UNIT = 75_000
_NO_MORE_CHILDREN = object()  # None cannot mark the end, as a child may be null.


def find_pages(pdf: pikepdf.Pdf, stated_count: int, limit: int) -> list[Dictionary | None] | None:
    """Return up to `limit` pages in order, with None for each that is damaged.

    `stated_count` is PDFium's count. The result is None if pages may be lost from the tree.
    """
    pages = list(islice(_leaves(pdf.Root.get("/Pages")), limit))
    while len(pages) > stated_count and pages[-1] is None:
        pages.pop()  # An editor deleted this page, and lowered the count.
    # pikepdf drops the damaged pages of a file that it has to recover, which renumbers the rest.
    if len(pages) < min(stated_count, limit) and pdf.get_warnings():
        return None
    return pages or None


@contextmanager
def open_page(file: BinaryIO, index: int, stated_count: int) -> Iterator[tuple[Any, Any]]:
    """Yield pikepdf's document and page. The page is None if pikepdf cannot be sure of it."""
    with open_objects(file) as pdf:
        page = None
        if pdf is not None:
            pages = find_pages(pdf, stated_count, limit=max(stated_count, index + 1))
            if pages is not None and 0 <= index < len(pages):
                page = pages[index]
        yield pdf, page


def _leaves(root: Any) -> Iterator[Dictionary | None]:
    """Yield the leaves depth first. A damaged leaf, a loop and too deep a branch each give None."""
    branches: list[Dictionary] = []  # These lead from the root to the current node.
    # The first iterator gives the root, and each later one gives the children of a branch.
    unvisited: list[Iterator[Any]] = [iter([root])]
    while unvisited:
        node: Any = next(unvisited[-1], _NO_MORE_CHILDREN)
        if node is _NO_MORE_CHILDREN:
            unvisited.pop()
            if branches:
                branches.pop()
        elif not isinstance(node, Dictionary):
            yield None
        elif not isinstance(node.get("/Kids"), Array):
            is_page = node.get("/Type", Name.Page) == Name.Page
            yield node if is_page else None
        elif len(branches) >= _MAX_DEPTH or _is_among(node, branches):
            yield None
        else:
            branches.append(node)
            unvisited.append(iter(node.Kids.as_list()))


def _is_among(node: Dictionary, others: Sequence[Dictionary]) -> bool:
    """Say whether `node` is the same object of the file as one of `others`."""
    return node.is_indirect and any(node.objgen == other.objgen for other in others)


def user_unit(page: Dictionary | None) -> float:
    """Return the number of points in one unit of the page, which PDFium takes to be 1."""
    unit: Any = None if page is None else page.get("/UserUnit")
    if isinstance(unit, int | Decimal) and 0 < unit <= _MAX_USER_UNIT:
        return float(unit)
    return 1.0
