"""Which files to convert, and where the Markdown of each goes."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from engine import StartupError

_SUFFIXES = frozenset(
    {".pdf", ".tif", ".tiff", ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"}
    | {".heic", ".heif", ".avif"}
)


def sources_by_target(
    given: Sequence[Path],
    output: Path | None,
    note: Callable[[str], object],
    unreadable: Callable[[OSError], object],
) -> dict[Path, Path]:
    """A file that is named may have any extension. In a folder, the extension decides."""
    others: Counter[str] = Counter()
    places: dict[tuple[Path, str], tuple[Path, Path]] = {}  # each file once, and its new folder
    for path in given:
        if not path.exists():
            raise StartupError(f"{path}: no such file or folder")
        root = path if path.is_dir() else path.parent
        for file in _walk(path, others, unreadable) if path.is_dir() else [path]:
            folder = output / file.parent.relative_to(root) if output else file.parent
            places.setdefault((file.parent.resolve(), file.name), (file, folder))
    if others:
        note(f"Passed over: {', '.join(f'{count} {kind}' for kind, count in others.most_common())}")
    if not places:
        raise StartupError(f"there is no PDF, TIFF or picture in {', '.join(map(str, given))}")
    if output and output.suffix.lower() == ".md" and not output.is_dir():
        [(file, _), *more] = places.values()
        if more or (output.exists() and output.samefile(file)):
            raise StartupError(f"--output {output} can take one other file only; give a folder")
        return {output: file}
    return _named(list(places.values()))


def _walk(
    root: Path, others: Counter[str], unreadable: Callable[[OSError], object]
) -> Iterator[Path]:
    for folder, folders, names in os.walk(root, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        others.update("linked folder" for name in folders if Path(folder, name).is_symlink())
        for path in sorted(Path(folder, name) for name in names if not name.startswith(".")):
            if (suffix := path.suffix.lower()) in _SUFFIXES:
                yield path
            elif suffix != ".md":
                others[suffix or "without an extension"] += 1


def _named(places: list[tuple[Path, Path]]) -> dict[Path, Path]:
    """`a.pdf` becomes `a.md`, but beside an `a.png`, they become `a.pdf.md` and `a.png.md`.

    A picture gives way even to a file that is left to another run, or one's Markdown would pass
    for the other's. Case is ignored, as some file systems do.
    """

    def stem(file: Path) -> str:
        return file.stem if file.suffix.lower() in _SUFFIXES else file.name

    @cache
    def stems_in(folder: Path) -> Counter[str]:
        files = (file for file in folder.glob("*") if file.suffix.lower() in _SUFFIXES)
        return Counter(file.stem.casefold() for file in files)

    uses = Counter((folder.resolve(), stem(file).casefold()) for file, folder in places)
    sources: dict[Path, Path] = {}
    for file, folder in places:
        key = stem(file).casefold()
        gives_way = file.suffix.lower() != ".pdf" and stems_in(file.parent)[key] > 1
        shared = gives_way or uses[folder.resolve(), key] > 1
        target = folder / f"{file.name if shared else stem(file)}.md"
        if (first := sources.setdefault(target, file)) != file:
            raise StartupError(
                f"{first} and {file} would both become {target}; "
                "give the folder that holds both, or give each an --output of its own"
            )
    return sources
