"""Llama 4: a grid of tiles and an overview; experts; chunked layers and layers without rope."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.llama4.image_processing_llama4 import (
    find_supported_resolutions,
    get_best_fit,
)
from transformers.models.llama4.modeling_llama4 import Llama4MultiModalProjector, Llama4VisionModel

from engine._api.errors import checked
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.families.family import Cost, Processed
from engine._models.families.llama import check_layer_types
from engine._models.families.square_tiles import SquareTiles
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, Mlp
from engine._models.layers.rope import Rope, load_rope
from engine._models.towers.builder import load_module
from engine._models.towers.pixel_table import AS_BYTES
from engine._ops.operands import HeadNorm


class _Moe:
    """The shared expert, and the routed ones."""

    def __init__(self, weights: Weights, config: Any) -> None:
        count, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        self._router = Linear(weights, {"router": count}, width, bias=False, quantise=False)
        self._shared = Mlp(weights / "shared_expert", width, inner, config.hidden_act)
        shape = (count, config.num_experts_per_tok, width, inner)
        self._experts = Experts(weights / "experts", *shape, config.hidden_act, weighs_inputs=True)

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        return self._experts(x, self._router(x), self._shared(x, add_to))


def _layers(weights: Weights, config: Any) -> Iterator[DecoderLayer]:
    rope = load_rope(config, head_dim(config), weights.ops.device)
    # The norm comes after rope here, which is the same, as turning a vector keeps its length.
    ones = weights.ops.place(torch.ones(head_dim(config)))
    norm = HeadNorm(ones, ones, config.rms_norm_eps) if config.use_qk_norm else None

    def temperature(positions: Tensor) -> Tensor:
        steps: Tensor = ((positions + 1.0) / config.floor_scale).floor()
        return 1 + float(config.attn_scale) * steps.log1p()

    @cache
    def kind(rotates: bool, layer_type: str) -> AttentionType:
        chunk = config.attention_chunk_size if layer_type == "chunked_attention" else None
        if rotates:
            return AttentionType(rope, chunk)
        scale = temperature if config.attn_temperature_tuning else None
        return AttentionType(Rope(rope.frequencies * 0, rope.axes), chunk, scale)

    for index in range(config.num_hidden_layers):
        own = weights / f"layers.{index}"
        rotates = bool(config.no_rope_layers[index])  # despite its name, 1 means rope
        its_kind, its_norm = kind(rotates, config.layer_types[index]), norm if rotates else None
        attention = Attention(own / "self_attn", config, its_kind, its_norm, interleaved=True)
        dense = (config.hidden_size, config.intermediate_size_mlp, config.hidden_act)
        inner = own / "feed_forward"
        mlp = _Moe(inner, config) if index in config.moe_layers else Mlp(inner, *dense)
        yield DecoderLayer(own, config, attention, mlp)


class Options(msgspec.Struct, frozen=True):
    max_patches: Annotated[int, msgspec.Meta(ge=1, le=64)]


class Llama4(SquareTiles):
    unused_tensors = ("aspect_ratios",)  # the tokens already show the grid
    option_names = Options.__struct_fields__
    pads = True

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self._edge = config.vision_config.image_size
        patches = (self._edge // config.vision_config.patch_size) ** 2
        self._tile_tokens = patches // self.processor.downsample_ratio
        self.placeholders["image"] = self.processor.image_token
        self.embedding_tokens["image"] = config.image_token_id

    def load_decoder(self, weights: Weights) -> Decoder:
        text = self.config.get_text_config()
        check_layer_types(text, "chunked_attention")
        return Decoder(weights, self.config, _layers(weights, text))

    def load_towers(self, weights: Weights) -> None:
        config = self.config
        self._tower = load_module(weights / "vision_model", Llama4VisionModel, config.vision_config)
        self._projector = load_module(
            weights / "multi_modal_projector", Llama4MultiModalProjector, config
        )

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Options:
        given = {"max_patches": self._images.max_patches, **given}
        options: Options = checked(given, Options, "mm_processor_kwargs")
        return Options(1) if low_detail else options

    def smaller(self, options: Options, cost: Cost, frames: int) -> Options | None:
        return Options(options.max_patches - 1) if options.max_patches > 1 else None

    def image_cost(self, width: int, height: int, options: Options) -> Cost:
        canvases = torch.tensor(find_supported_resolutions(options.max_patches, self._images.size))
        best = get_best_fit((height, width), canvases, self._images.resize_to_max_canvas)
        height, width = map(int, best)
        tiles = width * height // self._edge**2
        tiles += tiles > 1  # the overview
        return self._cost(tiles, (width, height))

    def process_image(self, image: Image, options: Options) -> Processed:
        inputs = self._images(
            [image], max_patches=options.max_patches, return_tensors="pt", **AS_BYTES
        )
        pixels = inputs["pixel_values"]
        return Processed(self.processor.replace_image_token(inputs, 0), {"pixel_values": pixels})

    def encode(self, *inputs: Tensor) -> Tensor:
        hidden = self._tower(*inputs).last_hidden_state
        embeddings: Tensor = self._projector(hidden).flatten(0, 1)
        return embeddings
