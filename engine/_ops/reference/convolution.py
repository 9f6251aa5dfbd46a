"""The gated short convolution in plain torch. A GPU runs it too, within its CUDA graphs."""

from torch import Tensor

from engine._ops.operands import Batch, StateCache
from engine._ops.token_history import TokenHistory


def gated_convolution(
    x: Tensor, cache: StateCache, batch: Batch, taps: Tensor, bias: Tensor
) -> Tensor:
    """Compute `Kernels.gated_convolution`."""
    num_saved = len(taps) - 1
    width = len(bias)
    column, slot = divmod(cache.first, cache.cells.shape[1])
    cells = cache.cells[:, slot, : num_saved * width]
    saved = cells[batch.tables[:, cache.blocks + column]].view(-1, num_saved, width)

    input_gates, output_gates, values = x.float().chunk(3, dim=1)
    inputs = input_gates * values
    history = TokenHistory(saved, inputs, batch, blank=0)
    convolved = bias.addcmul(inputs, taps[num_saved])
    for distance in range(1, len(taps)):
        convolved.addcmul_(history.earlier(distance), taps[num_saved - distance])
    cells[batch.tables[:, column]] = history.to_save()
    return convolved.mul_(output_gates).to(x.dtype)
