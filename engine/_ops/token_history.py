"""Finds the values of earlier tokens, in a step's rows or in a recurrent state.

It computes with torch and reads nothing back from the device, so a CUDA graph can hold it. The
scheduler thread runs it, as does each other rank.
"""

import torch
from torch import Tensor

from engine._ops.operands import Batch


class TokenHistory:
    """A value for each of a step's tokens, and for the `length` tokens before each sequence's.

    `saved` is [sequences, length, width], oldest first. Before a sequence starts, there is `blank`.
    """

    def __init__(self, saved: Tensor, new: Tensor, batch: Batch, blank: float) -> None:
        num_sequences, self._length, _ = saved.shape
        self._sequences = batch.sequences
        all_sequences = torch.arange(num_sequences, dtype=torch.int32, device=new.device)
        first_rows = torch.searchsorted(batch.sequences, all_sequences)
        self._last_rows = torch.searchsorted(batch.sequences, all_sequences, right=True) - 1
        # A padding sequence may have no rows. Nobody reads what it saves.
        is_new = batch.positions[first_rows.clamp(max=len(new) - 1)] == 0
        saved = saved.masked_fill(is_new[:, None, None], blank)
        self._values = torch.cat([new.float(), saved.flatten(0, 1)])
        self._rows = torch.arange(len(new), device=new.device)
        self._offsets = self._rows - first_rows[batch.sequences]

    def _indices(self, distance: int | Tensor) -> Tensor:
        """Return the place in `_values` of the token that lies this far before each row."""
        saved_ends = len(self._rows) + (self._sequences + 1) * self._length
        offsets = self._offsets - distance
        return torch.where(offsets >= 0, self._rows - distance, saved_ends + offsets)

    def earlier(self, distance: int) -> Tensor:
        """Return, for each row, the value of the token that lies this far before it."""
        return self._values.index_select(0, self._indices(distance))

    def to_save(self) -> Tensor:
        """Return each sequence's last values, as the next step's `saved` with flat rows."""
        distances = self._length - 1 - torch.arange(self._length, device=self._rows.device)
        return self._values[self._indices(distances[:, None]).T[self._last_rows]].flatten(1)
