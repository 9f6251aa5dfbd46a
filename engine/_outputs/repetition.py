"""Notices a reply that has begun to loop."""

import numpy as np

from engine._api.params import RepetitionDetectionParams


class Repetition:
    """For each size of pattern, counts the last tokens that equal the one so many before them."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._recent = np.full(params.max_pattern_size, -1)  # the latest first
        self._least = max(params.min_pattern_size, 1)
        self._needed = np.arange(self._least, params.max_pattern_size + 1) * (params.min_count - 1)
        self._runs = np.zeros_like(self._needed)

    def loops_with(self, token: int) -> bool:
        self._runs = (self._runs + 1) * (self._recent[self._least - 1 :] == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= self._needed).any())
