"""The text decoder: Llama- and Qwen-style blocks over a flat batch of tokens and paged KV."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.rope import Rope
from engine._ops.reference import Batch, HeadNorm, LayerCache, Ops, Weight
from engine._scheduler.block_pool import BLOCK

Mlp = Callable[[Tensor, Tensor | None], Tensor]  # from its input, and what to add its output to


class Layer(msgspec.Struct, frozen=True):
    attention_norm: Tensor
    qkv: Weight
    head_norm: HeadNorm | None
    output: Weight
    mlp_norm: Tensor
    mlp: Mlp


class Decoder:
    """Biases are used where the checkpoint has them."""

    model_types: ClassVar[tuple[str, ...]] = (
        *("llama", "qwen2", "qwen3"),
        *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
    )
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    static: ClassVar[bool] = True  # its layers use only ops, and the same for each size of batch

    def __init__(self, config: Any, weights: Weights, ops: Ops, tied: bool, int8: bool) -> None:
        if config.model_type not in self.model_types:
            raise StartupError(f"model: its text model, {config.model_type!r}, is not supported")
        if config.hidden_act != "silu":
            raise StartupError(f"model: the activation {config.hidden_act!r} is not supported")
        if set(getattr(config, "layer_types", None) or ()) - set(self.layer_types):
            raise StartupError("model: sliding-window attention is not supported")
        self._ops, self._config, self._weights = ops, config, weights
        self._pack = partial(ops.pack, int8=int8)
        self._eps: float = config.rms_norm_eps
        self._head_dim: int = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self._rope = Rope(config, self._head_dim, ops.device)
        table = (config.vocab_size, config.hidden_size)
        embedding = weights.take("embed_tokens.weight", *table)
        self._embedding = ops.pack(embedding)  # a step reads only a few rows of it
        if "lm_head.weight" in weights or not tied:
            self._head = self._pack(weights.take("lm_head.weight", *table))
        else:
            self._head = self._pack(embedding) if int8 else self._embedding
        self._norm = self._vector("norm", config.hidden_size)
        self._layers = [self._load_layer(index) for index in range(config.num_hidden_layers)]

    def _vector(self, name: str, size: int) -> Tensor:
        return self._ops.place(self._weights.take(f"{name}.weight", size))

    def _take(self, name: str, *shape: int) -> Tensor:
        return self._weights.take(name, *shape)

    def _fused(self, module: str, inputs: int, **outputs: int) -> Weight:
        names = {f"{module}.{name}_proj.": size for name, size in outputs.items()}
        matrices = [self._take(f"{name}weight", size, inputs) for name, size in names.items()]
        bias = None
        if any(f"{name}bias" in self._weights for name in names):
            bias = torch.cat([self._take(f"{name}bias", size) for name, size in names.items()])
        return self._pack(torch.cat(matrices) if len(names) > 1 else matrices[0], bias)

    def _load_layer(self, index: int) -> Layer:
        config, dim, prefix = self._config, self._head_dim, f"layers.{index}"
        width = config.hidden_size
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        return Layer(
            self._vector(f"{prefix}.input_layernorm", width),
            self._fused(f"{prefix}.self_attn", width, q=queries, k=keys, v=keys),
            self._load_head_norm(index),
            self._fused(f"{prefix}.self_attn", queries, o=width),
            self._vector(f"{prefix}.post_attention_layernorm", width),
            self._load_mlp(index),
        )

    def _load_head_norm(self, index: int) -> HeadNorm | None:
        if not self._config.model_type.startswith("qwen3"):
            return None
        query, key = (
            self._vector(f"layers.{index}.self_attn.{side}_norm", self._head_dim) for side in "qk"
        )
        return HeadNorm(query, key, self._eps)

    def _load_mlp(self, index: int) -> Mlp:
        return self._load_dense(f"layers.{index}.mlp", self._config.intermediate_size)

    def _load_dense(self, module: str, inner: int) -> Mlp:
        width = self._config.hidden_size
        gate_up = self._fused(module, width, gate=inner, up=inner)
        return partial(swiglu_mlp, self._ops, gate_up, self._fused(module, inner, down=width))

    @property
    def block_bytes(self) -> int:
        kv_heads: int = self._config.num_key_value_heads
        return len(self._layers) * 2 * kv_heads * self._head_dim * BLOCK * self._ops.dtype.itemsize

    def allocate_cache(self, blocks: int) -> list[LayerCache]:
        shape = (blocks, self._config.num_key_value_heads, self._head_dim)
        return self._ops.allocate_cache(len(self._layers), *shape)

    def forward(
        self,
        rows: Tensor,
        tables: Tensor,
        caches: list[LayerCache],
        media: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        """The last hidden states of a flat batch.

        `rows` is int32 [6, tokens]: ids, positions, sequences, and rope's three positions. Each
        of `media` is places in the batch and their embeddings. Columns past the model's width
        are added after the first layers, a width for each (deepstack).
        """
        x = self._ops.embed(rows[0], self._embedding)
        for places, embeddings in media:
            x[places] = embeddings[:, : x.shape[1]]
        batch = Batch(rows[1], rows[2], tables, *self._rope(rows[3:]))
        if self.static and not media:
            return self._ops.run(self._run_layers, x, batch, caches)
        return self._run_layers(x, batch, caches, media)

    def _run_layers(
        self,
        x: Tensor,
        batch: Batch,
        caches: list[LayerCache],
        media: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> Tensor:
        ops, eps, width, attend = self._ops, self._eps, x.shape[1], self._attention(batch)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            x = ops.linear(attend(index, qkv, cache, layer.head_norm), layer.output, x)
            x = layer.mlp(ops.rms_norm(x, layer.mlp_norm, eps), x)
            for places, embeddings in media:
                if (start := (index + 1) * width) < embeddings.shape[1]:
                    x.index_add_(0, places, embeddings[:, start : start + width])
        return x

    def _attention(
        self, batch: Batch
    ) -> Callable[[int, Tensor, LayerCache, HeadNorm | None], Tensor]:
        """How each layer attends over this batch."""
        return lambda index, qkv, cache, norm: self._ops.attention(qkv, cache, batch, norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(self._ops.rms_norm(hidden, self._norm, self._eps), self._head)


def swiglu_mlp(ops: Ops, gate_up: Weight, down: Weight, x: Tensor, add_to: Tensor | None) -> Tensor:
    return ops.linear(ops.swiglu(ops.linear(x, gate_up)), down, add_to)
