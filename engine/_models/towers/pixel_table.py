"""Keeps pixels as bytes until they reach a tower, as a processor's floats are four times the size.

Any thread may convert pixels that are on the host. Only the scheduler thread has any on a GPU.
"""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

# With these options, a `transformers` processor leaves its pixels as bytes.
AS_BYTES = MappingProxyType({"do_rescale": False, "do_normalize": False})


def _normalise_every_byte(processor: Any) -> Tensor:
    """Return the float that a processor makes of each byte in each channel, as [3, 256]."""
    ramp: Any = torch.arange(256, dtype=torch.uint8).repeat(3, 1, 1)
    if hasattr(processor, "rescale_and_normalize"):
        ramp = processor.rescale_and_normalize(
            ramp,
            processor.do_rescale,
            processor.rescale_factor,
            processor.do_normalize,
            processor.image_mean,
            processor.image_std,
        )
    else:  # `transformers` falls back to Pillow and numpy where torchvision lacks a filter.
        ramp = ramp.numpy()
        if processor.do_rescale:
            ramp = processor.rescale(ramp, processor.rescale_factor)
        if processor.do_normalize:
            ramp = processor.normalize(ramp, processor.image_mean, processor.image_std)
    return torch.as_tensor(ramp).float().view(3, 256)


class PixelTable:
    """A table of the float that a processor makes of each byte in each channel.

    Pixels are [..., 3, height, width]. Pixels that are floats come from a caller, and are
    normalised already.
    """

    def __init__(self, processor: Any) -> None:
        self._table = _normalise_every_byte(processor)
        # Up to rounding, a byte's float is `offset + byte * scale`, with a pair for each channel.
        self.offset = self._table[:, 0]
        self.scale = (self._table[:, 255] - self._table[:, 0]) / 255
        # Only the scheduler thread adds to this, so it needs no lock.
        self._tables_by_device = {self._table.device: self._table}

    def to_floats(self, pixels: Tensor) -> Tensor:
        """Return pixels as the processor's floats, on the device that they are on."""
        if pixels.dtype is not torch.uint8:
            return pixels
        device = pixels.device
        if device not in self._tables_by_device:
            pinned = torch.empty(self._table.shape, pin_memory=True).copy_(self._table)
            self._tables_by_device[device] = pinned.to(device, non_blocking=True)
        channel_starts = torch.arange(0, 3 * 256, 256, dtype=torch.int32, device=device)
        flat_table = self._tables_by_device[device].view(-1)
        return flat_table[pixels + channel_starts[:, None, None]]

    def to_bytes_if_exact(self, pixels: Tensor) -> Tensor:
        """Return bytes if they give exactly these floats, and otherwise the floats in fp32.

        An image then has one hash, in whichever of the two forms it came.
        """
        if pixels.dtype is torch.uint8:
            return pixels
        pixels = pixels.float()
        as_bytes = (pixels - self.offset[:, None, None]).div_(self.scale[:, None, None])
        as_bytes = as_bytes.round_().clamp_(0, 255).byte()
        return as_bytes if torch.equal(self.to_floats(as_bytes), pixels) else pixels
