"""Phi-4 multimodal's pictures, from Microsoft's checkpoint or `transformers`' conversion of it."""

import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import Phi4MultimodalConfig, Phi4MultimodalVisionModel

from engine._api.errors import StartupError
from engine._api.settings import Modality, Settings
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.families.phi_crops import PATCH, PhiCrops, Shape, expect
from engine._models.files import read_json, weight_names
from engine._models.quantised import Scheme
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, entries, expect_only
from engine._ops.device import DeviceOps

_EDGE, _OWN, _MASK = 448, "embed_tokens_extend.image_embed", "image_attention_mask"
# To Microsoft's names, less what `peft` adds to them.
_RENAMES = (
    (r"^base_model\.(model\.)*|base_layer\.|(?<=lora_[AB]\.)vision\.", ""),
    ("img_projection_up", "img_projection.0"),
    ("img_projection_down", "img_projection.2"),
    ("global_img_feature_extensor", "glb_GN"),
    ("sub_img_feature_extensor", "sub_GN"),
)
_SOUND = re.compile(r"audio_embed\.|lora_[AB]\.speech\.")
# What the remote code, `transformers` and SMG call a caller's tensors.
_ALIASES = MappingProxyType(
    dict.fromkeys(("input_image_embeds", "image_pixel_values"), "pixel_values")
    | {"pixel_attention_mask": _MASK}
)


class _Merged(Checkpoint):
    """Adds the vision LoRA to each matrix as that is taken, in fp32."""

    def __init__(
        self,
        folder: Path,
        tick: Callable[[], None],
        towers_only: bool,
        lora: dict[str, Any],
        scheme: Scheme | None,
    ) -> None:
        super().__init__(folder, tick, towers_only, scheme)
        self._lora = lora
        if (file := lora.get("file")) and not towers_only:
            self._left |= {self.name_of(key) or key: (file, key) for key in weight_names(file)}

    def name_of(self, key: str) -> str | None:
        for pattern, name in _RENAMES:
            key = re.sub(pattern, name, key)
        return None if _SOUND.search(key) else super().name_of(key)

    def _is_decoders(self, name: str) -> bool:
        return not name.startswith(_OWN)

    def take(self, name: str, *shape: int) -> Tensor:
        weight, module = super().take(name, *shape), name.removesuffix(".weight")
        if not (self._lora and re.fullmatch(r"layers\..*_proj", module)):
            return weight
        rank = self._lora["r"]
        down = super().take(f"{module}.lora_A.weight", rank, shape[1]).float()
        up = super().take(f"{module}.lora_B.weight", shape[0], rank).float()
        return weight.float().addmm(up, down, alpha=self._lora["lora_alpha"] / rank)


class _WithoutLora(_Merged):
    def name_of(self, key: str) -> str | None:
        return None if ".lora_" in key else super().name_of(key)


class Phi4Multimodal(PhiCrops):
    option_names = ("dynamic_hd",)
    pads = True
    _edge, _gap = _EDGE, ""
    _defaults = MappingProxyType(
        {"dynamic_hd": 36, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    )

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        given = read_json(folder / "config.json")
        if given["model_type"] == "phi4mm":
            layer = (given.get("embd_layer") or {}).get("image_embd_layer")
            expect(layer, crop_size=_EDGE, hd_transform_order="sub_glb")
            expect(layer, use_hd_transform=True, image_token_compression_cls="avg_pool_2d")
            expect({"layer_idx": -2} | (given.get("img_processor") or {}), layer_idx=-2)
        given.pop("_attn_implementation", None)  # Microsoft's asks for a package
        config = Phi4MultimodalConfig(**given)
        expect(vars(config.vision_config), crop_size=_EDGE, image_size=_EDGE, patch_size=PATCH)
        return config

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        token = config.vision_config.image_token_id
        self._use_tag(self.tokenizer.convert_ids_to_tokens(token) or f"number {token}")
        self._lora = self._find_lora(folder / self.subfolder)
        if self._lora:
            self.needs_media = (
                "this model is served with its vision LoRA, which is only for prompts with a "
                "picture; for text alone, set language_model_only, or serve "
                "microsoft/Phi-4-mini-instruct"
            )

    def _find_lora(self, folder: Path) -> dict[str, Any]:
        """Its options. Microsoft's code reads its weights among the others, and no copy of them."""
        return dict(getattr(self.config, "vision_lora", None) or {})

    def converted(
        self,
        folder: Path,
        ops: DeviceOps,
        tick: Callable[[], None],
        settings: Settings,
        scheme: Scheme | None,
    ) -> Checkpoint:
        if settings.language_model_only:  # The vision LoRA is only for prompts with a picture.
            self.needs_media = ""
            return _WithoutLora(folder, tick, towers_only=False, lora={}, scheme=scheme)
        if scheme and self._lora:
            raise StartupError("model: its vision LoRA cannot be merged into quantised weights")
        return _Merged(folder, tick, settings.encode_only, self._lora, scheme)

    def load_towers(self, weights: Weights) -> None:
        weights, config = weights / _OWN, self.config.vision_config
        weights.skip("img_processor.head")
        self._tower = load_module(weights / "img_processor", _headless, config)
        self._depth = config.feature_layer % (config.num_hidden_layers + 1)
        self._load_projector(weights, config.hidden_size)

    def _shape(self, width: int, height: int, crops: int) -> Shape:
        """As many crops as cover it, or if those are too many, the grid that is most like it."""
        columns, rows = math.ceil(width / _EDGE), math.ceil(height / _EDGE)
        if columns * rows > crops:
            grids = [
                (n // r, r) for n in range(1, crops + 1) for r in range(1, n + 1) if n % r == 0
            ]
            gaps = [abs(width / height - c / r) for c, r in grids]
            least = min(gaps)
            alike = [grid for grid, gap in zip(grids, gaps, strict=True) if gap == least]
            filled = [(c, r) for c, r in alike if 2 * width * height > _EDGE**2 * c * r]
            columns, rows = (alike[:1] + filled)[-1]
        across, down = columns * _EDGE / width, rows * _EDGE / height
        if across < down:
            size = (columns * _EDGE, max(1, int(height * across)))
        else:
            size = (max(1, int(width * down)), rows * _EDGE)
        return Shape(rows, columns, size, (math.ceil(size[1] / PATCH), math.ceil(size[0] / PATCH)))

    def _padded(self, image: Image, shape: Shape) -> Tensor:
        width, height = shape.size
        margins = (0, shape.columns * _EDGE - width, 0, shape.rows * _EDGE - height)
        return pad(resize(pil_to_tensor(image), [height, width]), margins, value=255)

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        given = dict(super().exported(modality, tensors))
        given["image_pixel_values"] = given.pop("pixel_values")
        return given | {_MASK: self._masks(tensors).float()}

    def accepted(self, tensors: Tensors) -> Tensors:
        named = {_ALIASES.get(name, name): tensor for name, tensor in tensors.items()}
        if len(named) < len(tensors):
            raise ValueError("a tensor is given twice, under two names")
        expect_only(named, "pixel_values", "image_sizes", _MASK, "num_img_tokens")
        tile = dict(super().accepted(named))
        rows, columns = tile["crops"].shape[:2]
        masks = entries(named, _MASK, self._side, self._side)[: 1 + rows * columns] != 0
        height, width = int(masks[1::columns, :, 0].sum()), int(masks[1 : 1 + columns, 0].sum())
        tile["seen"] = torch.ones(height, width, dtype=torch.bool)
        if not (height and width and masks.equal(self._masks(tile))):
            raise ValueError(
                f"{_MASK} must cover the overview, and a rectangle at the top left of the crops, "
                "whose image_sizes are height then width"
            )
        return tile

    def _features(self, pixels: Tensor, masks: Tensor) -> Tensor:
        states, visible = self._tower.embeddings(pixels, masks), masks.flatten(1)[:, None, None]
        for layer in self._tower.encoder.layers[: self._depth]:
            states = layer(states, visible)
        return avg_pool2d(states.mT.unflatten(2, masks.shape[1:]), 2).movedim(1, 3)


class Converted(Phi4Multimodal):
    """`transformers`' conversion leaves the LoRA in a folder, for the caller to load."""

    subfolder = "vision-lora"

    def _find_lora(self, folder: Path) -> dict[str, Any]:
        if not folder.exists():
            logging.getLogger("foveal").warning(
                "The model has no vision-lora folder. Unless that LoRA has been merged into its "
                "weights, it will not read pictures as it was trained to."
            )
            return {}
        lora = read_json(path := folder / "adapter_config.json")
        unusual = ("use_rslora", "use_dora", "alpha_pattern", "rank_pattern")
        if not lora.keys() >= {"r", "lora_alpha"} or any(map(lora.get, unusual)):
            raise StartupError(f"model: {path} must be that of a plain LoRA, with r and lora_alpha")
        return lora | {"file": folder / "adapter_model.safetensors"}


def _headless(config: Any) -> Any:
    tower = Phi4MultimodalVisionModel(config)
    del tower.head
    return tower
