"""Copies to the device without waiting for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._models.step import HostStep, Step


def send(device: torch.device, data: Tensor | NDArray[Any]) -> Tensor:
    """Through pinned memory, which torch does not reuse until the copy is done."""
    tensor = torch.as_tensor(data)
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def send_step(device: torch.device, step: HostStep) -> Step[Tensor]:
    """All of its arrays travel in one copy."""
    arrays = step.arrays()
    joined = send(device, np.concatenate([array.ravel() for array in arrays]))
    parts = zip(joined.split([array.size for array in arrays]), arrays, strict=True)
    embeddings = [send(device, each) for each in step.embeddings]
    return Step.from_arrays((part.view(array.shape) for part, array in parts), embeddings)
