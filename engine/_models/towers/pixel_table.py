"""Pixels stay bytes until they reach a tower, as a processor's floats are four times the size."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

AS_BYTES = MappingProxyType({"do_rescale": False, "do_normalize": False})  # a processor's options


class PixelTable:
    """The float that a processor makes of each byte in each channel.

    Pixels are [..., 3, height, width]. Floats among them are a caller's, and normalised already.
    """

    def __init__(self, processor: Any) -> None:
        ramp: Any = torch.arange(256, dtype=torch.uint8).repeat(3, 1, 1)
        rescale = (processor.do_rescale, processor.rescale_factor)
        normalise = (processor.do_normalize, processor.image_mean, processor.image_std)
        if hasattr(processor, "rescale_and_normalize"):
            ramp = processor.rescale_and_normalize(ramp, *rescale, *normalise)
        else:  # `transformers` falls back to Pillow and numpy where torchvision lacks a filter
            ramp = processor.rescale(ramp.numpy(), rescale[1]) if rescale[0] else ramp.numpy()
            ramp = processor.normalize(ramp, *normalise[1:]) if normalise[0] else ramp
        self._table = torch.as_tensor(ramp).float().view(3, 256)
        self.black, self.step = self._table[:, 0], (self._table[:, 255] - self._table[:, 0]) / 255
        self._copies = {self._table.device: self._table}  # grows only on the scheduler thread

    def floats(self, pixels: Tensor) -> Tensor:
        if pixels.dtype is not torch.uint8:
            return pixels
        if (device := pixels.device) not in self._copies:
            pinned = torch.empty(self._table.shape, pin_memory=True).copy_(self._table)
            self._copies[device] = pinned.to(device, non_blocking=True)
        starts = torch.arange(0, 3 * 256, 256, dtype=torch.int32, device=device)
        return self._copies[device].view(-1)[pixels + starts[:, None, None]]

    def to_bytes_if_exact(self, pixels: Tensor) -> Tensor:
        """Bytes if they give these very floats, so that an image has one hash however it came."""
        if pixels.dtype is torch.uint8:
            return pixels
        pixels = pixels.float()
        as_bytes = (pixels - self.black[:, None, None]).div_(self.step[:, None, None])
        as_bytes = as_bytes.round_().clamp_(0, 255).byte()
        return as_bytes if torch.equal(self.floats(as_bytes), pixels) else pixels
