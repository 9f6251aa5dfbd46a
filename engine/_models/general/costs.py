"""Estimates what an image will cost the general family, from samples made at start-up."""

import math

from engine._models.families.processors import Cost
from engine._models.general.hf_processor import (
    LARGE_SQUARE,
    NO_KEYWORDS,
    STRIP_SIZES,
    HfProcessor,
    Keywords,
)
from media import MediaError


class CostEstimator:
    """Uses the processor's own count of tokens, if that held for every sample.

    Otherwise an image is taken to have the fewest tokens of any sample, so that nothing is refused
    for the estimate, and the most bytes.
    """

    def __init__(self, hf: HfProcessor, image_token: int) -> None:
        self._hf = hf
        self.is_exact = True
        num_tokens = {}
        num_bytes = {}
        for size, sample in hf.take_samples().items():
            ids = sample.tensors["input_ids"]
            num_tokens[size] = int((ids == image_token).sum())
            num_bytes[size] = sum(tensor.nbytes for tensor in sample.tensors.values())
            estimate = hf.estimate_tokens(*size) or 0
            if not num_tokens[size] <= estimate <= ids.numel():
                self.is_exact = False

        self._min_sample_tokens = min(num_tokens.values())
        self.max_sample_tokens = max(num_tokens.values())
        self._max_sample_bytes = max(num_bytes.values())
        self._bytes_per_token = max(
            math.ceil(num_bytes[size] / num_tokens[size])
            for size in num_bytes
            if size not in STRIP_SIZES
        )
        # A strip is mostly padding, and even the smallest sample has the tensors of its prompt.
        strip_bytes = [num_bytes.get(size, 0) for size in STRIP_SIZES]
        self._padding_bytes = max(*strip_bytes, min(num_bytes.values()))

    def __call__(
        self, width: int, height: int, keywords: Keywords = NO_KEYWORDS, padding: float = 1
    ) -> Cost:
        """Return an image's cost. The keywords allow `padding` times the defaults' padding."""
        num_tokens = None
        if self.is_exact:
            num_tokens = self._hf.estimate_tokens(width, height, keywords)
        if num_tokens:
            padding_bytes = math.ceil(self._padding_bytes * padding)
            num_bytes = num_tokens * self._bytes_per_token + padding_bytes
            return Cost(
                tokens=num_tokens,
                bytes=num_bytes,
                size=(width, height),
                tiles=1 + self._hf.num_crops(width, height, keywords),
                # Keywords can enlarge an image, and the processor copies it as it normalises.
                scratch=2 * num_bytes if keywords else 0,
            )
        if keywords:
            raise MediaError("the model's processor cannot size it with these mm_processor_kwargs")
        # A grid of tiles may be fuller for a shape that was not tried, and some have no bound.
        growth = max(2, width * height / math.prod(LARGE_SQUARE))
        num_bytes = math.ceil(self._max_sample_bytes * growth)
        return Cost(self._min_sample_tokens, num_bytes, (width, height))
