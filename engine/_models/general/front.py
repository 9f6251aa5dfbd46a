"""Runs a model's own `forward` up to its text model, and catches what that would be given.

So the tower, the projector and whatever else the model does to a picture need no code of ours.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.modeling_outputs import BaseModelOutputWithPast

from engine._models.checkpoint import Weights
from engine._models.general.blocking import may_block
from engine._models.general.modules import Modules
from engine._models.general.refusal import refusal
from engine._models.layers.linear import Linear
from engine._models.towers.slices import SlicedLinear, pause, sliced_sdpa, wait_for_device

_StandIns = dict[int, Callable[[Tensor], Tensor]]  # for the modules' weights, by their ids
_LONG_CALLS = (torch.conv2d, torch.conv3d, torch.matmul, Tensor.matmul, functional.linear)


class _Caught(Exception):
    """Carries the text model's arguments out of the model's `forward`."""


class _States(BaseModelOutputWithPast):
    def __getattr__(self, name: str) -> None:
        """Whatever else a text model may return is absent."""


class _Backlog:
    """Knows whether a GPU may still be working on one of the tower's matmuls or attentions."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type != "cpu"
        self.pending = False

    def add(self) -> None:
        self.pending = self._is_gpu

    def drain(self) -> None:
        if self._is_gpu:
            wait_for_device()
        self.pending = False


class _Intercepted(TorchFunctionMode):
    """Sends a tower's matmuls and attention through our ops, which can pause.

    It also pauses before a call that may block, until the GPU has caught up. The call then returns
    at once, and steps have gone on meanwhile. Torch leaves a mode while it handles a call, so a
    tower that pauses leaves none behind.
    """

    def __init__(
        self, stand_ins: _StandIns, attention: Callable[..., Tensor], backlog: _Backlog
    ) -> None:
        self._stand_ins = stand_ins
        self._attention = attention
        self._backlog = backlog

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            self._backlog.add()
            return self._attention(*args, **kwargs)
        stand_in = None
        if func in (functional.embedding, functional.linear) and len(args) > 1:
            stand_in = self._stand_ins.get(id(args[1]))
        if stand_in and func is functional.embedding:
            return stand_in(args[0])
        if stand_in:
            self._backlog.add()
            bias = args[2] if args[2:] else kwargs.get("bias")
            return stand_in(args[0]) if bias is None else stand_in(args[0]).add_(bias)
        if func in _LONG_CALLS:
            self._backlog.add()
            pause()
        elif self._backlog.pending and may_block(func, args, kwargs):
            self._backlog.drain()
        return func(*args, **kwargs)


def _no_product(outputs: int, x: Tensor) -> Tensor:
    return x.new_ones(*x.shape[:-1], outputs)


def _no_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    return _no_product(value.shape[-1], query)


class Front:
    """Until `pack`, it skips the tower's arithmetic, so that trying it out is quick."""

    def __init__(self, modules: Modules, weights: Weights, caught: nn.Module) -> None:
        self._modules, self._weights, self._caught = modules, weights, caught
        self._linears = modules.fill(weights, text=False)
        self._stand_ins: _StandIns = {
            id(each.weight): partial(_no_product, each.out_features)
            for each in self._linears.values()
        }
        self._stand_ins[id(modules.model.get_input_embeddings().weight)] = self._look_up
        self._attention: Callable[..., Tensor] = _no_attention
        self._signature = inspect.signature(caught.forward)
        self._ops = weights.ops
        self._device = weights.ops.device
        self._dtype = weights.ops.dtype
        self._backlog = _Backlog(self._device)
        self._sent_ids: tuple[Tensor, Tensor] | None = None  # on the device, and on the host
        caught.forward = self._catch

    def _look_up(self, ids: Tensor) -> Tensor:
        """The embedding table stays on the host, as a picture needs only a few of its rows."""
        if self._sent_ids and ids is self._sent_ids[0]:
            ids = self._sent_ids[1]
        elif not ids.is_cpu:
            ids = self.read(ids)
        distinct, places = ids.unique(return_inverse=True)
        rows = self._ops.send(self._modules.table[distinct]).to(self._dtype)
        return rows[self._ops.send(places)]

    def read(self, tensor: Tensor) -> Tensor:
        """Bring a tensor to the host, and let steps go on until it has arrived."""
        if not getcurrent().parent:  # at start-up, there is no step to let go on
            return tensor.cpu()
        copy = tensor.to("cpu", non_blocking=True)
        self._backlog.drain()
        return copy

    def _catch(self, *args: Any, **kwargs: Any) -> None:
        named = self._signature.bind(*args, **kwargs).arguments
        kinds = {name: self._signature.parameters[name].kind for name in named}
        raise _Caught({n: v for n, v in named.items() if kinds[n] != inspect.Parameter.VAR_KEYWORD})

    def pack(self) -> None:
        for name, module in self._linears.items():
            shape = ({name: module.out_features}, module.in_features)
            linear = Linear(self._weights, *shape, bias=False)
            self._stand_ins[id(module.weight)] = SlicedLinear(linear)
        self._attention = sliced_sdpa
        del self._weights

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
        with _Intercepted(self._stand_ins, self._attention, _Backlog(self._device)):
            own: Tensor = embed(self._send_ids(ids.clamp(max=embed.num_embeddings - 1)))
        return (rows != own).any(1)

    def _send_ids(self, ids: Tensor) -> Tensor:
        sent = self._ops.send(ids)
        self._sent_ids = sent, ids
        return sent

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
        given = {
            name: each.to(self._device, self._dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
            if name != "input_ids"
        }
        given["input_ids"] = self._send_ids(inputs["input_ids"])
        with _Intercepted(stand_ins, self._attention, self._backlog):
            return self._modules.model(**given, use_cache=False)
