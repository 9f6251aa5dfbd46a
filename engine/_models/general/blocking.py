"""Recognises the torch calls that may make the host wait for a GPU.

`transformers`' towers read sizes and masks back from the device between their layers. Such a call
returns only when all the work before it has finished, and no step is launched meanwhile.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

# These block whatever their operands are: they read a value, or copy one from the host.
_READS = frozenset(
    {"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__format__"}
    | {"equal", "allclose", "nonzero", "argwhere", "unique", "unique_consecutive"}
    | {"tensor", "as_tensor", "new_tensor"}
)
_METADATA = frozenset({"__get__", "__len__", "size", "dim", "numel", "is_floating_point"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})


def may_block(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return False only for a call that is sure not to wait for the device.

    Any integer or boolean tensor may be read as a size or a mask, and any host tensor copied.
    """
    name = getattr(function, "__name__", "")
    if name in _METADATA:
        return False
    if name in _READS or (name in _INDEXING and _has_list(args[1])):
        return True
    operands = _tensors([*args, *kwargs.values()])
    return any(each.is_cpu or not each.is_floating_point() for each in operands)


def _has_list(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) for part in parts)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _tensors([value.start, value.stop, value.step])
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
