"""Phi-3-vision and Phi-3.5-vision, which `transformers` has only as remote code."""

import math
from pathlib import Path
from types import MappingProxyType
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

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
from engine._models.files import read_json
from engine._models.quantised import Scheme
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, expect_only
from engine._ops.device import DeviceOps

_CROP_SIZE = 336
_CLIP_LARGE = MappingProxyType(
    {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": _CROP_SIZE,
        "patch_size": PATCH_SIZE,
    }
)
_TOWERS_TABLE = "embed_tokens.shared"


class _Phi3VCheckpoint(Checkpoint):
    """Finds the embedding table under either of its names.

    The tower's module refers to the table too, and a trainer may save it under that name.
    """

    def name_of(self, key: str) -> str | None:
        name = super().name_of(key)
        return _TOWERS_TABLE if name == "vision_embed_tokens.wte.weight" else name

    def keep_one_table(self) -> None:
        """Use the tower's copy of the table if the decoder has none, and drop it otherwise."""
        towers_table = self._left.pop(_TOWERS_TABLE, None)
        if towers_table:
            self._left.setdefault("embed_tokens.weight", towers_table)


class Phi3VImageProcessor(PhiImageProcessor):
    """Scales an image until its long side fills as many crops as it can, and centres it."""

    option_names = ("num_crops",)
    crop_size = _CROP_SIZE
    _hf_defaults = MappingProxyType(
        {"num_crops": 16, "image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    )

    def __init__(self, folder: Path, renderer: PhiChatRenderer) -> None:
        super().__init__(folder, renderer)
        self._text_after_image = self._find_text_after_image(renderer.tokenizer)

    def _find_text_after_image(self, tokenizer: Any) -> str:
        """Return the text that makes what follows an image tokenise as if it began the prompt.

        Microsoft's processor tokenises each piece of text between images on its own.
        """
        expected = [*tokenizer.encode("a"), self.embedding_token, *tokenizer.encode("\nb")]
        bos = tokenizer.bos_token or ""
        for candidate in (bos, f"{bos} ", "", " "):
            if tokenizer.encode(f"a{self.placeholder}{candidate}\nb") == expected:
                return candidate
        raise StartupError("model: its tokenizer is not like Phi-3-V's")

    def _layout(self, width: int, height: int, max_crops: int) -> CropLayout:
        ratio = max(width, height) / min(width, height)
        long_crops = max(
            count
            for count in range(1, max_crops + 1)
            if count * math.ceil(count / ratio) <= max_crops
        )
        long_side = long_crops * _CROP_SIZE
        short_side = max(1, int(long_side / ratio))
        size = (long_side, short_side) if width >= height else (short_side, long_side)
        columns = math.ceil(size[0] / _CROP_SIZE)
        rows = math.ceil(size[1] / _CROP_SIZE)
        seen_patches = (rows * self._patches_per_side, columns * self._patches_per_side)
        return CropLayout(rows=rows, columns=columns, size=size, seen_patches=seen_patches)

    def _resize_and_pad(self, image: Image.Image, layout: CropLayout) -> Tensor:
        size = layout.size
        canvas_size = (layout.columns * _CROP_SIZE, layout.rows * _CROP_SIZE)
        # A tall image is resized on its side, as the order of a resize's two passes shows.
        is_tall = image.width < image.height
        if is_tall:
            image = image.transpose(Image.Transpose.TRANSPOSE)
            size = size[::-1]
            canvas_size = canvas_size[::-1]
        canvas = Image.new("RGB", canvas_size, "white")
        top = (canvas_size[1] - size[1]) // 2
        canvas.paste(image.resize(size, Image.Resampling.BILINEAR), (0, top))
        pixels: Tensor = pil_to_tensor(canvas)
        return pixels.mT if is_tall else pixels

    def _import(self, tensors: Tensors) -> Tensors:
        expect_only(tensors, "pixel_values", "image_sizes", "num_img_tokens")
        return super()._import(tensors)


class Phi3VEncoder(PhiEncoder):
    """Runs CLIP on each crop, and concatenates the features of each 2 x 2 patches."""

    def load(self, weights: Weights) -> None:
        weights = weights / "vision_embed_tokens"
        stated = getattr(self._config, "vision_config", {})
        vision = CLIPVisionConfig.from_dict(_CLIP_LARGE | stated)
        self._tower = load_module(weights / "img_processor.vision_model", CLIPVisionModel, vision)
        feature_layer = self._config.img_processor.get("layer_idx", -2)
        self._num_layers = feature_layer % (vision.num_hidden_layers + 1)
        self._load_projector(weights, 4 * vision.hidden_size)

    def _crop_features(self, pixels: Tensor, masks: Tensor) -> Tensor:
        states: Tensor = self._tower.pre_layrnorm(self._tower.embeddings(pixels))
        for layer in self._tower.encoder.layers[: self._num_layers]:
            states = layer(states, None)
        patches = states[:, 1:]  # The first token is the class token.
        side = _CROP_SIZE // PATCH_SIZE // 2
        return patches.view(len(states), side, 2, side, 2, -1).transpose(2, 3).flatten(3)


def _read_config(folder: Path) -> Any:
    values = read_json(folder / "config.json")
    expect_config(values.get("img_processor"), name="clip_vision_model")
    expect_config({"type_feature": "patch"} | values["img_processor"], type_feature="patch")
    expect_config(values.get("embd_layer"), use_hd_transform=True, hd_transform_order="sub_glb")
    rope_scaling = values.get("rope_scaling")
    if rope_scaling:
        if rope_scaling.get("type") == "su":  # This was LongRoPE's first name.
            rope_scaling["type"] = "longrope"
        expect_config(rope_scaling, type="longrope")
    return Phi3Config(**values)


def _build(folder: Path, settings: Settings) -> Family:
    config = _read_config(folder)
    renderer = PhiChatRenderer(folder, part_separator="\n")
    renderer.use_image_token("<|image|>")
    image = Phi3VImageProcessor(folder, renderer)
    # The published config names an end token that the model never ends on.
    config.eos_token_id = renderer.tokenizer.get_added_vocab().get("<|end|>", config.eos_token_id)

    def open_checkpoint(ops: DeviceOps, tick: Tick, scheme: Scheme | None) -> Checkpoint:
        checkpoint = _Phi3VCheckpoint(folder, tick, settings.encode_only, scheme)
        checkpoint.keep_one_table()
        return checkpoint

    return Family(
        config=config,
        hf_processor=renderer,
        image=image,
        encoder=Phi3VEncoder(config, image),
        load_decoder=load_phi_decoder,
        open_checkpoint=open_checkpoint,
        with_placeholders=image.with_placeholders,
    )


PHI3_V = FamilySpec(build=_build)
