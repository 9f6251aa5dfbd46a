"""Llama 4, which sees an image as a grid of tiles and an overview.

Its decoder has experts, layers that attend within chunks, and layers without RoPE.
"""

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
from engine._api.settings import Settings
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, DecoderLayer
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.families.llama import check_layer_types
from engine._models.families.processors import Cost, ImageProcessor, Processed
from engine._models.families.square_tiles import SquareTileEncoder, SquareTileProcessor
from engine._models.layers.attention import Attention, AttentionType, head_dim
from engine._models.layers.linear import Linear
from engine._models.layers.mlp import Experts, FeedForward, Mlp
from engine._models.layers.rope import Rope, load_rope
from engine._models.towers.builder import load_module
from engine._models.towers.pixel_table import AS_BYTES
from engine._ops.operands import HeadNorm

_CHUNKED = "chunked_attention"


class _Moe:
    """A shared expert, and the routed ones."""

    def __init__(self, weights: Weights, config: Any) -> None:
        num_experts = config.num_local_experts
        width = config.hidden_size
        inner_width = config.intermediate_size
        self._router = Linear(weights, {"router": num_experts}, width, bias=False, quantise=False)
        self._shared = Mlp(weights / "shared_expert", width, inner_width, config.hidden_act)
        self._experts = Experts(
            weights / "experts",
            num_experts,
            config.num_experts_per_tok,
            width,
            inner_width,
            config.hidden_act,
            weighs_inputs=True,
        )

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        return self._experts(x, self._router(x), self._shared(x, add_to))


def _load_mlp(weights: Weights, config: Any, layer_index: int) -> FeedForward:
    if layer_index in config.moe_layers:
        return _Moe(weights, config)
    return Mlp(weights, config.hidden_size, config.intermediate_size_mlp, config.hidden_act)


def _load_layers(weights: Weights, config: Any) -> Iterator[DecoderLayer]:
    rope = load_rope(config, head_dim(config), weights.ops.device)
    # Llama 4 normalises after RoPE and our layer before it. That is the same, as a rotation keeps
    # a vector's length.
    ones = weights.ops.place(torch.ones(head_dim(config)))
    qk_norm = HeadNorm(ones, ones, config.rms_norm_eps) if config.use_qk_norm else None

    def temperature(positions: Tensor) -> Tensor:
        steps: Tensor = ((positions + 1.0) / config.floor_scale).floor()
        return 1 + float(config.attn_scale) * steps.log1p()

    @cache  # Layers of one type share the object.
    def attention_type(has_rope: bool, layer_type: str) -> AttentionType:
        chunk_size = config.attention_chunk_size if layer_type == _CHUNKED else None
        if has_rope:
            return AttentionType(rope, chunk_size)
        no_rotation = Rope(rope.frequencies * 0, rope.axes)
        query_scale = temperature if config.attn_temperature_tuning else None
        return AttentionType(no_rotation, chunk_size, query_scale)

    for index in range(config.num_hidden_layers):
        layer_weights = weights / f"layers.{index}"
        has_rope = bool(config.no_rope_layers[index])  # Despite its name, 1 means RoPE.
        attention = Attention(
            layer_weights / "self_attn",
            config,
            attention_type(has_rope, config.layer_types[index]),
            qk_norm if has_rope else None,
            interleaved=True,
        )
        mlp = _load_mlp(layer_weights / "feed_forward", config, index)
        yield DecoderLayer(layer_weights, config, attention, mlp)


def _load_decoder(weights: Weights, config: Any) -> Decoder:
    text_config = config.get_text_config()
    check_layer_types(text_config, _CHUNKED)
    return Decoder(weights, config, _load_layers(weights, text_config))


class Llama4Options(msgspec.Struct, frozen=True):
    """Llama 4's `mm_processor_kwargs`. Its processor calls a tile a patch."""

    max_patches: Annotated[int, msgspec.Meta(ge=1, le=64)]


class Llama4ImageProcessor(SquareTileProcessor, ImageProcessor):
    """Pads an image to the grid of tiles that fits it best, and adds an overview."""

    unused_tensors = ("aspect_ratios",)  # The tokens already show the grid.
    option_names = Llama4Options.__struct_fields__
    pads = True

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._hf_processor = hf_processor
        self._hf_images = hf_processor.image_processor
        vision = config.vision_config
        num_patches = (vision.image_size // vision.patch_size) ** 2
        tokens_per_tile = num_patches // hf_processor.downsample_ratio
        super().__init__(self._hf_images, vision.image_size, tokens_per_tile)
        self.placeholder = hf_processor.image_token
        self.embedding_token = config.image_token_id

    def parse_options(
        self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool
    ) -> Llama4Options:
        values = {"max_patches": self._hf_images.max_patches, **mm_processor_kwargs}
        options: Llama4Options = checked(values, Llama4Options, "mm_processor_kwargs")
        return Llama4Options(max_patches=1) if low_detail else options

    def smaller(self, options: Llama4Options, cost: Cost) -> Llama4Options | None:
        if options.max_patches == 1:
            return None
        return Llama4Options(options.max_patches - 1)

    def cost(self, width: int, height: int, options: Llama4Options) -> Cost:
        canvases = find_supported_resolutions(options.max_patches, self._hf_images.size)
        canvas = get_best_fit(
            (height, width), torch.tensor(canvases), self._hf_images.resize_to_max_canvas
        )
        canvas_height, canvas_width = map(int, canvas)
        num_tiles = canvas_width * canvas_height // self.tile_size**2
        if num_tiles > 1:
            num_tiles += 1  # This is the overview.
        return self._cost_of_tiles(num_tiles, (canvas_width, canvas_height))

    def process(self, image: Image, options: Llama4Options) -> Processed:
        inputs = self._hf_images(
            [image], max_patches=options.max_patches, return_tensors="pt", **AS_BYTES
        )
        text = self._hf_processor.replace_image_token(inputs, 0)
        return Processed(text, {"pixel_values": inputs["pixel_values"]})


class Llama4Encoder(SquareTileEncoder):
    """Runs `transformers`' tower and projector."""

    def load(self, weights: Weights) -> None:
        config = self._config
        self._tower = load_module(weights / "vision_model", Llama4VisionModel, config.vision_config)
        self._projector = load_module(
            weights / "multi_modal_projector", Llama4MultiModalProjector, config
        )

    def encode(self, *inputs: Tensor) -> Tensor:
        hidden = self._tower(*inputs).last_hidden_state
        embeddings: Tensor = self._projector(hidden).flatten(0, 1)
        return embeddings


def _build(folder: Path, settings: Settings) -> Family:
    config = read_config(folder)
    hf_processor = read_hf_processor(folder, config)
    image = Llama4ImageProcessor(config, hf_processor)
    return Family(
        config=config,
        hf_processor=hf_processor,
        image=image,
        encoder=Llama4Encoder(config, image),
        load_decoder=_load_decoder,
    )


LLAMA4 = FamilySpec(build=_build)
