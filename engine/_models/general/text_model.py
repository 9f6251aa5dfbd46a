"""`transformers`' own text model, on a flat batch of tokens and over our paged cache."""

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
from engine._models.families.llama import FULL, SLIDING
from engine._models.general.modules import Modules
from engine._models.general.refusal import refusal
from engine._models.general.survey import Findings
from engine._models.layers.attention import AttentionType
from engine._models.layers.linear import Linear
from engine._models.layers.rope import Rope
from engine._models.step import Step
from engine._ops.operands import Cache
from engine._ops.paging import KVSpec, lay_out

_NAME = "foveal_paged"  # it has no function for masks, so none is made
_ATTEND: ContextVar[Callable[..., Tensor]] = ContextVar(_NAME)
_TRIAL_TOKENS = 7

AttentionInterface.register(_NAME, lambda *given, **more: (_ATTEND.get()(*given, **more), None))


def check_layers(config: Any) -> None:
    if other := set(getattr(config, "layer_types", None) or ()) - {FULL, SLIDING}:
        raise refusal(f"its text model has layers of the type {min(other)}")


def _product(linear: Linear, bias: Tensor | None, x: Tensor) -> Tensor:
    y = linear(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


class TextModel(Decoder):
    """A call of the attention interface is a layer to it. Its own code may wait for the device."""

    replayable = False

    def __init__(self, modules: Modules, weights: Weights, findings: Findings) -> None:
        self._text, self._findings, self._ops = modules.text, findings, weights.ops
        self._config = config = modules.model.config.get_text_config()
        check_layers(config)
        if "longrope" in str(getattr(config, "rope_parameters", "")):
            raise refusal("its text model's rope changes with the length")
        self._labels = {name: t.to(self._ops.device) for name, t in findings.labels.items()}
        self._places = findings.places.to(self._ops.device)
        if weights.ops.ranks.size > 1 or weights.adapters:
            name = "lora_modules" if weights.adapters else "tensor_parallel_size"
            raise StartupError(f"{name}: it needs a text model that runs on Foveal's own layers")
        self._embed = modules.model.get_input_embeddings()
        for name, module in modules.fill(weights, text=True).items():
            if module is modules.head and modules.tied:
                linear = Linear.of(weights.ops, modules.table, None)
            else:
                shape = ({name: module.out_features}, module.in_features)
                quantise = weights.int8 or module is not modules.head
                linear = Linear(weights, *shape, bias=False, quantise=quantise)
            module.forward = partial(_product, linear, module.bias)  # type: ignore[method-assign]
        self._head, self._norm, self.scales = modules.head, nn.Identity(), Scales()
        self.vocabulary, self.width = modules.head.out_features, modules.head.in_features
        self._try_out()

    def _try_out(self) -> None:
        """Learns what each layer caches, and checks that nothing else passes between tokens."""
        ids = torch.arange(_TRIAL_TOKENS, dtype=torch.int32, device=self._ops.device) * 13 + 40
        ids[1:3] = self._findings.token  # it might treat them apart, by their labels
        places = torch.arange(_TRIAL_TOKENS, dtype=torch.int32, device=ids.device)
        self._text.set_attn_implementation("eager")
        given = (self.embed(ids), self._arguments(ids, places, places.repeat(3, 1), []))
        expected = self._states(*given).float()

        self._text.set_attn_implementation(_NAME)
        self._types: list[AttentionType] = []
        self._cache_specs = []
        kind = cache(partial(AttentionType, Rope(places[:1] * 0.0, places[:1].long()), None, None))
        self._states(*given, partial(self._learn, kind))
        if not self._types:
            raise refusal("its text model does not use the attention interface")
        self.layout = lay_out(self._cache_specs, self._ops.cache_dtype.itemsize)

        blocks = torch.arange(1 + self.layout.window_blocks, dtype=ids.dtype, device=ids.device)[
            None
        ]
        # Never in FP8, whose rounding would hide what this looks for.
        caches = self._ops.allocate_cache(self._cache_specs, blocks.numel(), self._ops.dtype)
        pieces = []
        for rows in places.split(4):
            zeros = rows * 0
            step = Step(
                token_ids=ids[rows],
                positions=rows,
                rope_positions=rows.repeat(3, 1),
                uses_long_rope=zeros,
                sequences=zeros,
                last_visible=rows,
                block_tables=blocks[:, :1],
                window_starts=places[:1],
                window_tables=blocks[:, 1:],
                state_tables=blocks[:, :0],
                output_rows=rows[:0],
                media_rows=zeros - 1,
                adapters=zeros,
            )
            pieces.append(self.forward(step, caches))
        error = (torch.cat(pieces) - expected).norm() / expected.norm()
        if not error < (1e-3 if self._ops.dtype is torch.float32 else 0.1):
            raise refusal("its text model passes more between tokens than plain attention does")

    def _learn(
        self,
        kind: Callable[..., AttentionType],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *_: Any,
        **options: Any,
    ) -> Tensor:
        if options.get("s_aux") is not None:
            raise refusal("its text model's attention has sinks")
        window, types = options.get("sliding_window"), getattr(self._config, "layer_types", None)
        if "sliding_window" not in options and getattr(self._config, "sliding_window", None):
            if not types:
                raise refusal("its text model does not say which layers have its window")
            window = self._config.sliding_window if types[module.layer_idx] == SLIDING else 0
        bidirectional = (SLIDING if window else FULL) in self._findings.bidirectional
        self._types.append(kind(window or 0, bidirectional, options.get("softcap") or 0))
        self._cache_specs.append(
            KVSpec(key.shape[1], max(key.shape[3], value.shape[3]), window or 0)
        )
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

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
        batches = {kind: kind.batch(step) for kind in set(self._types)}
        layers: Any = zip(self._types, caches, strict=True)

        def attend(module: Any, *given: Any, scaling: float | None = None, **_: Any) -> Tensor:
            (query, key, value, *_rest), (kind, own) = given, next(layers)
            dim = own.values.shape[-1]  # keys and values of two widths are padded to one
            factor = (scaling or query.shape[3] ** -0.5) * dim**0.5
            parts = (query if abs(factor - 1) < 1e-9 else query * factor, key, value)
            heads = [each[0].transpose(0, 1) for each in parts]
            heads = [
                h if h.shape[2] == dim else functional.pad(h, (0, dim - h.shape[2])) for h in heads
            ]
            qkv = torch.cat(heads, dim=1).flatten(1).contiguous()
            out = self._ops.kernels.attention(qkv, own, batches[kind])
            return out.view(1, len(qkv), -1, dim)[..., : value.shape[3]]

        more = self._arguments(step.token_ids, step.positions, step.rope_positions, deep)
        return self._states(x, more, attend)

    def _arguments(
        self, ids: Tensor, places: Tensor, rope: Tensor, deep: list[Tensor]
    ) -> dict[str, Any]:
        found = self._findings
        positions = torch.cat([places[None], rope])[-found.axes :].long()
        given: dict[str, Any] = {name: table[ids][None] for name, table in self._labels.items()}
        if deep:
            deep = [each[torch.isin(ids, self._places)] for each in deep]
            keyed = dict(zip(found.depths, deep, strict=True))
            given[found.deep] = deep if isinstance(found.depths, range) else keyed
        return given | {"position_ids": positions[:, None] if found.axes > 1 else positions}

    def _states(
        self, x: Tensor, more: dict[str, Any], attend: Callable[..., Tensor] | None = None
    ) -> Tensor:
        before = _ATTEND.set(attend or torch.empty)
        try:  # the class's, as the model's own calls are caught
            output = type(self._text).forward(
                self._text, inputs_embeds=x[None], use_cache=False, **more
            )
        finally:
            _ATTEND.reset(before)
        states: Tensor = output[0][0]
        return states
