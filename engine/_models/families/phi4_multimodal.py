"""Phi-4 multimodal with images, from Microsoft's checkpoint or `transformers`' conversion of it.

The model reads images with a LoRA on its decoder, which is merged into the weights as they load.
"""

import logging
import math
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import Phi4MultimodalConfig, Phi4MultimodalVisionModel

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.families.family import Family, FamilySpec, Tick
from engine._models.families.phi_crops import (
    PATCH_SIZE,
    CropLayout,
    PhiChatRenderer,
    PhiEncoder,
    PhiImageProcessor,
    expect_config,
    load_phi_decoder,
)
from engine._models.files import read_json, weight_names
from engine._models.quantised import Scheme
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, entries, expect_only
from engine._ops.device import DeviceOps

_CROP_SIZE = 448
_TOWER_PREFIX = "embed_tokens_extend.image_embed"
_LORA_FOLDER = "vision-lora"
_MASK = "image_attention_mask"
# These patterns give every weight Microsoft's name for it, without what PEFT adds to that.
_RENAMES = (
    (r"^base_model\.(model\.)*|base_layer\.|(?<=lora_[AB]\.)vision\.", ""),
    ("img_projection_up", "img_projection.0"),
    ("img_projection_down", "img_projection.2"),
    ("global_img_feature_extensor", "glb_GN"),
    ("sub_img_feature_extensor", "sub_GN"),
)
_AUDIO_WEIGHT = re.compile(r"audio_embed\.|lora_[AB]\.speech\.")
# The remote code, `transformers` and SMG have these other names for a caller's tensors.
_TENSOR_ALIASES = MappingProxyType(
    {
        "input_image_embeds": "pixel_values",
        "image_pixel_values": "pixel_values",
        "pixel_attention_mask": _MASK,
    }
)
_NEEDS_IMAGE = (
    "this model is served with its vision LoRA, which is only for prompts with an image; "
    "for text alone, set language_model_only, or serve microsoft/Phi-4-mini-instruct"
)


class _VisionLora(msgspec.Struct, frozen=True):
    """The options of the vision LoRA, and its file if its weights are not among the model's."""

    options: dict[str, Any]
    file: Path | None = None


class _MergingCheckpoint(Checkpoint):
    """Adds the vision LoRA to each matrix as that is taken, in fp32. Audio weights are left out."""

    def __init__(
        self,
        folder: Path,
        tick: Tick,
        towers_only: bool,
        lora: _VisionLora | None,
        scheme: Scheme | None,
    ) -> None:
        super().__init__(folder, tick, towers_only, scheme)
        self._lora = lora
        if lora and lora.file and not towers_only:
            for key in weight_names(lora.file):
                self._left[self.name_of(key) or key] = (lora.file, key)

    def name_of(self, key: str) -> str | None:
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if _AUDIO_WEIGHT.search(key):
            return None
        return super().name_of(key)

    def is_decoders(self, name: str) -> bool:
        return not name.startswith(_TOWER_PREFIX)

    def take(self, name: str, *shape: int) -> Tensor:
        weight = super().take(name, *shape)
        module = name.removesuffix(".weight")
        if self._lora is None or not re.fullmatch(r"layers\..*_proj", module):
            return weight
        rank = self._lora.options["r"]
        down = super().take(f"{module}.lora_A.weight", rank, shape[1]).float()
        up = super().take(f"{module}.lora_B.weight", shape[0], rank).float()
        return weight.float().addmm(up, down, alpha=self._lora.options["lora_alpha"] / rank)


class _CheckpointWithoutLora(_MergingCheckpoint):
    """Leaves out the weights of the vision LoRA too."""

    def name_of(self, key: str) -> str | None:
        return None if ".lora_" in key else super().name_of(key)


def _choose_grid(width: int, height: int, max_crops: int) -> tuple[int, int]:
    """Return the columns and rows of crops for an image.

    It gets as many as cover it. If those are too many, it gets a grid of the nearest shape: the
    largest one that it more than half fills, or else the smallest.
    """
    columns = math.ceil(width / _CROP_SIZE)
    rows = math.ceil(height / _CROP_SIZE)
    if columns * rows <= max_crops:
        return columns, rows

    best_grid = (1, 1)
    best_distance = math.inf
    for num_crops in range(1, max_crops + 1):
        is_half_filled = 2 * width * height > _CROP_SIZE**2 * num_crops
        for rows in range(1, num_crops + 1):
            if num_crops % rows:
                continue
            columns = num_crops // rows
            distance = abs(width / height - columns / rows)
            if distance < best_distance or (distance == best_distance and is_half_filled):
                best_grid = (columns, rows)
                best_distance = distance
    return best_grid


class Phi4ImageProcessor(PhiImageProcessor):
    """Scales an image into the top left of its grid of crops, and masks the padding."""

    option_names = ("dynamic_hd",)
    pads = True
    crop_size = _CROP_SIZE
    _hf_defaults = MappingProxyType(
        {"dynamic_hd": 36, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    )

    def _layout(self, width: int, height: int, max_crops: int) -> CropLayout:
        columns, rows = _choose_grid(width, height, max_crops)
        width_scale = columns * _CROP_SIZE / width
        height_scale = rows * _CROP_SIZE / height
        if width_scale < height_scale:
            size = (columns * _CROP_SIZE, max(1, int(height * width_scale)))
        else:
            size = (max(1, int(width * height_scale)), rows * _CROP_SIZE)
        seen_patches = (math.ceil(size[1] / PATCH_SIZE), math.ceil(size[0] / PATCH_SIZE))
        return CropLayout(rows=rows, columns=columns, size=size, seen_patches=seen_patches)

    def _resize_and_pad(self, image: Image, layout: CropLayout) -> Tensor:
        width, height = layout.size
        resized = resize(pil_to_tensor(image), [height, width])
        right_margin = layout.columns * _CROP_SIZE - width
        bottom_margin = layout.rows * _CROP_SIZE - height
        return pad(resized, (0, right_margin, 0, bottom_margin), value=255)

    def export(self, tensors: Tensors) -> Tensors:
        exported = dict(super().export(tensors))
        exported["image_pixel_values"] = exported.pop("pixel_values")
        exported[_MASK] = self.patch_masks(tensors).float()
        return exported

    def _import(self, tensors: Tensors) -> Tensors:
        renamed = {_TENSOR_ALIASES.get(name, name): tensor for name, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise ValueError("a tensor is given twice, under two names")
        expect_only(renamed, "pixel_values", "image_sizes", _MASK, "num_img_tokens")
        tile = dict(super()._import(renamed))
        rows, columns = tile["crops"].shape[:2]
        side = self._patches_per_side
        masks = entries(renamed, _MASK, side, side)[: 1 + rows * columns] != 0
        # The left and the top edge of the grid give the rectangle that the masks should cover.
        seen_rows = int(masks[1::columns, :, 0].sum())
        seen_columns = int(masks[1 : 1 + columns, 0].sum())
        tile["seen"] = torch.ones(seen_rows, seen_columns, dtype=torch.bool)
        if not (seen_rows and seen_columns and masks.equal(self.patch_masks(tile))):
            raise ValueError(
                f"{_MASK} must cover the overview, and a rectangle at the top left of the crops, "
                "whose image_sizes are height then width"
            )
        return tile


def _tower_without_head(config: Any) -> Any:
    tower = Phi4MultimodalVisionModel(config)
    del tower.head
    return tower


class Phi4Encoder(PhiEncoder):
    """Runs the tower on each crop under its mask, and averages each 2 x 2 patches."""

    def load(self, weights: Weights) -> None:
        weights = weights / _TOWER_PREFIX
        vision = self._config.vision_config
        weights.skip("img_processor.head")
        self._tower = load_module(weights / "img_processor", _tower_without_head, vision)
        self._num_layers = vision.feature_layer % (vision.num_hidden_layers + 1)
        self._load_projector(weights, vision.hidden_size)

    def _crop_features(self, pixels: Tensor, masks: Tensor) -> Tensor:
        states = self._tower.embeddings(pixels, masks)
        attention_mask = masks.flatten(1)[:, None, None]
        for layer in self._tower.encoder.layers[: self._num_layers]:
            states = layer(states, attention_mask)
        grids = states.mT.unflatten(2, masks.shape[1:])
        return avg_pool2d(grids, 2).movedim(1, 3)


def _read_config(folder: Path) -> Any:
    values = read_json(folder / "config.json")
    if values["model_type"] == "phi4mm":
        expect_config(
            (values.get("embd_layer") or {}).get("image_embd_layer"),
            crop_size=_CROP_SIZE,
            hd_transform_order="sub_glb",
            use_hd_transform=True,
            image_token_compression_cls="avg_pool_2d",
        )
        expect_config({"layer_idx": -2} | (values.get("img_processor") or {}), layer_idx=-2)
    values.pop("_attn_implementation", None)  # Microsoft's value needs another package.
    config = Phi4MultimodalConfig(**values)
    vision = vars(config.vision_config)
    expect_config(vision, crop_size=_CROP_SIZE, image_size=_CROP_SIZE, patch_size=PATCH_SIZE)
    return config


def _lora_in_folder(folder: Path) -> _VisionLora | None:
    """Return the LoRA that `transformers`' conversion leaves in a folder for its caller to load."""
    if not folder.exists():
        logging.getLogger("foveal").warning(
            "The model has no vision-lora folder. Unless that LoRA has been merged into its "
            "weights, it will not read images as it was trained to."
        )
        return None
    path = folder / "adapter_config.json"
    options = read_json(path)
    unsupported = ("use_rslora", "use_dora", "alpha_pattern", "rank_pattern")
    is_complete = "r" in options and "lora_alpha" in options
    if not is_complete or any(options.get(name) for name in unsupported):
        raise StartupError(f"model: {path} must be that of a plain LoRA, with r and lora_alpha")
    return _VisionLora(options, folder / "adapter_model.safetensors")


def _build(folder: Path, settings: Settings, config: Any, lora: _VisionLora | None) -> Family:
    renderer = PhiChatRenderer(folder, part_separator="")
    token_id = config.vision_config.image_token_id
    image_token = renderer.tokenizer.convert_ids_to_tokens(token_id)
    renderer.use_image_token(image_token or f"number {token_id}")
    image = Phi4ImageProcessor(folder, renderer)

    def open_checkpoint(ops: DeviceOps, tick: Tick, scheme: Scheme | None) -> Checkpoint:
        if settings.language_model_only:  # The vision LoRA is only for prompts with an image.
            return _CheckpointWithoutLora(folder, tick, towers_only=False, lora=None, scheme=scheme)
        if scheme and lora:
            raise StartupError("model: its vision LoRA cannot be merged into quantised weights")
        return _MergingCheckpoint(folder, tick, settings.encode_only, lora, scheme)

    merges_lora = lora is not None and not settings.language_model_only
    return Family(
        config=config,
        hf_processor=renderer,
        image=image,
        encoder=Phi4Encoder(config, image),
        load_decoder=load_phi_decoder,
        open_checkpoint=open_checkpoint,
        with_placeholders=image.with_placeholders,
        needs_media=_NEEDS_IMAGE if merges_lora else "",
    )


def _build_original(folder: Path, settings: Settings) -> Family:
    config = _read_config(folder)
    # Microsoft's code reads the LoRA's weights among the model's, and no copy of them.
    options = getattr(config, "vision_lora", None)
    lora = _VisionLora(dict(options)) if options else None
    return _build(folder, settings, config, lora)


def _build_converted(folder: Path, settings: Settings) -> Family:
    config = _read_config(folder)
    return _build(folder, settings, config, _lora_in_folder(folder / _LORA_FOLDER))


PHI4_ORIGINAL = FamilySpec(build=_build_original)
PHI4_CONVERTED = FamilySpec(build=_build_converted, subfolder=_LORA_FOLDER)
