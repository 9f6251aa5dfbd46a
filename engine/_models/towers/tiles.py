"""Checks the tensors that a tower takes, as they may come from a caller.

These functions keep no state, so any thread that prepares a request may call them.
"""

from collections.abc import Mapping

from torch import Tensor

Tensors = Mapping[str, Tensor]


def entries(tensors: Tensors, name: str, *shape: int) -> Tensor:
    """Return the named tensor as [count, *shape], whether or not it came with that first axis."""
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    tensor = tensors[name]
    if tensor.shape[-len(shape) :] != shape or not tensor.numel():
        raise ValueError(f"{name} must have entries of shape {shape}, not {tuple(tensor.shape)}")
    return tensor.reshape(-1, *shape)


def expect_only(tensors: Tensors, *names: str) -> None:
    """Raise `ValueError` if a tensor has any other name than these."""
    unexpected = tensors.keys() - set(names)
    if unexpected:
        raise ValueError(f"this model takes {', '.join(names)}, and not {min(unexpected)[:40]}")


def sides(tensors: Tensors, name: str, unit: int) -> tuple[int, int]:
    """Return one image's height and width, which must be positive multiples of `unit`."""
    sizes = entries(tensors, name, 2)
    is_one_integer_pair = len(sizes) == 1 and not sizes.is_floating_point()
    if not is_one_integer_pair or any(side < 1 or side % unit for side in sizes[0].tolist()):
        raise ValueError(f"{name} must be a height and a width, in whole multiples of {unit}")
    return int(sizes[0, 0]), int(sizes[0, 1])
