"""LLaVA 1.5, which puts one square crop through CLIP and reads a layer before the last."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import CLIPVisionModel
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from engine._api.settings import Settings
from engine._models.checkpoint import Weights
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.families.llama import load_llama
from engine._models.families.processors import Cost, ImageProcessor, Processed
from engine._models.families.square_tiles import (
    SquareTileEncoder,
    SquareTileProcessor,
    has_plain_text_model,
)
from engine._models.towers.builder import load_module
from engine._models.towers.pixel_table import AS_BYTES


def _num_dropped_tokens(config: Any) -> int:
    """Return how many of CLIP's first tokens are dropped. By default, the class token is."""
    return 1 if config.vision_feature_select_strategy == "default" else 0


class LlavaImageProcessor(SquareTileProcessor, ImageProcessor):
    """Crops the centre of an image to one tile."""

    unused_tensors = ("image_sizes",)
    max_ratio = 400  # The short side is scaled up before the crop, so a thin strip becomes huge.

    def __init__(self, config: Any, hf_processor: Any) -> None:
        vision = config.vision_config
        num_patches = (vision.image_size // vision.patch_size) ** 2
        num_tokens = 1 + num_patches - _num_dropped_tokens(config)
        super().__init__(hf_processor.image_processor, vision.image_size, num_tokens)
        self._hf_images = hf_processor.image_processor
        self.placeholder = hf_processor.image_token
        self.embedding_token = config.image_token_id

    def cost(self, width: int, height: int, options: None) -> Cost:
        scale = self.tile_size / min(width, height)
        return self._cost_of_tiles(1, (int(width * scale), int(height * scale)))

    def process(self, image: Image, options: None) -> Processed:
        pixels = self._hf_images([image], return_tensors="pt", **AS_BYTES)["pixel_values"]
        return Processed(self.placeholder * self.tokens_per_tile, {"pixel_values": pixels})


class LlavaEncoder(SquareTileEncoder):
    """Runs CLIP as far as the last layer that is read, and then the projector."""

    def load(self, weights: Weights) -> None:
        config = self._config
        self._tower = load_module(weights / "vision_tower", CLIPVisionModel, config.vision_config)
        self._projector = load_module(
            weights / "multi_modal_projector", LlavaMultiModalProjector, config
        )

    def encode(self, *inputs: Tensor) -> Tensor:
        layers = self._tower.encoder.layers
        feature_layers = self._config.vision_feature_layer
        if isinstance(feature_layers, int):
            feature_layers = [feature_layers]
        depths = [index % (len(layers) + 1) for index in feature_layers]

        states = [self._tower.pre_layrnorm(self._tower.embeddings(*inputs))]
        for layer in layers[: max(depths)]:
            states.append(layer(states[-1], None))
        first_token = _num_dropped_tokens(self._config)
        features = torch.cat([states[depth][:, first_token:] for depth in depths], dim=-1)
        embeddings: Tensor = self._projector(features).flatten(0, 1)
        return embeddings


def _serves(config: Mapping[str, Any]) -> bool:
    vision_config = config.get("vision_config") or {}
    has_clip = vision_config.get("model_type", "clip_vision_model") == "clip_vision_model"
    return has_clip and has_plain_text_model(config)


def _build(folder: Path, settings: Settings) -> Family:
    config = read_config(folder)
    hf_processor = read_hf_processor(folder, config)
    image = LlavaImageProcessor(config, hf_processor)
    return Family(
        config=config,
        hf_processor=hf_processor,
        image=image,
        encoder=LlavaEncoder(config, image),
        load_decoder=load_llama,
    )


LLAVA = FamilySpec(build=_build, serves=_serves)
