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


@pytest.mark.parametrize(("size", "window"), [(1, 2), (2, 2), (3, 5), (4, 30), (5, 3), (3, 10**9)])
def test_a_token_is_banned_if_the_window_has_the_ngram_that_it_would_end(size, window):
    tokens = np.random.default_rng(size).integers(3, size=200).tolist()
    ngrams = Ngrams(PromptNgrams([], size, window), whitelist=[2])
    num_bans = 0
    for length, token in enumerate(tokens):
        recent = tokens[:length][-window:]
        seen = [recent[start : start + size] for start in range(len(recent) - size + 1)]
        prefix = tokens[max(0, length - size + 1) : length]
        expected = {follower for follower in (0, 1) if [*prefix, follower] in seen}
        assert set(ngrams.banned()) == expected
        num_bans += len(expected)
        ngrams.accept(token)
    assert bool(num_bans) == (size <= window)
