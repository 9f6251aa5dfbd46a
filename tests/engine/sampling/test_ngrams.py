import numpy as np
import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

from engine._sampling.ngrams import Ngrams, PromptNgrams


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("prompt_length", [1, 6, 150])
@pytest.mark.parametrize("window", [0, 5, 40, 215])
def test_the_banned_tokens_are_those_of_transformers(size, prompt_length, window):
    pattern = np.random.default_rng(size).integers(3, size=110).tolist()
    tokens = pattern * 2
    ngrams = Ngrams(PromptNgrams(tokens[:prompt_length], size, window))
    reference = NoRepeatNGramLogitsProcessor(size)
    bans = 0
    for length in range(prompt_length, len(tokens)):
        scores = reference(torch.tensor([tokens[:length][-window:]]), torch.zeros(1, 3))[0]
        assert set(ngrams.banned()) == set(scores.isinf().nonzero().flatten().tolist())
        bans += len(ngrams.banned())
        ngrams.accept(tokens[length])
    if size <= 3 or window in (0, 215):  # A short window may have no long n-gram twice.
        assert bans
