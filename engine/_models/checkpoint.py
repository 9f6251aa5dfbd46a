"""Hands out a model's weights one at a time, on the scheduler thread, while the model loads."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.adapters.store import AdapterStore
from engine._models.files import open_weights, weight_files, weight_names
from engine._models.hub import Progress
from engine._models.mapped_file import MappedFile, MappedWeight
from engine._models.quantised import UNUSED, Scheme, read_matrix
from engine._ops.device import DeviceOps
from engine._ops.quantised_matrix import Matrix, join, to_fp8, to_int4
from media import content_hash

_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*|(?<=vision_tower\.)vision_model\.")
_DECODER_PREFIXES = (
    "embed_tokens",
    "embedding_norm.",
    "per_layer_",
    "layers.",
    "norm.",
    "hyper_connection_mixer.",
    "lm_head.",
    "mtp.",
)
# Older checkpoints store these, though they follow from the config.
_DERIVED_SUFFIXES = (".inv_freq", ".position_ids")
# Files stay open until this much is read, as a header may list thousands of small experts.
_MAX_MAPPED_BYTES = 64 << 20
_FINGERPRINT_VALUES = 64  # The tower's fingerprint covers this many values of each weight.


def bare_name(key: str) -> str:
    """Return a weight's name without the wrapper modules, which vary between versions."""
    return _WRAPPERS.sub("", key)


class Checkpoint:
    """A model's stored weights, each of which is taken once, by its bare name.

    `tick` is called before each weight is taken, and may raise to stop the load.
    """

    scheme: Scheme | None = None

    def __init__(
        self,
        source: Path | Mapping[str, Tensor],
        tick: Callable[[], None],
        towers_only: bool = False,
        scheme: Scheme | None = None,
    ) -> None:
        self._tick = tick
        self.scheme = scheme
        self._open_files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._read_only_files: dict[Path, MappedFile] = {}
        self._tower_samples: dict[str, Tensor] = {}
        # For each weight that is yet to be taken, this has its file or tensor, and its stored key.
        self._left: dict[str, tuple[Path | Tensor, str]] = {}
        if isinstance(source, Path):
            self._list_weights(source, towers_only)
        else:
            self._left = {name: (tensor, name) for name, tensor in source.items()}
        self._progress = Progress(desc="Loading weights", total=len(self._left), disable=None)

    def _list_weights(self, folder: Path, towers_only: bool) -> None:
        """Note where each weight that is needed lies, from the files' headers alone."""
        unused_suffixes: tuple[str, ...] = _DERIVED_SUFFIXES
        if self.scheme:
            unused_suffixes += UNUSED
        for path in weight_files(folder):
            for key in weight_names(path):
                name = self.name_of(key)
                if name is None:
                    continue
                if name in self._left:
                    raise StartupError(f"model: the checkpoint has the weight {name} twice")
                if key.endswith(unused_suffixes):
                    continue
                if towers_only and self.is_decoders(name):
                    continue
                self._left[name] = (path, key)

    def name_of(self, key: str) -> str | None:
        """Return the name by which a stored weight is taken, or None to leave it out."""
        return bare_name(key)

    def is_decoders(self, name: str) -> bool:
        """Return whether a weight belongs to the decoder, and not to a tower."""
        return name.startswith(_DECODER_PREFIXES)

    def close(self) -> None:
        """Close the progress bar and the files."""
        self._progress.close()
        self._open_files = {}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def shape(self, name: str) -> list[int]:
        """Return the shape of a weight without taking it."""
        return list(self._read(name).shape)

    def skip(self, prefix: str) -> None:
        """Leave out every weight whose name has this prefix."""
        self._drop([name for name in self._left if name.startswith(prefix)])

    def skip_towers(self) -> None:
        """Leave out every weight that is not the decoder's."""
        self._drop([name for name in self._left if not self.is_decoders(name)])

    def _drop(self, names: list[str]) -> None:
        for name in names:
            del self._left[name]
            self._progress.update()

    def _read(self, name: str) -> Tensor:
        if name not in self._left:
            raise StartupError(f"model: the checkpoint lacks the weight {name}")
        source, key = self._left[name]
        if isinstance(source, Tensor):
            return source
        if self._mapped_bytes > _MAX_MAPPED_BYTES:
            self._open_files = {}
            self._mapped_bytes = 0
        if source not in self._open_files:
            self._open_files[source] = open_weights(source)
        tensor: Tensor = self._open_files[source].get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return a weight, which must have this shape.

        It is still mapped from its file. Once the caller has copied it, its pages are soon freed.
        """
        self._tick()
        tensor = self._read(name)
        _, key = self._left.pop(name)
        if tensor.shape != shape:
            raise StartupError(f"model: {key} has shape {tuple(tensor.shape)}, not {shape}")
        if not self.is_decoders(name):
            sample = tensor.flatten()[:_FINGERPRINT_VALUES]
            self._tower_samples[name] = sample.to(torch.float32, copy=True)
        self._progress.update()
        return tensor

    def take_mapped(self, name: str) -> MappedWeight:
        """Remove a weight that is to stay in its file, and return its bytes there."""
        self._tick()
        path, key = self._left.pop(name)
        assert isinstance(path, Path)
        if path not in self._read_only_files:
            self._read_only_files[path] = MappedFile(path)
        self._progress.update()
        return self._read_only_files[path].weight(key)

    def tower_fingerprint(self) -> str:
        """Return a hash that tells towers apart, wherever their files lie.

        Saved encodings hold this hash, so the way that it is computed must not change.
        """
        return content_hash(self._tower_samples)

    def expect_all_taken(self) -> None:
        """Raise `StartupError` if any weight has been neither taken nor skipped."""
        untaken_keys = [key for _, key in self._left.values()]
        if untaken_keys:
            first_key = min(untaken_keys)
            raise StartupError(f"model: the checkpoint has an unexpected weight, {first_key}")


class Weights(msgspec.Struct, frozen=True):
    """The weights of one module, as its layer loads them. `weights / name` is a submodule's."""

    checkpoint: Checkpoint
    ops: DeviceOps
    quantization: str | None = None  # This applies to a matrix that is stored in full precision.
    adapters: AdapterStore | None = None
    drafts: bool = False  # Speculative decoding is on, so an MTP head is worth loading.
    is_tower: bool = False
    prefix: str = ""

    @property
    def int8(self) -> bool:
        """Return whether full-precision matrices are to be quantised to int8."""
        return self.quantization == "int8"

    def for_head(self) -> "Weights":
        """Return these weights with the quantisation that the LM head gets, and no adapters.

        In 4 bits the head would change many answers, so it has 8. Only a CPU has kernels for those.
        """
        is_int8 = self.quantization in ("int8", "int4") and self.ops.device.type == "cpu"
        quantization = "int8" if is_int8 else None
        return msgspec.structs.replace(self, quantization=quantization, adapters=None)

    def __truediv__(self, name: str) -> "Weights":
        return msgspec.structs.replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return one of this module's weights, still mapped from its file."""
        return self.checkpoint.take(self.prefix + name, *shape)

    def take_mapped(self, name: str) -> MappedWeight:
        """Remove one of this module's weights, which is to stay in its file."""
        return self.checkpoint.take_mapped(self.prefix + name)

    def shape(self, name: str) -> list[int]:
        """Return the shape of one of this module's weights without taking it."""
        return self.checkpoint.shape(self.prefix + name)

    def skip(self, module: str) -> None:
        """Leave out a submodule that some checkpoints have, and that no answer depends on."""
        self.checkpoint.skip(f"{self.prefix}{module}.")
        if self.adapters:
            self.adapters.skip(f"{self.prefix}{module}.")

    def matrix(self, num_outputs: int, *input_shape: int) -> Matrix:
        """Take this module's matrix, quantised or not, as the checkpoint has it."""
        return read_matrix(self, self.checkpoint.scheme, self.ops.device, num_outputs, *input_shape)

    def maybe_quantise(self, matrix: Matrix) -> Matrix:
        """Quantise a full-precision matrix to FP8 or to 4 bits, if the settings ask for that.

        Call this before the inputs are sharded, so that all ranks round as a single one would.
        """
        if self.quantization not in ("fp8", "int4") or not isinstance(matrix, Tensor):
            return matrix
        if matrix.ndim > 2:  # All of a layer's experts may not fit in fp32 at once.
            return join([self.maybe_quantise(expert) for expert in matrix], experts=True)
        quantise = to_fp8 if self.quantization == "fp8" else to_int4
        return quantise(matrix.to(self.ops.device))

    def place(self, name: str, *shape: int, full_precision: bool = False) -> Tensor:
        """Take a weight and copy it to the device, in the model's dtype or else in fp32."""
        return self.ops.place(self.take(name, *shape), full_precision)
