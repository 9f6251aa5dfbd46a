"""Hands out a model's weights one at a time."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.adapters import Adapters
from engine._models.files import weight_files, weight_names
from engine._models.hub import Progress
from engine._models.quantised import UNUSED, Scheme, read_matrix
from engine._ops.device import DeviceOps
from engine._ops.quantised_matrix import Matrix, join, to_fp8
from media import content_hash

_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*|(?<=vision_tower\.)vision_model\.")
_DECODER = ("embed_tokens", "per_layer_", "layers.", "norm.", "lm_head.", "mtp.")
_DERIVED = (".inv_freq", ".position_ids")  # older checkpoints store these; the config gives them
# A file stays open for this long, as its header may list thousands of small experts.
_MOST_MAPPED = 64 << 20


def bare_name(key: str) -> str:
    return _WRAPPERS.sub("", key)


class Checkpoint:
    """Each weight is taken once, by its name without the wrappers that vary between versions.

    `tick` is called before each, and may raise to stop the load.
    """

    scheme: Scheme | None = None

    def __init__(
        self,
        source: Path | Mapping[str, Tensor],
        tick: Callable[[], None],
        towers_only: bool = False,
        scheme: Scheme | None = None,
    ) -> None:
        self._tick, self.scheme = tick, scheme
        self._open: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._tower_samples: dict[str, Tensor] = {}
        self._left: dict[str, tuple[Path | Tensor, str]] = {}
        if isinstance(source, Path):
            self._list(source, towers_only)
        else:
            self._left = {name: (tensor, name) for name, tensor in source.items()}
        self._progress = Progress(desc="Loading weights", total=len(self._left), disable=None)

    def _list(self, folder: Path, towers_only: bool) -> None:
        for path in weight_files(folder):
            for key in weight_names(path):
                if (name := self.name_of(key)) is None:
                    continue
                if name in self._left:
                    raise StartupError(f"model: the checkpoint has the weight {name} twice")
                unused = (*_DERIVED, *(UNUSED if self.scheme else ()))
                if not (key.endswith(unused) or (towers_only and self._is_decoders(name))):
                    self._left[name] = (path, key)

    def name_of(self, key: str) -> str | None:
        """None leaves the weight out."""
        return _WRAPPERS.sub("", key)

    def _is_decoders(self, name: str) -> bool:
        return name.startswith(_DECODER)

    def close(self) -> None:
        self._progress.close()
        self._open = {}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def shape(self, name: str) -> list[int]:
        return list(self._read(name).shape)

    def skip(self, prefix: str) -> None:
        for name in [name for name in self._left if name.startswith(prefix)]:
            del self._left[name]
            self._progress.update()

    def skip_towers(self) -> None:
        """Leave out every weight that is not the decoder's."""
        for name in [name for name in self._left if not self._is_decoders(name)]:
            del self._left[name]
            self._progress.update()

    def _read(self, name: str) -> Tensor:
        if name not in self._left:
            raise StartupError(f"model: the checkpoint lacks the weight {name}")
        source, key = self._left[name]
        if isinstance(source, Tensor):
            return source
        if self._mapped_bytes > _MOST_MAPPED:
            self._open, self._mapped_bytes = {}, 0
        if source not in self._open:
            self._open[source] = safe_open(source, "pt")
        tensor: Tensor = self._open[source].get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        return tensor

    def take(self, name: str, *shape: int) -> Tensor:
        """The weight, still mapped from its file: copy it, and its pages are soon given back."""
        self._tick()
        tensor, (_, key) = self._read(name), self._left.pop(name)
        if tensor.shape != shape:
            raise StartupError(f"model: {key} has shape {tuple(tensor.shape)}, not {shape}")
        if not self._is_decoders(name):
            self._tower_samples[name] = tensor.flatten()[:64].to(torch.float32, copy=True)
        self._progress.update()
        return tensor

    def tower_fingerprint(self) -> str:
        """Tells towers apart, wherever their files lie. Saved encodings hold it, so it is fixed."""
        return content_hash(self._tower_samples)

    def expect_all_taken(self) -> None:
        if left := [key for _, key in self._left.values()]:
            raise StartupError(f"model: the checkpoint has an unexpected weight, {min(left)}")


class Weights(msgspec.Struct, frozen=True):
    """The weights of one module, as its layer loads them. `weights / name` is a submodule's."""

    checkpoint: Checkpoint
    ops: DeviceOps
    quantization: str | None = None  # what to make of a matrix that is stored in full precision
    adapters: Adapters | None = None
    drafts: bool = False  # whether a head for multi-token prediction is of use
    prefix: str = ""

    @property
    def int8(self) -> bool:
        return self.quantization == "int8"

    def __truediv__(self, name: str) -> "Weights":
        return msgspec.structs.replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def take(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.take(self.prefix + name, *shape)

    def shape(self, name: str) -> list[int]:
        return self.checkpoint.shape(self.prefix + name)

    def skip(self, module: str) -> None:
        """Leave out a submodule that some checkpoints have, and that no answer depends on."""
        self.checkpoint.skip(f"{self.prefix}{module}.")
        if self.adapters:
            self.adapters.skip(self.prefix + module)

    def matrix(self, outputs: int, *inputs: int) -> Matrix:
        """This module's, in whichever form the checkpoint has it."""
        return read_matrix(self, self.checkpoint.scheme, self.ops.device, outputs, *inputs)

    def maybe_quantise(self, matrix: Matrix) -> Matrix:
        """Before it is cut into shards, so that all ranks round as one would."""
        if self.quantization != "fp8" or not isinstance(matrix, Tensor):
            return matrix
        if matrix.ndim > 2:  # all of a layer's experts in fp32 may not fit
            return join([*map(self.maybe_quantise, matrix)], experts=True)
        return to_fp8(matrix.to(self.ops.device))

    def place(self, name: str, *shape: int, full_precision: bool = False) -> Tensor:
        """On the device, in the type of the arithmetic, or if `full_precision`, in fp32."""
        return self.ops.place(self.take(name, *shape), full_precision)
