"""Knows the LoRA adapters by name, and loads and unloads them. It runs on the event loop.

Unloading only takes a name away. A request holds its `Adapter`, and so does each of its sequences.
The weights leave the device when the last of them lets go, so whatever has begun ends with the
weights that it began with.
"""

import logging
import weakref
from collections.abc import Callable, Mapping
from copy import copy
from itertools import count
from pathlib import Path

import anyio

from engine._api.errors import AdapterNotFoundError, InvalidRequestError, StartupError, summarise
from engine._api.settings import Settings
from engine._models.adapter_identity import Adapter, describe_adapter
from engine._models.adapters.peft_files import read_adapter
from engine._models.adapters.store import AdapterWeights
from engine._models.chat_formats import ChatFormat
from engine._models.hub import locate_adapter
from engine._models.loader import Model
from engine._runtime.scheduler_thread import SchedulerThread
from media import Pool

log = logging.getLogger("foveal")


class AdapterRegistry:
    """The adapters that a new request can name.

    `by_name` and `sources` are replaced and never changed, so any thread may read them.
    """

    def __init__(
        self, model: Model, settings: Settings, thread: SchedulerThread, io_pool: Pool
    ) -> None:
        self._model = model
        self._settings = settings
        self._thread = thread
        self._io_pool = io_pool
        self._numbers = count(len(model.adapters) + 1)
        self._lock = anyio.Lock()  # Changes take effect in the order in which they were asked for.
        self.sources: Mapping[str, str] = dict(settings.lora_modules)
        # These are copies, as the model's own would keep the weights for good.
        self.by_name: dict[str, Adapter] = {
            adapter.name: self._freeing_weights(copy(adapter)) for adapter in model.adapters
        }

    def _freeing_weights(self, adapter: Adapter) -> Adapter:
        """Return the adapter, whose weights are freed once nothing refers to it."""
        finalizer = weakref.finalize(adapter, self._thread.remove_adapter, adapter.number)
        finalizer.atexit = False
        return adapter

    async def load(
        self, name: str, source: str, in_place: bool, prepare: Callable[[ChatFormat], None]
    ) -> None:
        """Load an adapter, and then give it its name. A worker calls `prepare` with its format."""
        if name in self._settings.served_model_names:
            raise InvalidRequestError(f"{name[:100]!r} is the model's own name", "lora_name")
        async with self._lock:
            if name in self.by_name and not in_place:
                message = f"{name[:100]!r} has already been loaded; to replace it, set load_inplace"
                raise InvalidRequestError(message, "lora_name")
            number = next(self._numbers)
            adapter, weights = await self._io_pool.run(self._read, name, number, source, prepare)
            # From here on, a cancellation drops the adapter, and that frees its weights again.
            self._freeing_weights(adapter)
            await self._thread.add_adapter(number, weights)
            self.by_name = {**self.by_name, name: adapter}
            self.sources = {**self.sources, name: source}
        log.info("Loaded the adapter %.100r from %.300r", name, source)

    async def unload(self, name: str) -> None:
        """Take an adapter's name away."""
        async with self._lock:
            if name not in self.by_name:
                raise AdapterNotFoundError(
                    f"no adapter named {name[:100]!r} is loaded", "lora_name"
                )
            self.sources = {other: path for other, path in self.sources.items() if other != name}
            self.by_name = {other: self.by_name[other] for other in self.sources}
        log.info("Unloaded the adapter %.100r", name)

    def _read(
        self, name: str, number: int, source: str, prepare: Callable[[ChatFormat], None]
    ) -> tuple[Adapter, AdapterWeights]:
        """Read an adapter, and check it against the model. This runs in a worker."""
        folder = self._locate(source)
        store = self._model.adapter_store
        assert store is not None  # `allow_runtime_lora` is set.
        try:
            pairs = read_adapter(name, folder, self._settings.language_model_only)
            weights = store.match(name, pairs)
            chat_format = self._model.chat_formats.read_for_adapter(name, folder)
            prepare(chat_format)
        except StartupError as error:
            raise InvalidRequestError(_without_setting(error), "lora_path") from None
        except Exception as error:  # The tokenizer's files beside an adapter may hold anything.
            message = f"its files are not valid ({summarise(error)})"
            raise InvalidRequestError(message, "lora_path") from error
        return describe_adapter(name, number, weights, chat_format), weights

    def _locate(self, source: str) -> Path:
        try:
            folder = locate_adapter(self._settings, source)
        except StartupError as error:
            raise AdapterNotFoundError(_without_setting(error), "lora_path") from None
        if not (folder / "adapter_config.json").exists():
            raise AdapterNotFoundError(f"{source!r} has no adapter_config.json", "lora_path")
        return folder


def _without_setting(error: StartupError) -> str:
    """Return the text of an error of start-up, without the setting that it blames."""
    return str(error).removeprefix("lora_modules: ").removeprefix("model: ")
