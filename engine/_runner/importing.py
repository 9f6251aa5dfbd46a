"""Speeds up the seconds of a start-up in which torch and `transformers` are imported.

The scheduler thread, or a follower's main thread, does the imports. Meanwhile the garbage collector
is paused, and a thread named `foveal-read` reads the weights into the page cache.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine._api.errors import StartupError
from engine._api.settings import Settings

_CHUNK_BYTES = 8 << 20
_MANY_OBJECTS = 50_000


@contextmanager
def importing(settings: Settings) -> Iterator[None]:
    """Wrap the slow imports. This changes only speed, and leaves any error to the model's load."""
    with _collector_paused(), _reading_ahead(settings):
        yield


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, as the imports make 700,000 objects and next to no garbage."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Freezing and unfreezing moves all objects to the oldest generation without scanning them.
        # If the program has frozen objects of its own, that would thaw them, so it is skipped.
        # Counting those walks them all, which is worth it only after the imports have really run.
        num_young_objects = gc.get_count()[0]
        if num_young_objects > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


@contextmanager
def _reading_ahead(settings: Settings) -> Iterator[None]:
    """Read the weights on another thread until the block ends.

    The reading stops there, because weights that exceed the memory would evict one another.
    """
    from engine._models.files import weight_files
    from engine._models.hub import at_hand

    paths: list[Path] = []
    with suppress(StartupError, OSError):
        folder = at_hand(settings)
        if folder and not settings.language_model_only:  # Whole files hold the towers too.
            paths = weight_files(folder)
    stop = threading.Event()
    reader = threading.Thread(
        target=_read_into_page_cache, args=(paths, stop), name="foveal-read", daemon=True
    )
    reader.start()
    try:
        yield
    finally:
        stop.set()
        reader.join()


def _read_into_page_cache(paths: list[Path], stop: threading.Event) -> None:
    """Send the files to the null device. Linux copies nothing, so a cached file costs little."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as null_device:
        for path in paths:
            with path.open("rb") as file:
                for offset in range(0, path.stat().st_size, _CHUNK_BYTES):
                    if stop.is_set():
                        return
                    os.sendfile(null_device.fileno(), file.fileno(), offset, _CHUNK_BYTES)
