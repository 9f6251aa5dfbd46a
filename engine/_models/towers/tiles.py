"""The tensors that a tower takes. They may come from a caller, so they are checked."""

from collections.abc import Mapping

from torch import Tensor

Tensors = Mapping[str, Tensor]


def entries(tensors: Tensors, name: str, *shape: int) -> Tensor:
    """The named tensor as [count, *shape], whether or not it came with that first axis."""
    if name not in tensors:
        raise ValueError(f"the tensor {name} is missing")
    tensor = tensors[name]
    if tensor.shape[-len(shape) :] != shape or not tensor.numel():
        raise ValueError(f"{name} must have entries of shape {shape}, not {tuple(tensor.shape)}")
    return tensor.reshape(-1, *shape)


def expect_only(tensors: Tensors, *names: str) -> None:
    if others := tensors.keys() - set(names):
        raise ValueError(f"this model takes {', '.join(names)}, and not {min(others)[:40]}")


def sides(tensors: Tensors, name: str, unit: int) -> tuple[int, int]:
    """One image's height and width."""
    given = entries(tensors, name, 2)
    if (
        len(given) > 1
        or given.is_floating_point()
        or any(n < 1 or n % unit for n in given[0].tolist())
    ):
        raise ValueError(f"{name} must be a height and a width, in whole multiples of {unit}")
    return int(given[0, 0]), int(given[0, 1])
