"""Samples a whole batch in plain torch, without waiting for the device."""

import torch
from torch import Tensor

from engine._ops.sampling import LogitAdjustments, SamplingColumn


def sample(logits: Tensor, param_table: Tensor, tables: LogitAdjustments) -> Tensor:
    """Compute `Kernels.sample`.

    As in the CPU's sampler, top-k comes first, then top-p, then min-p. The token is then drawn
    from the running sum of the remaining weights, in the order of their ids.
    """
    params = param_table.T[:, :, None]  # Each parameter is a column of [rows, 1].
    last_id = logits.shape[1] - 1
    scores = _adjust(logits, params, tables)
    top_score = scores.amax(1, keepdim=True)
    weights = ((scores - top_score) / params[SamplingColumn.TEMPERATURE]).exp()

    # The best token weighs 1, so each of the three filters is a floor on the weights.
    ordered = weights.sort(descending=True).values
    top_k_floor = ordered.gather(1, params[SamplingColumn.TOP_K].long() - 1)
    top_p = params[SamplingColumn.TOP_P]
    sums = (ordered * (ordered >= top_k_floor)).cumsum(1, dtype=torch.float64)
    last_kept = torch.searchsorted(sums, top_p * sums[:, -1:]).clamp(max=last_id)
    top_p_floor = torch.where(top_p < 1, ordered.gather(1, last_kept), top_k_floor)
    floor = params[SamplingColumn.MIN_P].maximum(top_p_floor)

    sums = (weights * (weights >= floor)).cumsum(1, dtype=torch.float64)
    goal = params[SamplingColumn.RANDOM].clamp(max=1 - 2**-24) * sums[:, -1:]
    tokens = torch.searchsorted(sums, goal, right=True).clamp(max=last_id)
    return torch.where(top_score.isfinite(), tokens, -1)[:, 0].int()


def _adjust(logits: Tensor, params: Tensor, tables: LogitAdjustments) -> Tensor:
    """Return the logits in fp32, with their biases, penalties and grammar masks applied."""
    slots, mask_rows = params[SamplingColumn.ADJUSTMENT_ROW :, :, 0].long()
    counts = tables.counts[slots]
    scores = logits.float() + tables.biases[slots]
    times_generated = counts // 2

    repetition = params[SamplingColumn.REPETITION]
    presence = params[SamplingColumn.PRESENCE]
    frequency = params[SamplingColumn.FREQUENCY]
    is_new = counts == 0
    penalised = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(is_new, scores, penalised)
    scores -= (times_generated > 0) * presence + times_generated * frequency

    masks = tables.masks[mask_rows, :, None]
    bits = masks >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    is_forbidden = (bits.flatten(1)[:, : logits.shape[1]] & 1) == 0
    return scores.masked_fill_(is_forbidden, -torch.inf)
