"""Writes a finished file, its figures and its lines of the report.

It is called on the event loop, and hands its work to a pool of threads.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

import media
from frontends._commands.convert.boxes import Box
from frontends._commands.convert.files import IMAGE_FOLDER_SUFFIX
from frontends._commands.convert.inspector import Document, PageInspector, to_png
from frontends._commands.convert.options import ConvertOptions
from frontends._commands.convert.output import stamp
from frontends._commands.convert.output.markdown import page_markdown
from frontends._commands.convert.page import ConvertedPage
from frontends._commands.convert.witness.ocr import Pixels


class Destination(NamedTuple):
    """Says where a source's pages go. `replaces` is the hash of a file that may be there."""

    source: Path
    target: Path
    temporary: Path
    origin: stamp.Origin
    replaces: str | None


class Publisher:
    """Writes files as the options ask."""

    def __init__(self, options: ConvertOptions, inspector: PageInspector, pool: media.Pool) -> None:
        self._options = options
        self._inspector = inspector
        self._pool = pool
        if options.report:
            options.report.open("ab").close()  # A wrong path must not show only after a long run.

    async def publish(
        self, destination: Destination, document: Document, pages: Sequence[ConvertedPage]
    ) -> None:
        """Write the file atomically, or raise `OSError`."""
        if self._options.no_headers:
            pages = list(map(_without_headers, pages))
        image_links = {}
        if self._options.images:
            for page in pages:
                image_links[page.number] = await self._save_figures(
                    destination.target, document, page
                )
        await self._pool.run(self._write, destination, pages, image_links, document.num_pages > 1)
        if self._options.report:
            lines = [_report_line(destination.source, page) for page in pages]
            with self._options.report.open("ab") as report:
                report.write(b"".join(lines))

    async def _save_figures(
        self, target: Path, document: Document, page: ConvertedPage
    ) -> dict[int, str]:
        """Save the page's pictures, and return the relative path of each by its block's index."""
        folder = target.with_suffix(IMAGE_FOLDER_SUFFIX)
        indices = [index for index, block in enumerate(page.blocks) if block.kind == "picture"]
        if not indices:
            return {}
        image = await self._inspector.upright_image(document, page.number, page.reading.degrees)
        folder.mkdir(exist_ok=True)
        links = {}
        for count, index in enumerate(indices, 1):
            file = folder / f"page-{page.number}-{count}.png"
            box = page.blocks[index].box or Box(0, 0, *page.size)
            await self._pool.run(_save_crop, image, box, file)
            links[index] = f"{folder.name}/{file.name}"
        return links

    def _write(
        self,
        destination: Destination,
        pages: Sequence[ConvertedPage],
        image_links: Mapping[int, Mapping[int, str]],
        is_numbered: bool,
    ) -> None:
        if self._options.format == "json":
            # This import takes a second, so only this format pays for it.
            from frontends._commands.convert.output.docling import docling_document

            document = docling_document(
                printable(Path(destination.source.stem)), pages, image_links
            )
            failures = [
                f"page {page.number} failed: {page.failure}" for page in pages if page.failure
            ]
            data = stamp.stamped_json(document, destination.origin, failures)
        else:
            texts = [
                page_markdown(page, is_numbered, image_links.get(page.number, {})) for page in pages
            ]
            data = stamp.stamped_markdown("\n\n".join(texts), destination.origin)
        write_atomically(destination, data, self._options.force)


def write_atomically(destination: Destination, data: bytes, force: bool) -> None:
    """Write the file. Without `force`, refuse to replace any but the one that was expected."""
    target = destination.target
    try:
        with destination.temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if not force and os.path.lexists(target):
            if destination.replaces is None:
                raise OSError(f"{target} has appeared meanwhile; --force would replace it")
            if stamp.read_existing(target).content_hash != destination.replaces:
                raise OSError(f"{target} has changed meanwhile; --force would replace it")
        destination.temporary.replace(target)
    finally:
        destination.temporary.unlink(missing_ok=True)


def printable(path: Path) -> str:
    """Return a path as valid Unicode, whatever bytes its name has."""
    return os.fsencode(path).decode(errors="replace")


def _without_headers(page: ConvertedPage) -> ConvertedPage:
    blocks = [block for block in page.blocks if block.kind not in ("page_header", "page_footer")]
    return msgspec.structs.replace(page, blocks=tuple(blocks))


def _save_crop(image: Pixels, box: Box, file: Path) -> None:
    crop = image[box.grown(4, 4).pixels()]
    file.write_bytes(to_png(crop if crop.size else image))


def _report_line(source: Path, page: ConvertedPage) -> bytes:
    line = {"file": printable(source), "page": page.number}
    line |= msgspec.structs.asdict(page.reading)
    line["failure"] = page.failure
    return msgspec.json.encode(line) + b"\n"
