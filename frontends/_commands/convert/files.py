"""Finds the files to convert, and names the Markdown file of each. It runs on the event loop."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from engine import StartupError

_CONVERTIBLE_SUFFIXES = frozenset(
    {".pdf", ".tif", ".tiff", ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"}
    | {".heic", ".heif", ".avif"}
)
# The figures of `a.md` go into `a.foveal-images`, a name that no folder of the user's would have.
IMAGE_FOLDER_SUFFIX = ".foveal-images"


class _Source(NamedTuple):
    """Pairs a file with the folder into which its Markdown goes."""

    file: Path
    target_folder: Path


def sources_by_target(
    paths: Sequence[Path],
    output: Path | None,
    suffix: str,
    report: Callable[[str], object],
    on_unreadable_folder: Callable[[OSError], object],
) -> dict[Path, Path]:
    """Return each file to convert, by the path of the file to write, which ends in `suffix`.

    A file that `paths` names may have any extension. In a folder, the extension decides, and
    `report` is told what was skipped.
    """
    skipped: Counter[str] = Counter()
    sources = _find_sources(paths, output, skipped, on_unreadable_folder)
    if skipped:
        counts = ", ".join(f"{count} {kind}" for kind, count in skipped.most_common())
        report(f"Passed over: {counts}")
    if not sources:
        raise StartupError(f"there is no PDF, TIFF or image in {', '.join(map(str, paths))}")

    if output and output.suffix.lower() == suffix and not output.is_dir():
        file = sources[0].file
        would_overwrite_source = len(sources) == 1 and output.exists() and output.samefile(file)
        if len(sources) > 1 or would_overwrite_source:
            raise StartupError(f"--output {output} can take one other file only; give a folder")
        return {output: file}
    return _name_targets(sources, suffix)


def _find_sources(
    paths: Sequence[Path],
    output: Path | None,
    skipped: Counter[str],
    on_unreadable_folder: Callable[[OSError], object],
) -> list[_Source]:
    """Return each file once, however many of the paths lead to it."""
    sources: dict[tuple[Path, str], _Source] = {}
    for path in paths:
        if not path.exists():
            raise StartupError(f"{path}: no such file or folder")
        if path.is_dir():
            root = path
            files = list(_walk(path, skipped, on_unreadable_folder))
        else:
            root = path.parent
            files = [path]
        for file in files:
            target_folder = output / file.parent.relative_to(root) if output else file.parent
            identity = (file.parent.resolve(), file.name)
            sources.setdefault(identity, _Source(file, target_folder))
    return list(sources.values())


def _walk(
    root: Path, skipped: Counter[str], on_unreadable_folder: Callable[[OSError], object]
) -> Iterator[Path]:
    """Yield the convertible files under `root`, and count the other kinds in `skipped`.

    Hidden files and folders, and what this command writes, are left out without being counted.
    """
    for folder, subfolder_names, file_names in os.walk(root, onerror=on_unreadable_folder):
        subfolder_names[:] = sorted(
            name
            for name in subfolder_names
            if not name.startswith(".") and not name.endswith(IMAGE_FOLDER_SUFFIX)
        )
        for name in subfolder_names:
            if Path(folder, name).is_symlink():
                skipped["linked folder"] += 1
        files = sorted(Path(folder, name) for name in file_names if not name.startswith("."))
        for file in files:
            if _is_convertible(file):
                yield file
            elif file.suffix.lower() not in (".md", ".json"):
                skipped[file.suffix.lower() or "without an extension"] += 1


def _name_targets(sources: list[_Source], suffix: str) -> dict[Path, Path]:
    """Return the files by the paths of their Markdown files.

    `a.pdf` becomes `a.md`, but together with an `a.png`, they become `a.pdf.md` and `a.png.md`. An
    image keeps its extension even beside a file that is left to another run, or the Markdown of one
    would pass for the other's. Case is ignored, as some file systems ignore it.
    """

    @cache
    def count_stems_in(folder: Path) -> Counter[str]:
        return Counter(file.stem.casefold() for file in folder.glob("*") if _is_convertible(file))

    num_claims = Counter((folder.resolve(), _stem(file).casefold()) for file, folder in sources)
    files_by_target: dict[Path, Path] = {}
    for file, folder in sources:
        folded_stem = _stem(file).casefold()
        is_pdf = file.suffix.lower() == ".pdf"
        yields_to_neighbour = not is_pdf and count_stems_in(file.parent)[folded_stem] > 1
        if yields_to_neighbour or num_claims[folder.resolve(), folded_stem] > 1:
            target = folder / f"{file.name}{suffix}"
        else:
            target = folder / f"{_stem(file)}{suffix}"
        first_file = files_by_target.setdefault(target, file)
        if first_file != file:
            raise StartupError(
                f"{first_file} and {file} would both become {target}; "
                "give the folder that holds both, or give each an --output of its own"
            )
    return files_by_target


def _is_convertible(file: Path) -> bool:
    return file.suffix.lower() in _CONVERTIBLE_SUFFIXES


def _stem(file: Path) -> str:
    """Return the file's name without its extension, unless that is an unknown one."""
    return file.stem if _is_convertible(file) else file.name
