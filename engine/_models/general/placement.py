"""Runs the torch calls of a `transformers` tower on a GPU without stalling the scheduler thread.

Such a tower reads sizes back from the device, often in every layer. A read returns only when all
the work before it has finished, and no step is launched meanwhile. Two rules prevent that:

- Token ids and image sizes stay on the host, as does whatever is derived from them. Where such a
  tensor meets one on the device, it is sent there without waiting.
- Before any other call that may block, the tower pauses until the GPU has caught up.
"""

from collections.abc import Callable
from typing import Any

import torch
from greenlet import getcurrent
from torch import Tensor

from engine._models.towers.slices import wait_for_device
from engine._ops.device import DeviceOps

# These read a value back, whatever the type of their tensor.
_READS = frozenset(
    {
        "item",
        "tolist",
        "cpu",
        "numpy",
        "__bool__",
        "__float__",
        "__int__",
        "__format__",
        "equal",
        "allclose",
        "nonzero",
        "argwhere",
        "unique",
        "unique_consecutive",
        "new_tensor",
    }
)
# These use only the shape or the type of a tensor, or want their sizes on the host.
_DEVICE_AGNOSTIC = frozenset(
    {
        "__get__",
        "__len__",
        "size",
        "dim",
        "numel",
        "is_floating_point",
        "expand_as",
        "view_as",
        "reshape_as",
        "split",
        "tensor_split",
    }
)
_MAX_SIZES_IN_ROW = 3  # They are time, height and width.
_INDEXING = frozenset({"__getitem__", "__setitem__"})


def stays_on_host(name: str, tensor: Tensor) -> bool:
    """Return whether a processor's tensor describes the tokens or the image's sizes."""
    if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids"):
        return True
    is_short = tensor.ndim == 0 or tensor.shape[-1] <= _MAX_SIZES_IN_ROW
    return is_short and tensor.ndim <= 2 and not tensor.is_floating_point()


class Placement:
    """Makes a tower's torch calls by the two rules above. On a CPU, it changes nothing."""

    def __init__(self, ops: DeviceOps) -> None:
        self._ops = ops
        self._is_gpu = ops.device.type != "cpu"
        self._is_busy = False

    def launch(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Call a matmul, a convolution or an attention, which keeps a GPU busy for a while."""
        if self._is_gpu:
            args, kwargs = map_arguments(self._send, [args, kwargs])
            self._is_busy = True
        return function(*args, **kwargs)

    def read(self, tensor: Tensor) -> Tensor:
        """Bring a tensor to the host, and let steps go on until it has arrived."""
        if tensor.is_cpu or getcurrent().parent is None:  # At start-up, there are no steps.
            return tensor.cpu()
        copy = tensor.to("cpu", non_blocking=True)
        self._catch_up()
        return copy

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make any other torch call, with its operands on one device. Pause if it may block."""
        name = getattr(function, "__name__", "")
        if not self._is_gpu or name in _DEVICE_AGNOSTIC:
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor") and self._names_the_gpu(kwargs):
            on_host = self.call(function, args, kwargs | {"device": None})
            return self._upload(on_host) if on_host.is_floating_point() else on_host
        operands = _tensors([args, kwargs])
        on_device = [operand for operand in operands if not operand.is_cpu]
        if name == "to" and args[0].is_cpu and self._names_the_gpu([args[1:], kwargs]):
            return function(self._upload(args[0]), *args[1:], **kwargs)
        if name == "to" and not args[0].is_cpu and args[0].is_floating_point():
            # Activations stay where they are, also in `embeddings.to(input_ids.device)`.
            args, kwargs = map_arguments(lambda _: self._ops.device, [args, kwargs], torch.device)
        if on_device and len(on_device) < len(operands):
            writes_to_host = _writes_in_place(name) and args[0].is_cpu
            move = self.read if writes_to_host else self._send
            args, kwargs = map_arguments(move, [args, kwargs])
        if self._is_busy and on_device and _may_block(name, args, kwargs):
            self._catch_up()
        return function(*args, **kwargs)

    def _names_the_gpu(self, arguments: Any) -> bool:
        return any(
            isinstance(leaf, torch.device) and leaf.type == self._ops.device.type
            for leaf in _leaves(arguments)
        )

    def _send(self, tensor: Tensor) -> Tensor:
        """Put an operand on the device, unless it is a scalar, which torch takes from the host."""
        return self._upload(tensor) if tensor.is_cpu and tensor.ndim else tensor

    def _upload(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device without waiting.

        A mask is often expanded to the model's width, so only its distinct values are sent.
        """
        distinct = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        return self._ops.send(tensor[distinct]).expand(tensor.shape).contiguous()

    def _catch_up(self) -> None:
        """Pause the tower until the GPU has finished all that the tower has launched."""
        wait_for_device()
        self._is_busy = False


def _writes_in_place(name: str) -> bool:
    is_augmented = name in ("__iadd__", "__isub__", "__imul__", "__iand__", "__ior__")
    is_in_place_method = name.endswith("_") and not name.endswith("__")
    return is_augmented or is_in_place_method or name == "__setitem__"


def _may_block(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call may wait for the GPU.

    Any integer or boolean tensor on the device may be read as a size or a mask.
    """
    if name in _READS:
        return True
    if name == "to":
        return any(leaf in ("cpu", torch.device("cpu")) for leaf in _leaves([args[1:], kwargs]))
    if name in _INDEXING:
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(isinstance(part, list) for part in parts):  # Torch waits as it copies a list.
            return True
    operands = _tensors([args, kwargs])
    return any(not (operand.is_cpu or operand.is_floating_point()) for operand in operands)


def _leaves(value: Any) -> list[Any]:
    """Return all the values within nested lists, tuples, dicts and slices."""
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def map_arguments(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Return a call's arguments, with those of that kind changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_arguments(change, item, kind) for item in value])
    if type(value) is dict:
        return {name: map_arguments(change, item, kind) for name, item in value.items()}
    return value
