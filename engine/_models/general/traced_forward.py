"""Runs a model's own `forward` up to its text model, and catches what that would be given.

So the tower, the projector and whatever else the model does to an image need no code of ours. The
scheduler thread runs it.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.modeling_outputs import BaseModelOutputWithPast

from engine._models.checkpoint import Weights
from engine._models.general.modules import Modules
from engine._models.general.placement import Placement, stays_on_host
from engine._models.general.refusal import refusal
from engine._models.layers.linear import Linear
from engine._models.towers.slices import SlicedLinear, pause, sliced_sdpa
from engine._ops.device import DeviceOps

# By the `id` of a module's weight, this has the function that replaces a matmul or a lookup in it.
_StandIns = dict[int, Callable[[Tensor], Tensor]]
_LONG_CALLS = (torch.conv2d, torch.conv3d, torch.matmul, Tensor.matmul, functional.linear)


class _TextModelReached(Exception):
    """Carries the text model's arguments out of the model's `forward`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class _HiddenStatesOnly(BaseModelOutputWithPast):
    """A text model's output, in which whatever else that model may return is None."""

    def __getattr__(self, name: str) -> None:
        return None


class _Interceptor(TorchFunctionMode):
    """Sends a tower's matmuls and attention through our ops, which can pause.

    Torch leaves a mode while it handles a call, so a tower that pauses leaves none behind.
    """

    def __init__(
        self, stand_ins: _StandIns, attention: Callable[..., Tensor], placement: Placement
    ) -> None:
        self._stand_ins = stand_ins
        self._attention = attention
        self._placement = placement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stand_in = None
        if func in (functional.embedding, functional.linear) and len(args) > 1:
            stand_in = self._stand_ins.get(id(args[1]))
        if stand_in and func is functional.embedding:
            return stand_in(args[0])
        if stand_in:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            output = self._placement.launch(stand_in, args[:1], {})
            return output if bias is None else output.add_(bias)
        if func is functional.scaled_dot_product_attention:
            return self._placement.launch(self._attention, args, kwargs)
        if func in _LONG_CALLS:
            pause()
            return self._placement.launch(func, args, kwargs)
        return self._placement.call(func, args, kwargs)


def _skip_matmul(num_outputs: int, x: Tensor) -> Tensor:
    return x.new_ones(*x.shape[:-1], num_outputs)


def _skip_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return _skip_matmul(value.shape[-1], query)


class TracedForward:
    """A model's forward pass, which ends where the text model would start.

    Until `load_linears`, it skips the tower's arithmetic, so that trying it out is quick. Without
    `weights`, it takes only prompts that have no image.
    """

    def __init__(self, modules: Modules, weights: Weights | None, ops: DeviceOps) -> None:
        self._modules = modules
        self._ops = ops
        self.placement = Placement(ops)
        self._linears: dict[str, nn.Linear] = {}
        if weights is None:
            modules.fill_with_dummies()
        else:
            self._linears = modules.fill(weights, text=False)
        self._stand_ins: _StandIns = {
            id(linear.weight): partial(_skip_matmul, linear.out_features)
            for linear in self._linears.values()
        }
        self._stand_ins[id(modules.model.get_input_embeddings().weight)] = self._look_up
        self._attention: Callable[..., Tensor] = _skip_attention
        self._text_signature = inspect.signature(modules.text.forward)
        modules.text.forward = self._catch_arguments

    def _look_up(self, ids: Tensor) -> Tensor:
        """Embed the ids from the table on the host, as an image needs only a few of its rows."""
        distinct_ids, row_of_token = self.placement.read(ids).unique(return_inverse=True)
        rows = self._ops.send(self._modules.embedding_table[distinct_ids]).to(self._ops.dtype)
        return rows[self._ops.send(row_of_token)]

    def _catch_arguments(self, *args: Any, **kwargs: Any) -> None:
        """Stand in for the text model's `forward`, and raise with its named arguments."""
        signature = self._text_signature
        arguments = {
            name: value
            for name, value in signature.bind(*args, **kwargs).arguments.items()
            if signature.parameters[name].kind != inspect.Parameter.VAR_KEYWORD
        }
        raise _TextModelReached(arguments)

    def load_linears(self, weights: Weights) -> None:
        """Load the matrices of the linear layers, and do the real arithmetic from now on."""
        for name, module in self._linears.items():
            linear = Linear(weights, {name: module.out_features}, module.in_features, bias=False)
            self._stand_ins[id(module.weight)] = SlicedLinear(linear)
        self._attention = partial(sliced_sdpa, self._ops)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the named arguments that the text model gets for a processor's tensors."""
        try:
            self._run_model(inputs, self._stand_ins)
        except _TextModelReached as reached:
            return reached.arguments
        raise refusal("it runs the layers of its text model itself, and may add to them")

    def replaced_rows(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Return for each row whether it is other than its id's embedding. `ids` is on the host."""
        embed = self._modules.model.get_input_embeddings()
        with _Interceptor(self._stand_ins, self._attention, self.placement):
            token_embeddings: Tensor = embed(ids.clamp(max=embed.num_embeddings - 1))
        return (rows != token_embeddings).any(1)

    def logits(self, ids: Tensor, head_outputs: Tensor) -> Tensor:
        """Return the logits that the model makes of these fp32 outputs of its head."""
        head = self._modules.head
        text_model = self._modules.text
        hidden_states = head_outputs.new_ones(*ids.shape, head.in_features, device=self._ops.device)

        def fake_text_model(*_: Any, **__: Any) -> _HiddenStatesOnly:
            return _HiddenStatesOnly(last_hidden_state=hidden_states)

        def fake_head(x: Tensor) -> Tensor:
            # The states are ones, unless the model has scaled them.
            return x[..., :1] * head_outputs.to(x.device)

        stand_ins = self._stand_ins | {id(head.weight): fake_head}
        bias = head.bias
        head.bias = None
        text_model.forward = fake_text_model
        try:
            output = self._run_model({"input_ids": ids}, stand_ins)
            return torch.as_tensor(output.logits)[0, -1].cpu()
        finally:
            text_model.forward = self._catch_arguments
            head.bias = bias

    def _run_model(self, inputs: Mapping[str, Tensor], stand_ins: _StandIns) -> Any:
        placed = dict(inputs)
        for name, tensor in inputs.items():
            if not stays_on_host(name, tensor):
                dtype = self._ops.dtype if tensor.is_floating_point() else tensor.dtype
                placed[name] = tensor.to(self._ops.device, dtype)
        with _Interceptor(stand_ins, self._attention, self.placement):
            return self._modules.model(**placed, use_cache=False)
