"""Builds a `transformers` model's modules without weights, and reads the weights by their names.

The scheduler thread runs it at start-up.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText
from transformers.generation.utils import GenerationMixin

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.checkpoint import Checkpoint, Weights, bare_name
from engine._models.families.family import Tick
from engine._models.files import weight_files, weight_names
from engine._models.general.refusal import refusal
from engine._models.quantised import UNUSED, Scheme
from engine._ops.device import DeviceOps

# This starts the name of every weight outside the text model and its head. Tower fingerprints
# include those names.
_TOWER_PREFIX = "tower."
_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


class Modules:
    """A model that is built on the meta device, and then filled with weights.

    A weight that our ops hold is all NaN in its module, so that code which reads it past us cannot
    give a plausible wrong answer.
    """

    embedding_table: Tensor  # `read` sets this, which stays on the host.
    has_tied_head: bool  # `read` sets this too.

    def __init__(self, config: Any, ops: DeviceOps) -> None:
        self._ops = ops
        with torch.device("meta"):
            self.model: Any = AutoModelForImageTextToText.from_config(
                config, dtype=ops.dtype, trust_remote_code=False
            )
        if not issubclass(type(self.model), GenerationMixin):
            raise refusal("it does not generate one token after another")

        # Buffers that are not stored follow from the config, so they are made and initialised.
        stored_names = self.model.state_dict().keys()
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if name not in stored_names:
                self._set(name, torch.empty_like(buffer, device=ops.device))
        self.model.eval().requires_grad_(False).initialize_weights()

        self.head = self.model.get_output_embeddings()
        self.text = self.model.get_decoder()
        if hasattr(self.text, "lm_head"):
            self.text = self.text.base_model
        if type(self.head) is not nn.Linear:
            raise refusal("its logits are not one matmul")
        self.paths: dict[nn.Module, str] = {
            module: path for path, module in self.model.named_modules()
        }
        self._text_prefix = f"{self.paths[self.text]}."
        self._head_prefix = f"{self.paths[self.head]}."

    def _is_text(self, name: str) -> bool:
        return name.startswith((self._text_prefix, self._head_prefix))

    def _checkpoint_name(self, name: str) -> str:
        """Return a weight's name in our checkpoint, where the text model's are our layers'."""
        if not self._is_text(name):
            return _TOWER_PREFIX + name
        return name.removeprefix(self._text_prefix).replace(self._head_prefix, "lm_head.")

    def read(
        self,
        folder: Path,
        tick: Tick,
        settings: Settings,
        scheme: Scheme | None,
        stored_layers: bool,
    ) -> Checkpoint:
        """Return the folder's weights, named after the modules.

        `transformers` knows how published names and layouts map to its modules, so it does the
        reading. The decoder's layers are read past it, as they are stored, if they are quantised or
        if `stored_layers` asks for that.
        """
        skips_layers = stored_layers or scheme is not None
        layers = _read_decoder_layers(folder) if skips_layers else {}
        loaded = self._load_with_transformers(folder, settings, skips_layers)
        state = loaded.state_dict()
        self.embedding_table = loaded.get_input_embeddings().weight.detach()
        self.has_tied_head = loaded.get_output_embeddings().weight.is_set_to(self.embedding_table)
        if self.has_tied_head:
            del state[f"{self._head_prefix}weight"]

        tensors = {}
        for name, tensor in state.items():
            if not (settings.encode_only and self._is_text(name)):
                tensors[self._checkpoint_name(name)] = tensor
        if not settings.encode_only:
            tensors |= layers
        names = {name: self._checkpoint_name(name) for name in state}
        return _RenamedCheckpoint(tensors, tick, scheme, names)

    def _load_with_transformers(self, folder: Path, settings: Settings, skips_layers: bool) -> Any:
        """Return a second copy of the model, with weights. Refuse missing or unexpected ones."""
        config = deepcopy(self.model.config)
        if skips_layers:
            text_config = config.get_text_config()
            vars(config).pop("quantization_config", None)
            vars(text_config).pop("quantization_config", None)
            text_config.num_hidden_layers = 0
        auto_model: Any = AutoModelForImageTextToText  # Its types leave out the report.
        with _without_load_report():
            loaded, report = auto_model.from_pretrained(
                folder,
                config=config,
                dtype=_dtype_to_read(folder, self._ops.dtype),
                output_loading_info=True,
                trust_remote_code=False,
            )

        missing = report["missing_keys"]
        if settings.language_model_only:
            missing = [name for name in missing if self._is_text(name)]
        if missing:
            raise StartupError(f"model: the checkpoint lacks the weight {min(missing)}")
        unexpected = report["unexpected_keys"]
        if skips_layers:
            unexpected = [key for key in unexpected if not _is_in_decoder_layer(key)]
        if unexpected:
            raise StartupError(f"model: the checkpoint has an unexpected weight, {min(unexpected)}")
        return loaded

    def fill(self, weights: Weights, text: bool) -> dict[str, nn.Linear]:
        """Place the weights of the text model and its head, or without `text`, all the others.

        Return the linear layers by their names in the checkpoint. The caller loads their matrices.
        """
        linears = {}
        for name, current in self.model.state_dict().items():
            if self._is_text(name) != text:
                if current.is_meta:
                    self._set(name, self._dummy_like(current))
                continue
            checkpoint_name = self._checkpoint_name(name)
            path, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(path)
            # Routers are small, and are often read as plain tensors.
            is_router = path.endswith(("gate", "router"))
            if type(module) is nn.Linear and attribute == "weight" and not is_router:
                self._set(name, self._dummy_like(current))
                linears[checkpoint_name.removesuffix(".weight")] = module
            else:
                tensor = weights.take(checkpoint_name, *current.shape)
                dtype = torch.promote_types(tensor.dtype, current.dtype)
                self._set(name, tensor.to(self._ops.device, dtype, copy=True))
        return linears

    def fill_with_dummies(self) -> None:
        """Give every weight a dummy that takes no memory, so that the model can be called."""
        for name, current in self.model.state_dict().items():
            self._set(name, self._dummy_like(current))

    def _dummy_like(self, tensor: Tensor) -> Tensor:
        value = torch.nan if tensor.is_floating_point() else 0
        scalar = torch.full([], value, dtype=tensor.dtype, device=self._ops.device)
        return scalar.expand(tensor.shape)

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        module = self.model.get_submodule(path)
        if isinstance(getattr(module, attribute), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        setattr(module, attribute, tensor)


class _RenamedCheckpoint(Checkpoint):
    """A checkpoint whose names `Modules` has given. `names` has them by the modules' own."""

    def __init__(
        self, tensors: dict[str, Tensor], tick: Tick, scheme: Scheme | None, names: dict[str, str]
    ) -> None:
        super().__init__(tensors, tick, scheme=scheme)
        # An adapter from another version of `transformers` has other wrappers around its modules.
        self._names = {bare_name(key): name for key, name in names.items()} | names

    def name_of(self, key: str) -> str | None:
        bare_key = bare_name(key)
        return self._names.get(key) or self._names.get(bare_key, bare_key)

    def is_decoders(self, name: str) -> bool:
        return not name.startswith(_TOWER_PREFIX)


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Hide `transformers`' table of unexpected weights, which would list those that we read."""

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    log = logging.getLogger("transformers.modeling_utils")
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def _is_in_decoder_layer(key: str) -> bool:
    return bare_name(key).startswith("layers.")


def _read_decoder_layers(folder: Path) -> dict[str, Tensor]:
    """Return the weights of the decoder's layers as they are stored, by their bare names."""
    tensors = {}
    for path in weight_files(folder):
        for key, tensor in load_file(path).items():
            if _is_in_decoder_layer(key):
                if not key.endswith(UNUSED):
                    tensors[bare_name(key)] = tensor
            elif key.endswith((".weight_scale", ".weight_scale_inv", ".qweight")):
                module = key.rpartition(".")[0]
                raise refusal(f"{module} is quantised, and only the text model's layers may be")
    return tensors


def _dtype_to_read(folder: Path, compute_dtype: torch.dtype) -> torch.dtype:
    """Return the files' own dtype if that loses nothing, as `transformers` then copies nothing."""
    if compute_dtype is not torch.float32:
        return compute_dtype
    stored_dtypes: set[str] = set()
    for path in weight_files(folder):
        names = weight_names(path)
        with safe_open(path, "pt") as file:
            stored_dtypes |= {file.get_slice(name).get_dtype() for name in names}
    float_dtypes = [dtype for dtype in stored_dtypes if "F" in dtype]
    if len(float_dtypes) != 1:
        return compute_dtype
    return _HALF_DTYPES.get(float_dtypes[0], compute_dtype)
