"""Runs `transformers`' own text model on a flat batch of tokens, and over our paged KV cache.

The model is switched to an attention function of ours, which does the caching. The scheduler
thread runs it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import AttentionInterface

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder, Scales
from engine._models.families.llama import FULL, SLIDING, unsupported_layer_types
from engine._models.general.modules import Modules
from engine._models.general.refusal import refusal
from engine._models.general.survey import Findings
from engine._models.layers.attention import AttentionType
from engine._models.layers.linear import Linear
from engine._models.layers.rope import Rope
from engine._models.step import Step
from engine._ops.operands import Cache
from engine._ops.paging import KVSpec, lay_out

_Attend = Callable[..., Tensor]
_IMPLEMENTATION = "foveal_paged"  # No mask function has this name, so `transformers` makes no mask.
_CURRENT_ATTEND: ContextVar[_Attend | None] = ContextVar(_IMPLEMENTATION)
_TRIAL_TOKENS = 7
_TRIAL_CHUNK = 4


def _paged_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    attend = _CURRENT_ATTEND.get()
    assert attend is not None
    return attend(*args, **kwargs), None


AttentionInterface.register(_IMPLEMENTATION, _paged_attention)


def check_layers(config: Any) -> None:
    """Refuse a text model with layers that are neither full nor sliding-window attention."""
    unsupported = unsupported_layer_types(config, SLIDING)
    if unsupported:
        raise refusal(f"its text model has layers of the type {min(unsupported)}")


def _linear_forward(linear: Linear, bias: Tensor | None, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    output = linear(rows).view(*x.shape[:-1], -1)
    return output if bias is None else output.add_(bias)


def _by_token(heads: Tensor, head_dim: int) -> Tensor:
    """Turn [1, heads, tokens, width] into [tokens, heads, head_dim], padded with zeros."""
    heads = heads[0].transpose(0, 1)
    if heads.shape[2] == head_dim:
        return heads
    return functional.pad(heads, (0, head_dim - heads.shape[2]))


class TextModel(Decoder):
    """A decoder that counts each call of the attention interface as a layer.

    The model's own code may wait for the device, so a graph cannot hold its steps.
    """

    replayable = False
    takes_tensor_parallelism = False

    def __init__(self, modules: Modules, weights: Weights, findings: Findings) -> None:
        self._text = modules.text
        self._findings = findings
        self._ops = weights.ops
        self._config = modules.model.config.get_text_config()
        check_layers(self._config)
        if "longrope" in str(getattr(self._config, "rope_parameters", "")):
            raise refusal("its text model's rope changes with the length")
        if weights.ops.ranks.size > 1 or weights.adapters:
            setting = "tensor_parallel_size"
            if weights.adapters:
                has_modules = bool(weights.adapters.settings.lora_modules)
                setting = "lora_modules" if has_modules else "allow_runtime_lora"
            raise StartupError(f"{setting}: it needs a text model that runs on Foveal's own layers")

        device = self._ops.device
        self._token_labels = {
            name: table.to(device) for name, table in findings.token_labels.items()
        }
        self._image_tokens = findings.image_tokens.to(device)
        self._embed = modules.model.get_input_embeddings()
        self._load_weights(modules, weights)
        self._head = modules.head
        self._norm = nn.Identity()  # The text model applies its last norm itself.
        self.scales = Scales()
        self.vocabulary = modules.head.out_features
        self.width = modules.head.in_features
        self._attention_types: list[AttentionType] = []
        self._cache_specs = []
        self._try_out()

    def _load_weights(self, modules: Modules, weights: Weights) -> None:
        """Fill the text model and its head, and put their linear layers on our ops."""
        for name, module in modules.fill(weights, text=True).items():
            is_head = module is modules.head
            source = weights.for_head() if is_head else weights
            if is_head and modules.has_tied_head:
                linear = Linear.of(weights.ops, modules.embedding_table, None, int8=source.int8)
            else:
                linear = Linear(source, {name: module.out_features}, module.in_features, bias=False)
            forward = partial(_linear_forward, linear, module.bias)
            module.forward = forward  # type: ignore[method-assign]

    def _try_out(self) -> None:
        """Learn what each layer caches, and check that nothing else passes between tokens.

        A short prompt is run whole with the model's eager attention, and then in chunks over our
        cache. The two must agree.
        """
        positions = torch.arange(_TRIAL_TOKENS, dtype=torch.int32, device=self._ops.device)
        ids = positions * 13 + 40
        ids[1:3] = self._findings.image_token  # The model might treat these apart, by their labels.
        x = self.embed(ids)
        arguments = self._arguments(ids, positions, positions.repeat(3, 1), deepstack=[])
        self._text.set_attn_implementation("eager")
        expected = self._run_text_model(x, arguments, attend=None).float()

        self._text.set_attn_implementation(_IMPLEMENTATION)
        self._record_layers(x, arguments)
        error = (self._run_in_chunks(ids, positions) - expected).norm() / expected.norm()
        tolerance = 1e-3 if self._ops.kernels.matmul_dtype is torch.float32 else 0.1
        if not error < tolerance:  # NaN fails too.
            raise refusal("its text model passes more between tokens than plain attention does")

    def _record_layers(self, x: Tensor, arguments: dict[str, Any]) -> None:
        """Run the model without attention, and note the type and the KV shape of each call."""
        # The model rotates its queries and keys itself, so our attention must not.
        zero = torch.zeros(1, device=self._ops.device)
        no_rotation = Rope(zero, zero.long())

        @cache  # Layers of one type share the object.
        def attention_type(window: int, soft_cap: float) -> AttentionType:
            layer_type = SLIDING if window else FULL
            bidirectional = layer_type in self._findings.bidirectional_layers
            return AttentionType(
                no_rotation, window=window, bidirectional=bidirectional, cap=soft_cap
            )

        def record(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
        ) -> Tensor:
            if options.get("s_aux") is not None:
                raise refusal("its text model's attention has sinks")
            window = self._window_of(module, options)
            self._attention_types.append(attention_type(window, options.get("softcap") or 0))
            head_dim = max(key.shape[3], value.shape[3])
            self._cache_specs.append(KVSpec(key.shape[1], head_dim, window))
            return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

        self._run_text_model(x, arguments, record)
        if not self._attention_types:
            raise refusal("its text model does not use the attention interface")
        self.layout = lay_out(self._cache_specs, self._ops.cache_dtype.itemsize)

    def _window_of(self, module: Any, attention_options: dict[str, Any]) -> int:
        """Return the sliding window of an attention module, or 0 if it has none."""
        if "sliding_window" in attention_options:
            return attention_options["sliding_window"] or 0
        window: int | None = getattr(self._config, "sliding_window", None)
        if not window:
            return 0
        layer_types = getattr(self._config, "layer_types", None)
        if not layer_types:
            raise refusal("its text model does not say which layers have its window")
        return window if layer_types[module.layer_idx] == SLIDING else 0

    def _run_in_chunks(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Return the hidden states of a prompt that fits one block, from a chunked prefill."""
        num_blocks = 1 + self.layout.window_blocks
        blocks = torch.arange(num_blocks, dtype=ids.dtype, device=ids.device)[None]
        # This cache is never in FP8, whose rounding would hide what the trial looks for.
        dtype = self._ops.kernels.matmul_dtype
        caches = self._ops.allocate_cache(self._cache_specs, num_blocks, dtype)
        hidden_states = []
        for chunk in positions.split(_TRIAL_CHUNK):
            zeros = torch.zeros_like(chunk)
            step = Step(
                token_ids=ids[chunk],
                positions=chunk,
                rope_positions=chunk.repeat(3, 1),
                uses_long_rope=zeros,
                sequences=zeros,
                last_visible=chunk,
                prompt_lengths=zeros + len(ids),
                block_tables=blocks[:, :1],
                window_starts=positions[:1],
                window_tables=blocks[:, 1:],
                state_tables=blocks[:, :0],
                output_rows=chunk[:0],
                media_rows=zeros - 1,
                adapters=zeros,
            )
            hidden_states.append(self.forward(step, caches))
        return torch.cat(hidden_states)

    def embed(self, ids: Tensor) -> Tensor:
        rows: Tensor = self._embed(ids.clamp(max=self._embed.num_embeddings - 1))
        return rows

    def hidden_states(
        self,
        step: Step[Tensor],
        x: Tensor,
        deep: list[Tensor],
        caches: list[Cache],
        every_row: bool,
    ) -> Tensor:
        distinct_types = set(self._attention_types)
        batches = {attention_type: attention_type.batch(step) for attention_type in distinct_types}
        layers: Any = zip(self._attention_types, caches, strict=True)

        def attend(
            module: Any,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            *_: Any,
            scaling: float | None = None,
            **__: Any,
        ) -> Tensor:
            attention_type, layer_cache = next(layers)
            head_dim = layer_cache.values.shape[-1]  # Keys and values are padded to one width.
            # Our op divides the scores by the root of that width, in place of the model's scaling.
            factor = (scaling or query.shape[3] ** -0.5) * head_dim**0.5
            if abs(factor - 1) >= 1e-9:
                query = query * factor
            heads = [_by_token(tensor, head_dim) for tensor in (query, key, value)]
            qkv = torch.cat(heads, dim=1).flatten(1).contiguous()
            output = self._ops.kernels.attention(qkv, layer_cache, batches[attention_type])
            return output.view(1, len(qkv), -1, head_dim)[..., : value.shape[3]]

        arguments = self._arguments(step.token_ids, step.positions, step.rope_positions, deep)
        return self._run_text_model(x, arguments, attend)

    def _arguments(
        self, ids: Tensor, positions: Tensor, rope_positions: Tensor, deepstack: list[Tensor]
    ) -> dict[str, Any]:
        """Return what the whole model would give its text model, beside the embeddings."""
        findings = self._findings
        arguments: dict[str, Any] = {
            name: table[ids][None] for name, table in self._token_labels.items()
        }
        if deepstack:
            is_image = torch.isin(ids, self._image_tokens)
            image_rows = [embeddings[is_image] for embeddings in deepstack]
            if isinstance(findings.deepstack_keys, range):
                arguments[findings.deepstack_argument] = image_rows
            else:
                by_key = dict(zip(findings.deepstack_keys, image_rows, strict=True))
                arguments[findings.deepstack_argument] = by_key
        all_axes = torch.cat([positions[None], rope_positions])
        position_ids = all_axes[-findings.position_axes :].long()
        if findings.position_axes > 1:
            position_ids = position_ids[:, None]
        arguments["position_ids"] = position_ids
        return arguments

    def _run_text_model(
        self, x: Tensor, arguments: dict[str, Any], attend: _Attend | None
    ) -> Tensor:
        """Return the last hidden states. `attend` is None only while attention is eager."""
        # This is the class's `forward`, as `TracedForward` has replaced the instance's.
        forward = type(self._text).forward
        reset_token = _CURRENT_ATTEND.set(attend)
        try:
            output = forward(self._text, inputs_embeds=x[None], use_cache=False, **arguments)
        finally:
            _CURRENT_ATTEND.reset(reset_token)
        hidden_states: Tensor = output[0][0]
        return hidden_states
