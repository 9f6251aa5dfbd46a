"""Notices a reply that has begun to loop. It runs on the scheduler thread."""

import numpy as np

from engine._api.params import RepetitionDetectionParams


class RepetitionDetector:
    """Detects that a reply ends in `min_count` copies of one pattern of tokens.

    For each pattern size, it counts the run of last tokens that equal the token that many positions
    earlier. In `x a b a b a b`, the run for size 2 is 4 tokens long, which makes three copies.
    """

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._recent_tokens = np.full(params.max_pattern_size, -1)  # The latest comes first.
        self._min_pattern_size = max(params.min_pattern_size, 1)
        pattern_sizes = np.arange(self._min_pattern_size, params.max_pattern_size + 1)
        self._looping_run_lengths = pattern_sizes * (params.min_count - 1)
        self._run_lengths = np.zeros_like(pattern_sizes)

    def loops_with(self, token: int) -> bool:
        """Add the token, and return whether the reply now ends in a loop."""
        repeats = self._recent_tokens[self._min_pattern_size - 1 :] == token
        self._run_lengths += 1
        self._run_lengths *= repeats  # This resets the runs that the token breaks.
        self._recent_tokens[1:] = self._recent_tokens[:-1]
        self._recent_tokens[0] = token
        return bool((self._run_lengths >= self._looping_run_lengths).any())
