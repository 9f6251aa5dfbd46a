"""Sampling a whole batch in plain torch, with no wait for the device."""

from enum import IntEnum

import msgspec
import torch
from torch import Tensor


class Knob(IntEnum):
    """The columns of the fp32 table that says how each row of logits is sampled."""

    TEMPERATURE = 0
    TOP_K = 1  # from 1 to the size of the vocabulary
    TOP_P = 2
    MIN_P = 3
    REPETITION = 4
    PRESENCE = 5
    FREQUENCY = 6
    RANDOM = 7  # from 0 to 1
    SLOT = 8  # its row of `counts` and `biases`, or -1
    MASK = 9  # its row of `masks`, or -1


class Adjustments(msgspec.Struct, frozen=True):
    """A column for each token. The last row of each changes nothing."""

    counts: Tensor  # int32: twice how often it was generated, plus 1 if the prompt has it
    biases: Tensor  # fp32
    masks: Tensor  # uint8: a bit for each token, the lowest first, set if it is allowed


def mask_bytes(vocabulary: int) -> int:
    """Return the size of a mask, which is whole words of 32 bits."""
    return -(-vocabulary // 32) * 4


def sample(logits: Tensor, knobs: Tensor, tables: Adjustments) -> Tensor:
    """An int32 token for each row, or -1 where its logits are not finite.

    Top-k, then top-p, then min-p, then the running sum in id order, as on the CPU.
    """
    temperature, top_k, top_p, min_p, repetition, presence, frequency, random = knobs.T[:8, :, None]
    slots, masks = knobs.T[Knob.SLOT :].long()
    size, counts = logits.shape[1], tables.counts[slots]
    x, said = logits.float() + tables.biases[slots], counts // 2
    x = torch.where(counts == 0, x, torch.where(x > 0, x / repetition, x * repetition))
    x -= (said > 0) * presence + said * frequency
    bits = tables.masks[masks, :, None] >> torch.arange(8, dtype=torch.uint8, device=x.device)
    x.masked_fill_(bits.flatten(1)[:, :size] & 1 == 0, -torch.inf)

    top = x.amax(1, keepdim=True)
    weights = ((x - top) / temperature).exp()
    ordered = weights.sort(descending=True).values
    least = ordered.gather(1, top_k.long() - 1)
    sums = (ordered * (ordered >= least)).cumsum(1, dtype=torch.float64)
    last = torch.searchsorted(sums, top_p * sums[:, -1:]).clamp(max=size - 1)
    floor = min_p.maximum(torch.where(top_p < 1, ordered.gather(1, last), least))
    sums = (weights * (weights >= floor)).cumsum(1, dtype=torch.float64)
    goal = random.clamp(max=1 - 2**-24) * sums[:, -1:]
    drawn = torch.searchsorted(sums, goal, right=True).clamp(max=size - 1)
    return torch.where(top.isfinite(), drawn, -1)[:, 0].int()
