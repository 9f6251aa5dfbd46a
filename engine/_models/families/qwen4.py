"""Qwen4, which adds an indexer, several residual streams and n-gram embeddings to Qwen3.5."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, Layer
from engine._models.families.family import text_only_spec
from engine._models.families.qwen3_5 import LINEAR, load_attention_type, load_head_norm
from engine._models.families.qwen_experts import load_mlp
from engine._models.families.qwen_vl import qwen_vl_spec
from engine._models.layers.attention import head_dim
from engine._models.layers.indexed_attention import IndexedAttention, IndexedAttentionType
from engine._models.layers.ngram_embedding import NgramEmbedding
from engine._models.layers.recurrent import Recurrent, SigmoidGatedRecurrent
from engine._models.layers.residual_streams import GatedResidual, StreamReader
from engine._models.step import Step
from engine._ops.operands import Batch, Cache


class _Qwen4Layer:
    """A layer in which a mixer and then an MLP each read all the streams, and add to them."""

    def __init__(
        self, weights: Weights, config: Any, index: int, mixer: IndexedAttention | Recurrent
    ) -> None:
        self.mixer = mixer
        self._mlp = load_mlp(weights / "mlp", config, index)
        self._mixer_residual = GatedResidual(weights / "attn_hyper_connection", config)
        self._mlp_residual = GatedResidual(weights / "mlp_hyper_connection", config)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, *layer_input: Tensor) -> Tensor:
        mixer_input, gates = self._mixer_residual.read(x)
        self._mixer_residual.write(x, self.mixer(mixer_input, batch, cache), gates)
        mlp_input, gates = self._mlp_residual.read(x)
        self._mlp_residual.write(x, self._mlp(mlp_input), gates)
        return x


def _load_attention(
    weights: Weights, config: Any, attention_type: IndexedAttentionType
) -> IndexedAttention:
    if not config.indexer_budget:
        raise StartupError("model: the config has indexed attention, but no indexer_budget")
    eps = config.rms_norm_eps
    norm = load_head_norm(weights, "norm", head_dim(config), eps)
    index_norm = load_head_norm(weights / "indexer", "layernorm", config.indexer_head_dim, eps)
    return IndexedAttention(weights, config, attention_type, norm, index_norm)


def _load_layers(weights: Weights, config: Any) -> Iterator[Layer]:
    """Load the layers. An n-gram embedding is one more, before the layer that the config names."""
    attention_type = IndexedAttentionType(load_attention_type(weights, config).rope)
    recurrent_class = SigmoidGatedRecurrent if config.output_gate_type == "sigmoid" else Recurrent
    for index in range(config.num_hidden_layers):
        layer_weights = weights / f"layers.{index}"
        mixer: IndexedAttention | Recurrent
        if config.layer_types[index] == LINEAR:
            mixer = recurrent_class(layer_weights / "linear_attn", config)
            if index + 1 in getattr(config, "ple_layer_ids", ()):
                yield NgramEmbedding(layer_weights / "ple", config, mixer.cache_spec.values)
        else:
            mixer = _load_attention(layer_weights / "self_attn", config, attention_type)
        yield _Qwen4Layer(layer_weights, config, index, mixer)


class _Qwen4Decoder(Decoder):
    """A decoder whose streams all start as the embedding, and are mixed in place of a last norm."""

    replayable = False
    takes_fp8_cache = False

    def __init__(self, weights: Weights, config: Any) -> None:
        text_config = config.get_text_config()
        if text_config.hidden_act != "silu":
            raise StartupError(f"model: the activation {text_config.hidden_act!r} is not supported")
        self._num_streams = text_config.hc_count
        weights.skip("mtp")
        super().__init__(weights, config, _load_layers(weights, text_config))

    def _load_norm(
        self, weights: Weights, text_config: Any, around_zero: bool
    ) -> Callable[[Tensor], Tensor]:
        return StreamReader(weights / "hyper_connection_mixer", text_config)

    def layer_inputs(self, step: Step[Tensor], x: Tensor) -> list[Tensor]:
        return [step.token_ids] * len(self._cache_specs)

    def hidden_states(
        self,
        step: Step[Tensor],
        x: Tensor,
        deep: list[Tensor],
        caches: list[Cache],
        every_row: bool,
    ) -> Tensor:
        streams = x.repeat(1, self._num_streams)
        return super().hidden_states(step, streams, deep, caches, every_row)


QWEN4 = qwen_vl_spec(_Qwen4Decoder)
QWEN4_TEXT = text_only_spec(_Qwen4Decoder)
