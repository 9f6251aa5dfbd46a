"""Llama 4: a grid of tiles and an overview; experts; chunked layers and layers without rope."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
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

from engine._api.checked import checked
from engine._api.errors import StartupError
from engine._api.settings import Modality
from engine._models.decoder import Decoder, Mlp, swiglu_mlp
from engine._models.families.family import (
    Cost,
    Family,
    Piece,
    Processed,
    Tensors,
    expect_only,
    square_tiles,
)
from engine._models.towers.builder import TowerBuilder, stacked
from engine._ops.reference import Batch, HeadNorm, LayerCache
from engine._scheduler.block_pool import BLOCK


class Llama4Decoder(Decoder):
    model_types = ("llama4_text",)
    layer_types = ("full_attention", "chunked_attention")
    static = False

    def _take(self, name: str, *shape: int) -> Tensor:
        """Its rope turns neighbours, ours the two halves of a head: reorder queries and keys."""
        weight = self._weights.take(name, *shape)
        if ".q_proj." in name or ".k_proj." in name:
            return (
                weight.view(-1, self._head_dim // 2, 2, *shape[1:]).transpose(1, 2).reshape(shape)
            )
        return weight

    def _load_head_norm(self, index: int) -> HeadNorm | None:
        # It comes after rope here, which is the same, as turning a vector keeps its length.
        ones = self._ops.place(torch.ones(self._head_dim))
        normed = self._config.use_qk_norm and self._config.no_rope_layers[index]
        return HeadNorm(ones, ones, self._eps) if normed else None

    def _load_mlp(self, index: int) -> Mlp:
        config, ops, module = self._config, self._ops, f"layers.{index}.feed_forward"
        if (config.attention_chunk_size or 0) % BLOCK:
            raise StartupError(f"model: attention_chunk_size must be a multiple of {BLOCK}")
        if index not in config.moe_layers:
            return self._load_dense(module, config.intermediate_size_mlp)
        count, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        router = ops.pack(self._take(f"{module}.router.weight", count, width))
        shared = self._load_dense(f"{module}.shared_expert", inner)
        experts = [
            partial(swiglu_mlp, ops, self._pack(gate_up.T), self._pack(down.T))
            for gate_up, down in zip(
                self._take(f"{module}.experts.gate_up_proj", count, width, 2 * inner),
                self._take(f"{module}.experts.down_proj", count, inner, width),
                strict=True,
            )
        ]
        each = config.num_experts_per_tok

        def route(x: Tensor, add_to: Tensor | None) -> Tensor:
            scores, chosen = ops.linear(x, router).topk(each)
            order = chosen.flatten().argsort()
            tokens = order // each
            inputs = x[tokens] * scores.flatten()[order, None].sigmoid()
            sizes = torch.bincount(chosen.flatten(), minlength=count).tolist()
            shares = zip(experts, inputs.split(sizes), strict=True)
            outputs = [expert(share, None) for expert, share in shares if len(share)]
            return shared(x, add_to).index_add_(0, tokens, torch.cat(outputs))

        return route

    def _attention(
        self, batch: Batch
    ) -> Callable[[int, Tensor, LayerCache, HeadNorm | None], Tensor]:
        config = self._config
        chunk = config.attention_chunk_size
        chunked = _in_chunks(batch, chunk) if chunk else batch
        unturned = {"cos": torch.ones_like(batch.cos), "sin": torch.zeros_like(batch.sin)}
        steps = ((batch.positions[:, None] + 1.0) / config.floor_scale).floor()
        temperature = 1 + config.attn_scale * steps.log1p()

        def attend(index: int, qkv: Tensor, cache: LayerCache, norm: HeadNorm | None) -> Tensor:
            seen = chunked if config.layer_types[index] == "chunked_attention" else batch
            if not config.no_rope_layers[index]:  # despite its name, 1 means rope
                seen = msgspec.structs.replace(seen, **unturned)
                if config.attn_temperature_tuning:
                    qkv[:, : config.num_attention_heads * self._head_dim] *= temperature
            return self._ops.attention(qkv, cache, seen, norm)

        return attend


def _in_chunks(batch: Batch, chunk: int) -> Batch:
    """The batch with each chunk as a sequence of its own, so that the kernels need no mask."""
    pairs = torch.stack([batch.sequences, batch.positions // chunk])
    (owners, numbers), sequences = pairs.unique_consecutive(dim=1, return_inverse=True)
    width, blocks = batch.tables.shape[1], chunk // BLOCK
    columns = numbers[:, None] * blocks + torch.arange(min(blocks, width), device=pairs.device)
    tables = batch.tables[owners].gather(1, columns.clamp(max=width - 1))
    return Batch(batch.positions % chunk, sequences.int(), tables, batch.cos, batch.sin)


class Options(msgspec.Struct, frozen=True):
    max_patches: Annotated[int, msgspec.Meta(ge=1, le=64)]


class Llama4(Family):
    decoder_type = Llama4Decoder
    option_names = Options.__struct_fields__

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self._images = self.processor.image_processor
        self._edge: int = config.vision_config.image_size
        patches = (self._edge // config.vision_config.patch_size) ** 2
        self._tile_tokens: int = patches // self.processor.downsample_ratio
        self.placeholders["image"] = self.processor.image_token
        self.embedding_tokens["image"] = config.image_token_id

    def load_towers(self, towers: TowerBuilder) -> None:
        config = self.config
        self._tower = towers.build(lambda: Llama4VisionModel(config.vision_config), "vision_model.")
        self._projector = towers.build(
            lambda: Llama4MultiModalProjector(config), "multi_modal_projector."
        )

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Options:
        given = {"max_patches": self._images.max_patches, **given}
        options: Options = checked(given, Options, "mm_processor_kwargs")
        return Options(1) if low_detail else options

    def image_cost(self, width: int, height: int, options: Options) -> Cost:
        canvases = torch.tensor(find_supported_resolutions(options.max_patches, self._images.size))
        height, width = get_best_fit((height, width), canvases, self._images.resize_to_max_canvas)
        tiles = width * height // self._edge**2
        tiles += tiles > 1  # the overview
        return Cost(tiles * self._tile_tokens, tiles * 3 * self._edge**2 * 4, (width, height))

    def process_image(self, image: Image, options: Options) -> Processed:
        inputs = self._images([image], max_patches=options.max_patches, return_tensors="pt")
        pixels = inputs["pixel_values"].float()
        return Processed(self.processor.replace_image_token(inputs, 0), {"pixel_values": pixels})

    def split(self, modality: Modality, tensors: Tensors) -> list[Piece]:
        expect_only(tensors, "pixel_values", "aspect_ratios")  # the tokens already show the grid
        return square_tiles(tensors, self._edge, self._tile_tokens)

    def encode(self, pieces: Sequence[Tensors]) -> Tensor:
        hidden = self._tower(stacked(pieces, "pixel_values")).last_hidden_state
        embeddings: Tensor = self._projector(hidden).flatten(0, 1)
        return embeddings
