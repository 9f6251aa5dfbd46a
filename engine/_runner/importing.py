"""Makes the most of the seconds in which torch and `transformers` are imported."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine._api.errors import StartupError
from engine._api.settings import Settings

_CHUNK = 8 << 20


@contextmanager
def importing(settings: Settings) -> Iterator[None]:
    """Around those imports. It changes only their speed, and leaves every error to the load."""
    with _collector_paused(), _reading_ahead(settings):
        yield


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The imports make 700,000 objects and next to no garbage."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # or this would thaw what the program has frozen
            gc.freeze()
            gc.unfreeze()  # into the oldest generation, without a look at any of them
        gc.enable()


@contextmanager
def _reading_ahead(settings: Settings) -> Iterator[None]:
    """Only for so long, as weights that exceed the memory would push one another out."""
    from engine._models.files import weight_files
    from engine._models.hub import at_hand

    paths: list[Path] = []
    with suppress(StartupError, OSError):
        folder = at_hand(settings)
        if folder and not settings.language_model_only:  # Whole files hold the towers too.
            paths = weight_files(folder)
    over = threading.Event()
    reader = threading.Thread(target=_read, args=(paths, over), name="foveal-read", daemon=True)
    reader.start()
    try:
        yield
    finally:
        over.set()
        reader.join()


def _read(paths: list[Path], over: threading.Event) -> None:
    """Into the page cache. Linux copies nothing here, so what is there already costs little."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        for path in paths:
            with path.open("rb") as file:
                for offset in range(0, path.stat().st_size, _CHUNK):
                    if over.is_set():
                        return
                    os.sendfile(nowhere.fileno(), file.fileno(), offset, _CHUNK)
