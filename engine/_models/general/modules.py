"""A `transformers` model's modules without their weights, and the weights by the modules' names."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.generation.utils import GenerationMixin

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.checkpoint import Checkpoint, Weights, bare_name
from engine._models.files import weight_files, weight_names
from engine._models.general.refusal import refusal
from engine._models.quantised import UNUSED, Scheme
from engine._ops.device import DeviceOps

TOWER = "tower"  # starts the name of every weight outside the text model and its head


class Modules:
    """The model is built on no device. A weight that our ops hold has only NaN in its module, so
    that code which reads it past us cannot give a wrong answer."""

    def __init__(self, auto: Any, config: Any, ops: DeviceOps) -> None:
        self._auto, self._ops = auto, ops
        with torch.device("meta"):
            self.model: Any = auto.from_config(config, dtype=ops.dtype, trust_remote_code=False)
        if not issubclass(type(self.model), GenerationMixin):
            raise refusal("it does not generate one token after another")
        # Buffers that are not stored follow from the config.
        stored = self.model.state_dict().keys()
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if name not in stored:
                self._set(name, torch.empty_like(buffer, device=ops.device))
        self.model.eval().requires_grad_(False).initialize_weights()
        self.head, self.text = self.model.get_output_embeddings(), self.model.get_decoder()
        if hasattr(self.text, "lm_head"):
            self.text = self.text.base_model
        if type(self.head) is not nn.Linear:
            raise refusal("its logits are not one product")
        self.paths: dict[nn.Module, str] = {each: n for n, each in self.model.named_modules()}

    def is_text(self, name: str) -> bool:
        return name.startswith((f"{self.paths[self.text]}.", f"{self.paths[self.head]}."))

    def stored_name(self, name: str) -> str:
        """The text model's weights are named as our layers expect."""
        if not self.is_text(name):
            return f"{TOWER}.{name}"
        name = name.removeprefix(f"{self.paths[self.text]}.")
        return name.replace(f"{self.paths[self.head]}.", "lm_head.")

    def read(
        self, folder: Path, tick: Callable[[], None], settings: Settings, scheme: Scheme | None
    ) -> Checkpoint:
        """`transformers` knows how published names and layouts map to its modules. In the files'
        own type, it maps them and copies nothing. Quantised layers are read past it."""
        dtype, config, layers = self._ops.dtype, deepcopy(self.model.config), {}
        if scheme:
            for each in (config, config.get_text_config()):
                vars(each).pop("quantization_config", None)
            config.get_text_config().num_hidden_layers = 0
            stored = (item for path in weight_files(folder) for item in load_file(path).items())
            layers = {
                bare_name(k): t for k, t in stored if _is_layers(k) and not k.endswith(UNUSED)
            }
        if dtype is torch.float32 and len(kinds := _float_types(folder)) == 1:
            dtype = {"BF16": torch.bfloat16, "F16": torch.float16}.get(kinds.pop(), dtype)
        with _no_report():
            loaded, found = self._auto.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=False,
            )
        missing = found["missing_keys"]
        if settings.language_model_only:
            missing = list(filter(self.is_text, missing))
        if missing:
            raise StartupError(f"model: the checkpoint lacks the weight {min(missing)}")
        if unexpected := [k for k in found["unexpected_keys"] if not (scheme and _is_layers(k))]:
            raise StartupError(f"model: the checkpoint has an unexpected weight, {min(unexpected)}")
        state = loaded.state_dict()
        self.table: Tensor = loaded.get_input_embeddings().weight.detach()
        self.tied: bool = loaded.get_output_embeddings().weight.is_set_to(self.table)
        if self.tied:
            del state[f"{self.paths[self.head]}.weight"]
        towers_only = settings.encode_only
        wanted = (name for name in state if not (towers_only and self.is_text(name)))
        tensors = {self.stored_name(name): state[name] for name in wanted}
        return _Converted(tensors if towers_only else tensors | layers, tick, scheme=scheme)

    def fill(self, weights: Weights, text: bool) -> dict[str, nn.Linear]:
        """Place the weights of the text model, or the others. The matrices of the linear layers
        that it returns, by their stored names, are left for the caller to pack."""
        linears = {}
        for name, empty in self.model.state_dict().items():
            stored, (path, _, leaf) = self.stored_name(name), name.rpartition(".")
            module = self.model.get_submodule(path)
            # Routers are small, and are often read as plain tensors.
            packed = type(module) is nn.Linear and not path.endswith(("gate", "router"))
            if self.is_text(name) != text:
                if empty.is_meta:
                    self._set(name, self._nothing(empty))
            elif packed and leaf == "weight":
                self._set(name, self._nothing(empty))
                linears[stored.removesuffix(".weight")] = module
            else:
                tensor = weights.take(stored, *empty.shape)
                dtype = torch.promote_types(tensor.dtype, empty.dtype)
                self._set(name, tensor.to(self._ops.device, dtype, copy=True))
        return linears

    def fill_with_nothing(self) -> None:
        """Give every weight a stand-in that takes no memory, so that the model can be called."""
        for name, empty in self.model.state_dict().items():
            self._set(name, self._nothing(empty))

    def _nothing(self, like: Tensor) -> Tensor:
        value = torch.nan if like.is_floating_point() else 0
        return torch.full([], value, dtype=like.dtype, device=self._ops.device).expand(like.shape)

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(path)
        is_parameter = isinstance(getattr(module, leaf), nn.Parameter)
        setattr(module, leaf, nn.Parameter(tensor, False) if is_parameter else tensor)


class _Converted(Checkpoint):
    def _is_decoders(self, name: str) -> bool:
        return not name.startswith(f"{TOWER}.")


@contextmanager
def _no_report() -> Iterator[None]:
    """Its table of missing and unexpected weights would list those that we read ourselves."""

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    (log := logging.getLogger("transformers.modeling_utils")).addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def _is_layers(key: str) -> bool:
    return bare_name(key).startswith("layers.")


def _float_types(folder: Path) -> set[str]:
    kinds: set[str] = set()
    for path in weight_files(folder):
        names = weight_names(path)
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in names}
    return {kind for kind in kinds if "F" in kind}
