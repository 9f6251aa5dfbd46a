"""The text decoder: Llama- and Qwen-style blocks over a flat batch of tokens and paged KV."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._blocks import BLOCK
from engine._errors import StartupError
from engine.models.checkpoint import Weights
from engine.models.rope import Rope
from engine.ops import Batch, HeadNorm, LayerCache, Ops, Weight


class Layer(msgspec.Struct, frozen=True):
    attention_norm: Tensor
    qkv: Weight
    head_norm: HeadNorm | None
    output: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


class Decoder:
    """Biases and per-head norms are used where the checkpoint has them."""

    def __init__(self, config: Any, weights: Weights, ops: Ops, prefix: str, tied: bool) -> None:
        if config.hidden_act != "silu":
            raise StartupError(f"model: the activation {config.hidden_act!r} is not supported")
        if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
            raise StartupError("model: sliding-window attention is not supported")
        self._ops = ops
        self._config = config
        self._eps: float = config.rms_norm_eps
        self._head_dim: int = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.rope = Rope(config, self._head_dim)
        table = (config.vocab_size, config.hidden_size)
        self._embedding = ops.pack(weights.take(f"{prefix}embed_tokens.weight", *table))
        if tied and "lm_head.weight" not in weights:
            self._head = self._embedding
        else:
            self._head = ops.pack(weights.take("lm_head.weight", *table))
        self._norm = weights.take_float(f"{prefix}norm.weight", config.hidden_size)
        self._layers = [
            self._load_layer(weights, f"{prefix}layers.{index}.")
            for index in range(config.num_hidden_layers)
        ]

    def _load_layer(self, weights: Weights, prefix: str) -> Layer:
        config, dim = self._config, self._head_dim
        width, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim

        def fused(module: str, inputs: int, **outputs: int) -> Weight:
            names = {f"{prefix}{module}.{name}_proj.": size for name, size in outputs.items()}
            matrices = [weights.take(f"{n}weight", size, inputs) for n, size in names.items()]
            bias = None
            if any(f"{name}bias" in weights for name in names):
                bias = torch.cat([weights.take(f"{n}bias", size) for n, size in names.items()])
            return self._ops.pack(torch.cat(matrices) if len(names) > 1 else matrices[0], bias)

        def norm(name: str, size: int) -> Tensor:
            return weights.take_float(f"{prefix}{name}.weight", size)

        head_norm = None
        if config.model_type.startswith("qwen3"):
            query, key = norm("self_attn.q_norm", dim), norm("self_attn.k_norm", dim)
            head_norm = HeadNorm(query, key, self._eps)
        return Layer(
            norm("input_layernorm", width),
            fused("self_attn", width, q=queries, k=keys, v=keys),
            head_norm,
            fused("self_attn", queries, o=width),
            norm("post_attention_layernorm", width),
            fused("mlp", width, gate=inner, up=inner),
            fused("mlp", inner, down=width),
        )

    @property
    def block_bytes(self) -> int:
        kv_heads: int = self._config.num_key_value_heads
        return len(self._layers) * 2 * kv_heads * self._head_dim * BLOCK * 4

    def allocate_cache(self, blocks: int) -> list[LayerCache]:
        """Uninitialised, so a page costs memory only once a block on it has been used."""
        shape = (len(self._layers), 2, blocks, self._config.num_key_value_heads)
        memory = torch.empty(*shape, BLOCK * self._head_dim, dtype=torch.float32)
        return [
            LayerCache(keys.unflatten(-1, (-1, BLOCK)), values.unflatten(-1, (BLOCK, -1)))
            for keys, values in memory
        ]

    def embed(self, ids: Tensor) -> Tensor:
        return self._ops.embed(ids, self._embedding)

    def forward(self, x: Tensor, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Hidden states from embeddings, which are overwritten."""
        ops, eps = self._ops, self._eps
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            x = ops.linear(ops.attention(qkv, cache, batch, layer.head_norm), layer.output, x)
            gate_up = ops.linear(ops.rms_norm(x, layer.mlp_norm, eps), layer.gate_up)
            x = ops.linear(ops.swiglu(gate_up), layer.down, x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(self._ops.rms_norm(hidden, self._norm, self._eps), self._head)
