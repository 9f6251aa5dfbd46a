"""Runs a model's own `forward` up to its text model, and catches what that would be given.

So the tower, the projector and whatever else the model does to a picture need no code of ours.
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
from engine._ops.reference import Ops

_StandIns = dict[int, Callable[[Tensor], Tensor]]  # for the modules' weights, by their ids
_LONG_CALLS = (torch.conv2d, torch.conv3d, torch.matmul, Tensor.matmul, functional.linear)


class _Caught(Exception):
    """Carries the text model's arguments out of the model's `forward`."""


class _States(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Whatever else a text model may return is absent."""


class _Intercepted(TorchFunctionMode):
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
            bias = args[2] if args[2:] else kwargs.get("bias")
            product = self._placement.launch(stand_in, args[:1], {})
            return product if bias is None else product.add_(bias)
        if func is functional.scaled_dot_product_attention:
            return self._placement.launch(self._attention, args, kwargs)
        if func in _LONG_CALLS:
            pause()
            return self._placement.launch(func, args, kwargs)
        return self._placement.call(func, args, kwargs)


def _no_product(outputs: int, x: Tensor) -> Tensor:
    return x.new_ones(*x.shape[:-1], outputs)


def _no_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return _no_product(value.shape[-1], query)


class Front:
    """Until `pack`, it skips the tower's arithmetic, so that trying it out is quick.

    Without `weights`, it takes only prompts that have no picture.
    """

    def __init__(
        self, modules: Modules, weights: Weights | None, ops: Ops, caught: nn.Module
    ) -> None:
        self._modules = modules
        self._caught = caught
        self._linears: dict[str, nn.Linear] = {}
        if weights is None:
            modules.fill_with_nothing()
        else:
            self._linears = modules.fill(weights, text=False)
        self._stand_ins: _StandIns = {
            id(each.weight): partial(_no_product, each.out_features)
            for each in self._linears.values()
        }
        self._stand_ins[id(modules.model.get_input_embeddings().weight)] = self._look_up
        self._attention: Callable[..., Tensor] = _no_attention
        self._signature = inspect.signature(caught.forward)
        self._ops = ops
        self._device = ops.device
        self._dtype = ops.dtype
        self.placement = Placement(ops)
        caught.forward = self._catch

    def _look_up(self, ids: Tensor) -> Tensor:
        """Embed the ids from the table on the host, as a picture needs only a few of its rows."""
        distinct, places = self.placement.read(ids).unique(return_inverse=True)
        rows = self._ops.send(self._modules.table[distinct]).to(self._dtype)
        return rows[self._ops.send(places)]

    def _catch(self, *args: Any, **kwargs: Any) -> None:
        named = self._signature.bind(*args, **kwargs).arguments
        kinds = {name: self._signature.parameters[name].kind for name in named}
        raise _Caught({n: v for n, v in named.items() if kinds[n] != inspect.Parameter.VAR_KEYWORD})

    def pack(self, weights: Weights) -> None:
        for name, module in self._linears.items():
            shape = ({name: module.out_features}, module.in_features)
            linear = Linear(weights, *shape, bias=False)
            self._stand_ins[id(module.weight)] = SlicedLinear(linear)
        self._attention = sliced_sdpa

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        """From the processor's tensors to the arguments that the text model takes by name."""
        try:
            self._forward(inputs, self._stand_ins)
        except _Caught as caught:
            return dict(caught.args[0])
        raise refusal("it runs the layers of its text model itself, and may add to them")

    def replaced(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Return for each row whether it is other than its id's embedding. `ids` is on the host."""
        embed = self._modules.model.get_input_embeddings()
        with _Intercepted(self._stand_ins, self._attention, self.placement):
            own: Tensor = embed(ids.clamp(max=embed.num_embeddings - 1))
        return (rows != own).any(1)

    def logits(self, ids: Tensor, products: Tensor) -> Tensor:
        """What the model makes of these outputs of its head, in fp32."""
        head = self._modules.head
        states = _no_product(
            head.in_features, products.new_empty(*ids.shape, 0, device=self._device)
        )
        stand_ins = self._stand_ins | {
            id(head.weight): lambda x: x[..., :1] * products.to(x.device)
        }
        bias, head.bias = head.bias, None
        self._caught.forward = lambda *_, **__: _States(last_hidden_state=states)
        try:
            return torch.as_tensor(self._forward({"input_ids": ids}, stand_ins).logits)[0, -1].cpu()
        finally:
            self._caught.forward, head.bias = self._catch, bias

    def _forward(self, inputs: Mapping[str, Tensor], stand_ins: _StandIns) -> Any:
        given = dict(inputs)
        for name, each in inputs.items():
            if not stays_on_host(name, each):
                dtype = self._dtype if each.is_floating_point() else each.dtype
                given[name] = each.to(self._device, dtype)
        with _Intercepted(stand_ins, self._attention, self.placement):
            return self._modules.model(**given, use_cache=False)
